"""Whether a model and a loader's rows belong together."""

from typing import Any

from maskloom.errors import OptionError
from maskloom.evaluation.last_token import LastTokenLoader
from maskloom.evaluation.models import argument_names, unwrapped


def check_fit(model: Any, loader: LastTokenLoader) -> None:
    """Refuse rows on which a torch module would crash, or get a score that means nothing."""
    inner = unwrapped(model)
    if hasattr(getattr(inner, "config", None), "model_type"):
        _check_config(inner, loader)
    if loader.masked and "attention_mask" not in argument_names(model) and loader._has_padding():
        raise OptionError(
            f"{type(model).__name__} takes no attention_mask, so it would attend to padding. "
            "Use batch_size=1 without pad_to, or give a function that passes the mask on."
        )


def _check_config(model: Any, loader: LastTokenLoader) -> None:
    config, name = model.config, type(model).__name__
    if getattr(config, "is_encoder_decoder", False):
        raise OptionError(f"{name} is an encoder-decoder. Give a causal or a masked language model.")
    masked = is_masked(config)
    if masked is not None and masked != loader.masked:
        kinds = ("causal", "masked")
        raise OptionError(
            f"{name} is a {kinds[masked]} model, and this loader makes {kinds[loader.masked]} rows. "
            f"Give the loader masked={masked} and the model's own tokenizer."
        )
    limit, width = max_tokens(model), loader.pad_to or loader.longest
    if limit and width > limit:
        raise OptionError(f"{name} takes {limit} tokens, and rows have {width}. Set seq_len and pad_to to {limit}.")
    size = getattr(config, "vocab_size", None)
    if size and (highest := max(int(loader._batch(n)["input_ids"].max()) for n in range(len(loader)))) >= size:
        raise OptionError(
            f"{name} knows {size:,} tokens, and a row has id {highest}. Use the model's own tokenizer and pad_id."
        )


def is_masked(config: Any) -> bool | None:
    """Whether a Hugging Face model of this configuration attends both ways. None for a kind of the user's own."""
    from transformers.models.auto import modeling_auto

    if config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return not (getattr(config, "is_decoder", False) or getattr(config, "causal", False))
    return False if config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else None


def max_tokens(model: Any) -> int | None:
    """The longest row that a Hugging Face model has positions for."""
    limit = getattr(model.config, "max_position_embeddings", None)
    if not isinstance(limit, int) or limit < 1:
        return None
    # RoBERTa's positions start after its pad id.
    embeddings = getattr(getattr(model, "base_model", None), "embeddings", None)
    reserved = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return limit if reserved is None else limit - reserved - 1
