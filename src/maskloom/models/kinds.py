"""What kind of language model something is, and how long a row it takes."""

import sys
from typing import Any

from maskloom.models.configs import text_config


def is_module(model: Any) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def unwrapped(model: Any) -> Any:
    """The model inside torch.compile, DataParallel or a PEFT adapter."""
    for name in ("_orig_mod", "module"):
        if is_module(inner := getattr(model, name, None)) and len(list(model.children())) == 1:
            return unwrapped(inner)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_masked(config: Any) -> bool | None:
    """Whether a Hugging Face model of this configuration attends both ways. None for a kind of the user's own."""
    from transformers.models.auto import modeling_auto

    if config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return not (getattr(config, "is_decoder", False) or getattr(config, "causal", False))
    return False if config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else None


def kind_of(config: Any, model: Any = None) -> str | None:
    """ "masked", "causal" or "encoder-decoder". None if neither the config nor the model's class tells."""
    if getattr(config, "is_encoder_decoder", False):
        return "encoder-decoder"
    masked = is_masked(config)
    if masked is not None:
        return "masked" if masked else "causal"
    names = [*(kind.__name__ for kind in type(model).__mro__), *(getattr(config, "architectures", None) or ())]
    for name in names:
        if name.endswith(("ForMaskedLM", "ForPreTraining")):
            return "masked"
        if name.endswith(("ForCausalLM", "LMHeadModel")):
            return "causal"
    return None


def prompt_length(model: Any) -> int:
    """How many learned tokens PEFT puts before each row."""
    return getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None) or 0


def max_tokens(model: Any) -> int | None:
    """The longest row that a Hugging Face model has positions for."""
    limit = getattr(text_config(model.config), "max_position_embeddings", None)
    if not isinstance(limit, int) or limit < 1:
        return None
    # RoBERTa's positions start after its pad id.
    embeddings = getattr(getattr(unwrapped(model), "base_model", None), "embeddings", None)
    reserved = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return (limit if reserved is None else limit - reserved - 1) - prompt_length(model)
