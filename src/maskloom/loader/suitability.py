"""Checks that a loader's batches suit the actual model. A layout knows at most the model's config."""

from maskloom.batch import RowShape
from maskloom.errors import OptionError, warn
from maskloom.layouts import HuggingFace, Layout, Segments, Varlen
from maskloom.layouts.huggingface import ELECTRA_REMEDY, sets_attention
from maskloom.models import configs
from maskloom.models.fit import check_objective
from maskloom.models.kinds import Config, Model, config_of, has_own_forward
from maskloom.models.packing_trial import CHECK_LENGTH, Finding, try_packing
from maskloom.objectives import MLM
from maskloom.recipe import Recipe


def check_rows(model: Model, recipe: Recipe, shape: RowShape, own_call: bool = False, own_loss: bool = False) -> None:
    """Refuse batches that this model would misread. With `own_call` or `own_loss`, that is up to the user's code."""
    discriminates = hasattr(model, "discriminator_predictions") and not own_loss
    if discriminates and (shape.packed or isinstance(recipe.objective, MLM)):
        raise OptionError(ELECTRA_REMEDY)
    has_known_targets = recipe.objective is None or recipe.objective.model_kind is not None
    if config_of(model) and has_known_targets and not own_loss:
        check_objective(model, shape)
    # Varlen lays even unpacked rows end to end.
    joined = isinstance(recipe.layout, Varlen) and not (recipe.batch_size == 1 and shape.causal)
    if joined or (sets_attention(shape) and isinstance(recipe.layout, HuggingFace | Segments | Varlen)):
        check_apart(model, recipe.layout, shape, own_call)


def check_apart(
    model: Model, layout: Layout, shape: RowShape, own_call: bool = False, knows_direction: bool = True
) -> None:
    """Refuse a model that lets the sequences of this layout see each other. Unless that is known, it is tried."""
    config: Config = config_of(model)
    verdict = configs.packing_verdict(config, shape.seq_len, by_type=True).status if config else "unknown"
    laid_out_for = layout.config if isinstance(layout, HuggingFace) else None
    same_config = config and laid_out_for and configs.fingerprint(laid_out_for) == configs.fingerprint(config)
    is_proven = same_config and verdict == "proven"
    if is_proven and (own_call or not has_own_forward(model)):
        return
    # Other layouts are judged only by running the model, since a recurrent kernel may read varlen's lengths.
    feature = config and isinstance(layout, HuggingFace) and configs.leaky_feature(config, shape.seq_len)
    length = min(shape.seq_len, CHECK_LENGTH)
    # These attentions take the edges and ignore them. So the model must find them by itself, beyond all doubt.
    is_suspect = isinstance(layout, Varlen) and config is not None and not configs.reads_lengths(config)
    causal = shape.causal if knows_direction else None
    finding = Finding(feature) if feature else try_packing(model, layout, length, causal, shape.next_token, is_suspect)
    if finding == Finding() or (is_proven and finding.doubt):
        if same_config:
            configs.record_check(config)
        return
    if shape.next_token and same_config:
        remedy = "Use ml.Causal()."
    elif same_config or feature or verdict == "leaks":
        remedy = 'Use pack=False, with layout="hf".'
    elif isinstance(layout, Varlen):
        remedy = "Varlen needs an attention that reads its lengths. Use layout=ml.layouts.HuggingFace(model.config)."
    else:
        remedy = "Use layout=ml.layouts.HuggingFace(model.config)."
    subject = f"{type(model).__name__}, in the {type(layout).__name__} layout,"
    task = "attend both ways within each sequence" if shape.next_token else "keep sequences apart"
    if finding.fault and not own_call:
        raise OptionError(f"{subject} can't {task}: {finding}. {remedy}")
    if same_config or (is_suspect and not own_call):
        raise OptionError(f"{subject} may not {task}: {finding}. {remedy}")
    # The trial can't show what the user's own call does with the batch, or what an untrained model will do.
    warn(f"{subject} may not {task}: {finding}. {remedy}")
