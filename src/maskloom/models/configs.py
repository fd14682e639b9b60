"""What a Hugging Face config says about its model: how far it attends, and whether it can be packed."""

from dataclasses import dataclass
from typing import Any, Literal

from maskloom.models import model_types
from maskloom.models.kinds import Config, is_causal, is_stock, text_config

_MASKED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention", "moe", "mlp"}
STATEFUL_LAYERS = {"linear_attention", "mamba", "recurrent", "conv", "hybrid", "hybrid_sliding"}
# Loading, casting and Trainer change these, and none of them bears on what a token sees.
_INCIDENTAL = {"_name_or_path", "architectures", "dtype", "use_cache", "bos_token_id", "eos_token_id"}

PACKED_ATTENTION = "maskloom"
"""The name that transformers knows `attention.py` by."""
PACKED_ATTENTION_TYPES = frozenset(
    "albert bert camembert distilbert electra gpt2 llama mistral modernbert qwen2 qwen3 roberta xlm-roberta".split()  # noqa: SIM905
)

_checked: set[str] = set()


@dataclass(frozen=True)
class Verdict:
    status: Literal["proven", "unknown", "leaks"]
    reason: str = ""


def packing_verdict(config: Config, seq_len: int, *, by_type: bool = False) -> Verdict:
    """Whether each sequence in a packed row of `seq_len` gets the logits that it would get alone.

    `by_type` leaves out earlier trials, for a caller that has the model: another class may have an equal config.
    """
    text = text_config(config)
    reason = leaky_feature(config, seq_len)
    if reason:
        return Verdict("leaks", reason)
    if _checked and not by_type and fingerprint(config) in _checked:
        return Verdict("proven")
    kind, layers = config.model_type, layer_kinds(text)
    # A family of hybrids can have members that are all attention.
    all_attention = bool(layers) and layers <= _MASKED_LAYERS
    if kind in model_types.LEAKS and not (model_types.LEAKS[kind] == model_types.HYBRID and all_attention):
        return Verdict("leaks", model_types.LEAKS[kind])
    proven = model_types.PROVEN_DECODERS if is_causal(config) else model_types.PROVEN_ENCODERS
    if kind not in proven or text.model_type != model_types.TEXT_TYPES.get(kind, kind):
        return Verdict("unknown", "packing has not been tried on this type")
    with_lengths = proven - model_types.LOSE_LENGTHS if uses_flash(config) else PACKED_ATTENTION_TYPES
    if not (kind in with_lengths if reads_lengths(config) else _attention(config) in ("eager", "sdpa")):
        return Verdict("unknown", f"packing is not proven for this type under {_attention(config)}")
    if not is_stock(type(config)) or getattr(config, "auto_map", None):
        return Verdict("unknown", "the model may run code other than transformers' own")
    if not layers <= _MASKED_LAYERS:
        return Verdict("unknown", f"packing has not been tried on {min(layers - _MASKED_LAYERS)} layers")
    return Verdict("proven")


def leaky_feature(config: Config, seq_len: int) -> str | None:
    """Settings that defeat packing in a type that otherwise allows it, some only in rows longer than a check's."""
    text = text_config(config)
    stateful = layer_kinds(text) & STATEFUL_LAYERS
    if stateful:
        return f"its {min(stateful)} layers carry each sequence into the next"
    for name, value in model_types.LEAKY_SETTINGS.get(text.model_type, {}).items():
        if getattr(text, name, None) == value:
            return f"with {name}={value}, its logits change when it is packed"
    if getattr(text, "attention_type", None) == "block_sparse":
        return "its block-sparse attention goes by the place in the row"
    if getattr(text, "attn_temperature_tuning", False) and seq_len >= text.floor_scale:
        return f"from a seq_len of {text.floor_scale}, it scales attention by the place in the row"
    return None


def record_check(config: Config) -> None:
    """Record that the real model kept packed sequences apart. This config and equal ones then count as proven."""
    _checked.add(fingerprint(config))


def fingerprint(config: Config) -> str:
    settings = config.to_dict() if hasattr(config, "to_dict") else vars(config)
    return repr((type(config), _attention(config), _essentials(settings)))


def _essentials(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return sorted((str(name), _essentials(value)) for name, value in settings.items() if name not in _INCIDENTAL)


def layer_kinds(text: Config) -> set[str]:
    return {kind for name in ("layer_types", "layers_block_type") for kind in getattr(text, name, None) or ()}


def uses_flash(config: Config) -> bool:
    return "flash" in _attention(config)


def reads_lengths(config: Config) -> bool:
    """Whether the model's attention takes a batch as one long row with its sequences' edges."""
    return uses_flash(config) or _attention(config) == PACKED_ATTENTION


def _attention(config: Config) -> str:
    """The attention implementation. It is unset until a model is built, and then defaults to eager or sdpa."""
    return getattr(config, "_attn_implementation", None) or "sdpa"


def sliding_reach(text: Config, of_decoder: bool) -> int | None:
    """How many tokens away a sliding layer sees."""
    window, layer_types = getattr(text, "sliding_window", None), getattr(text, "layer_types", None)
    if layer_types:
        slides = "sliding_attention" in layer_types or text.model_type == "modernbert"
    else:  # a config keeps any key that its file has, though the model may never read it
        slides = text.model_type != "moshi" and (hasattr(type(text), "sliding_window") or not is_stock(type(text)))
    if window is None or not slides:
        return None
    return int(window) - 1 if of_decoder else int(window)
