"""Checks that a loader's batches suit the actual model. A layout knows at most the model's config."""

import warnings
from contextlib import suppress
from typing import Any

from maskloom.batch import RowShape
from maskloom.errors import DataWarning, Error, OptionError
from maskloom.kernels import ORDINARY
from maskloom.layouts import HuggingFace, Layout, Segments, Varlen
from maskloom.layouts.huggingface import ELECTRA_REMEDY, sets_attention
from maskloom.loader.for_model import has_own_forward
from maskloom.models import configs
from maskloom.models.kinds import unwrapped
from maskloom.models.packing_trial import CHECK_LENGTH, SHORTEST, Finding, try_packing
from maskloom.objectives import MLM
from maskloom.recipe import Recipe
from maskloom.tokenizer.tokenizer import Tokenizer, same_vocabulary

_ROUNDING = 256
"""A model's vocabulary may be rounded up by less than this."""


def check_rows(model: Any, recipe: Recipe, shape: RowShape, own_call: bool = False, own_loss: bool = False) -> None:
    """Refuse batches that this model would misread. With `own_call` or `own_loss`, that is up to the user's code."""
    config: Any = getattr(model, "config", None)
    discriminates = hasattr(model, "discriminator_predictions") and not own_loss
    if discriminates and (shape.packed or isinstance(recipe.objective, MLM)):
        raise OptionError(ELECTRA_REMEDY)
    has_known_targets = recipe.objective is None or recipe.objective.model_kind is not None
    if hasattr(config, "model_type") and has_known_targets and not own_loss:
        check_objective(model, shape)
    # Varlen lays even unpacked rows end to end.
    joined = isinstance(recipe.layout, Varlen) and not (recipe.batch_size == 1 and shape.causal)
    if joined or (sets_attention(shape) and isinstance(recipe.layout, HuggingFace | Segments | Varlen)):
        check_apart(model, recipe.layout, shape, own_call)


def check_objective(model: Any, shape: RowShape) -> None:
    """BERT and its kin have a head for each objective, and transformers builds either one on either config."""
    configs.check_direction(model.config, shape)
    head = type(unwrapped(model)).forward
    name = head.__qualname__.removesuffix(".forward") if head.__module__.startswith("transformers.") else ""
    if shape.causal and name.endswith("ForMaskedLM"):
        raise OptionError(f"{name} does not shift labels, so it would learn to copy. Use AutoModelForCausalLM.")
    if name.endswith(("ForCausalLM", "BertLMHeadModel")) and configs.shifts_labels(model.config) is False:
        raise OptionError(f"{name} shifts labels, but sees ahead. Give is_decoder=True, or use AutoModelForMaskedLM.")


def check_apart(model: Any, layout: Layout, shape: RowShape, own_call: bool = False) -> None:
    """Refuse a model that lets the sequences of this layout see each other. Unless that is known, it is tried."""
    config: Any = getattr(model, "config", None)
    has_config = hasattr(config, "model_type")
    verdict = configs.packing_verdict(config, shape.seq_len, by_type=True).status if has_config else "unknown"
    same_config = (
        has_config
        and isinstance(layout, HuggingFace)
        and layout.config is not None
        and configs.fingerprint(layout.config) == configs.fingerprint(config)
    )
    is_proven = same_config and verdict == "proven"
    if is_proven and (own_call or not has_own_forward(model)):
        return
    # Other layouts are judged only by running the model, since a recurrent kernel may read varlen's lengths.
    feature = has_config and isinstance(layout, HuggingFace) and configs.leaky_feature(config, shape.seq_len)
    length = max(SHORTEST, min(shape.seq_len, CHECK_LENGTH))
    finding = Finding(feature) if feature else try_packing(model, layout, length, shape.causal, shape.next_token)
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
    if same_config:
        raise OptionError(f"{subject} may not {task}: {finding}. {remedy}")
    # The trial can't show what the user's own call does with the batch, or what an untrained model will do.
    warnings.warn(f"{subject} may not {task}: {finding}. {remedy}", DataWarning, 4)


def check_vocabulary(model: Any, tokenizer: Tokenizer, trusts_ids: bool = False) -> None:
    """Refuse ids that the model has no place for, or that mean other tokens to it, unless the caller `trusts_ids`."""
    config: Any = getattr(model, "config", None)
    size = getattr(configs.text_config(config), "vocab_size", None)
    if not isinstance(size, int):
        return
    if (tokenizer.token_flags[size:] & ORDINARY).any():
        raise OptionError(
            f"the data's tokenizer ({tokenizer.name}) has {tokenizer.vocab_size:,} tokens, and the model only "
            f"{size:,}. Build the corpus with the model's own tokenizer, or resize its embeddings first."
        )
    own = None
    if getattr(config, "name_or_path", "") and not trusts_ids:
        with suppress(Error):  # many folders hold weights alone
            own = Tokenizer(config.name_or_path)
    # If the sizes differ, the model was fitted to another tokenizer on purpose.
    if own is not None and abs(size - own.vocab_size) < _ROUNDING:
        smaller, larger = sorted((own, tokenizer), key=lambda each: each.vocab_size)
        if not same_vocabulary(smaller, larger, may_add=True):
            raise OptionError(
                f"the data's tokenizer ({tokenizer.name}) is not that of {config.name_or_path}, so its ids mean other "
                "tokens to the model. Build the corpus with the model's tokenizer. If the model is to learn this one "
                'anew, set model.config.name_or_path = "".'
            )
