"""What a model is: the one inside its wrappers, its kind, its longest row and its pair head."""

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import torch
    import transformers

Model: TypeAlias = "torch.nn.Module"
Config: TypeAlias = "transformers.PretrainedConfig"


class PairHead(NamedTuple):
    model_class: str
    label: str
    logits: str
    """The model output that is scored against the label."""


PAIR_HEADS = {
    "bert": PairHead("BertForPreTraining", "next_sentence_label", "seq_relationship_logits"),
    "albert": PairHead("AlbertForPreTraining", "sentence_order_label", "sop_logits"),
}
PAIR_LOGITS = {head.label: head.logits for head in PAIR_HEADS.values()}

_AFTER_THE_PAD_ID = frozenset(
    "camembert data2vec-text esm ibert longformer luke mpnet roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl "  # noqa: SIM905
    "xmod".split()
)
_SURE_HEADS = {"ForMaskedLM": "masked", "ForCausalLM": "causal"}
_USUAL_HEADS = {**_SURE_HEADS, "ForPreTraining": "masked", "LMHeadModel": "causal"}


def is_module(model: object) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def is_stock(code: Callable[..., object]) -> bool:
    """Whether this class or function is transformers' own."""
    return code.__module__.startswith("transformers.")


def nesting(model: Model) -> Iterator[Model]:
    """From the outside in: each torch.compile, data-parallel or PEFT wrapper, and last the model itself."""
    yield model
    if hasattr(type(model), "get_base_model"):  # wrappers pass attributes on, so ask the class
        yield from nesting(model.get_base_model())
        return
    children = dict(model.named_children()) if is_module(model) else {}
    if children.keys() in ({"_orig_mod"}, {"module"}):
        yield from nesting(*children.values())


def unwrapped(model: Model) -> Model:
    return list(nesting(model))[-1]


def uncompiled(model: Model) -> Model:
    """Strips, in place and at any depth, the wrappers that would be saved in the weights' names."""
    from torch.nn import DataParallel

    model = next(
        each for each in nesting(model) if not (isinstance(each, DataParallel) or "_orig_mod" in each._modules)
    )
    for name, child in model.named_children():
        model._modules[name] = uncompiled(child)
    return model


def config_of(model: Model) -> "Config | None":
    """None unless this is a Hugging Face model."""
    config = getattr(model, "config", None)
    return config if hasattr(config, "model_type") else None


def text_config(config: Config) -> Config:
    """The language model's config. A model that also takes images or sound nests it in `text_config`."""
    nested = getattr(config, "text_config", None)
    return nested if hasattr(nested, "model_type") else config


def stock_class(model: Model) -> str:
    """The name of transformers' class whose forward pass gets the batch. Empty if other code gets it first."""
    forward = type(model).forward
    return forward.__qualname__.removesuffix(".forward") if is_stock(forward) else ""


def has_own_forward(model: Model) -> bool:
    """Whether other code than transformers' gets the batch first. Then a proven type shows nothing."""
    plain = stock_class(unwrapped(model)) and not prompt_length(model)
    return not (plain or next(model.parameters()).is_meta)  # one without weights can't be tried


def kind_of(config: Config, model: "Model | None" = None) -> str | None:
    """One of "masked", "causal" and "encoder-decoder"; None if neither the config nor the model's class tells.

    A "causal" model scores each label from the output before it. It may still attend both ways: see `is_causal`.
    """
    from transformers.models.auto import modeling_auto

    text = text_config(config)
    if getattr(config, "is_encoder_decoder", False):
        return "encoder-decoder"
    if getattr(text, "is_decoder", False) or getattr(text, "causal", False):
        return "causal"
    for name in (config.model_type, text.model_type):
        # transformers lists no masked head for this one encoder.
        if name in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or name == "bert-generation":
            return "masked"
        if name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            return "causal"
    # A usual name is enough to choose an objective for a model, but not to refuse one for a config.
    heads = _SURE_HEADS if model is None else _USUAL_HEADS
    names = [*(each.__name__ for each in type(model).__mro__), *(getattr(config, "architectures", None) or ())]
    return next((kind for name in names for head, kind in heads.items() if name.endswith(head)), None)


def is_causal(config: Config) -> bool | None:
    """Whether the model, left to itself, hides later tokens. None where the config does not tell."""
    text = text_config(config)
    if getattr(text, "use_bidirectional_attention", None) in (True, "all") or getattr(text, "is_causal", None) is False:
        return False
    kind = kind_of(config)
    return kind == "causal" if kind in ("causal", "masked") else None


def first_position(config: Config, model: "Model | None" = None) -> int:
    """RoBERTa and its kin number positions from after the pad id. A model's own table tells; without one, its type."""
    if model is None:
        text = text_config(config)
        return text.pad_token_id + 1 if text.model_type in _AFTER_THE_PAD_ID else 0
    embeddings = getattr(getattr(unwrapped(model), "base_model", None), "embeddings", None)
    reserved = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return 0 if reserved is None else reserved + 1


def prompt_length(model: Model) -> int:
    """How many learned tokens PEFT puts before each row."""
    return getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None) or 0


def max_tokens(model: Model) -> int | None:
    """The longest row that the model has positions for. None if it names no limit."""
    config = getattr(model, "config", None)
    limit = getattr(text_config(config), "max_position_embeddings", None)
    if not isinstance(limit, int) or limit < 1:  # XLNet's is -1
        return None
    return limit - first_position(config, model) - prompt_length(model)
