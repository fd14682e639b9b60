"""Checks that a loader's batches suit the actual model. A layout knows at most the model's config."""

import warnings
from typing import Any

from maskloom.errors import DataWarning, OptionError
from maskloom.examples import RowShape
from maskloom.layouts import HuggingFace, Segments, Varlen
from maskloom.layouts.huggingface import ELECTRA_REMEDY, sets_attention
from maskloom.loader import Loader
from maskloom.models import configs
from maskloom.models.packing_trial import CHECK_LENGTH, SHORTEST, Finding, try_packing
from maskloom.objectives import MLM
from maskloom.recipe import Recipe


def check_model(model: Any, loader: Loader, own_call: bool, own_loss: bool) -> None:
    """Refuse batches that this model would misread.

    With `own_call`, the user's code calls the model and may adapt the batch, so a failed packing check only warns.
    """
    stages = [(stage.recipe, stage.row_maker.shape) for stage in loader.staged.stages] if loader.staged else []
    for recipe, shape in stages or [(loader.recipe, loader.shape)]:
        _check_rows(model, recipe, shape, own_call, own_loss)


def _check_rows(model: Any, recipe: Recipe, shape: RowShape, own_call: bool, own_loss: bool) -> None:
    layout = recipe.layout
    config: Any = getattr(model, "config", None)
    has_config = hasattr(config, "model_type")
    same_config = (
        has_config
        and isinstance(layout, HuggingFace)
        and layout.config is not None
        and configs.fingerprint(layout.config) == configs.fingerprint(config)
    )
    discriminates = hasattr(model, "discriminator_predictions") and not own_loss
    if discriminates and (shape.packed or isinstance(recipe.objective, MLM)):
        raise OptionError(ELECTRA_REMEDY)
    if has_config and not same_config and recipe.objective and recipe.objective.model_kind:
        configs.warn_of_direction(config, shape)
    # Varlen lays even unpacked rows end to end.
    joined = isinstance(layout, Varlen) and not (recipe.batch_size == 1 and shape.causal)
    if not (joined or (sets_attention(shape) and isinstance(layout, HuggingFace | Segments | Varlen))):
        return
    if same_config and configs.packing_verdict(config, shape.seq_len).status == "proven":
        return
    # Other layouts are judged only by running the model, since a recurrent kernel may read varlen's lengths.
    feature = has_config and isinstance(layout, HuggingFace) and configs.leaky_feature(config, shape.seq_len)
    length = max(SHORTEST, min(shape.seq_len, CHECK_LENGTH))
    finding = Finding(feature) if feature else try_packing(model, layout, length, shape.causal, shape.next_token)
    if shape.next_token and same_config:
        remedy = "Use ml.Causal()."
    elif same_config or feature or (has_config and configs.packing_verdict(config, shape.seq_len).status == "leaks"):
        remedy = 'Use pack=False, with layout="hf".'
    elif isinstance(layout, Varlen):
        remedy = "Varlen needs an attention that reads its lengths. Use layout=ml.layouts.HuggingFace(model.config)."
    else:
        remedy = "Use layout=ml.layouts.HuggingFace(model.config)."
    subject = f"{type(model).__name__}, in the {type(layout).__name__} layout,"
    task = "attend both ways within each sequence" if shape.next_token else "keep sequences apart"
    if finding.fault and not own_call:
        raise OptionError(f"{subject} can't {task}: {finding}. {remedy}")
    if finding.fault or finding.doubt:
        warnings.warn(f"{subject} may not {task}: {finding}. {remedy}", DataWarning, 4)
