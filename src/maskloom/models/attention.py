"""Attention for packed rows that needs no [B, 1, L, L] mask and no extra package.

transformers knows it as "maskloom". Like flash attention, it takes a batch as one long row with the sequences' edges.
So its cost follows the sequences' lengths, and not the square of the row's. On an accelerator it makes one call for
each layer, and never waits for the device.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import flash_attention_mask

from maskloom.errors import OptionError
from maskloom.models.configs import PACKED_ATTENTION, PACKED_ATTENTION_TYPES, uses_flash
from maskloom.models.kinds import Model

_LEAST_BAND = 64


class _Rule(NamedTuple):
    causal: bool
    reach: int | None
    dropout: float
    scale: float | None

    def near(self, queries: Tensor, keys: Tensor) -> Tensor:
        """bool [queries, keys]: which keys each query may attend to, given their positions."""
        behind = queries[:, None] - keys
        reach = len(keys) + len(queries) if self.reach is None else self.reach
        return (behind >= (0 if self.causal else -reach)) & (behind <= reach)


def use_packed_attention(model: Model) -> bool:
    """Switch a model to this attention, if its type is one that is tested. Returns whether the model now has it.

    Call this before making the loader, whose layout then leaves out the masks. The saved config does not change.
    A model that already uses flash attention keeps that.
    """
    config = getattr(model, "config", None)
    if config is None or not hasattr(model, "set_attn_implementation"):
        raise OptionError(f"use_packed_attention takes a Hugging Face model, not a {type(model).__name__}.")
    if config.model_type in PACKED_ATTENTION_TYPES and not uses_flash(config):
        model.set_attn_implementation(PACKED_ATTENTION)
    return config._attn_implementation == PACKED_ATTENTION


def attend(
    module: Model,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    cu_seq_lens_q: Tensor | None = None,
    max_length_q: int | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """[B, heads, L, D] three times → [B, L, heads, D]. A token sees those less than `sliding_window` places away."""
    if module.config.model_type not in PACKED_ATTENTION_TYPES:
        raise OptionError(
            f'the "{PACKED_ATTENTION}" attention is not tested with {module.config.model_type} models. Use "sdpa".'
        )
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    rule = _Rule(causal, None if sliding_window is None else sliding_window - 1, dropout, scaling)
    device = query.device
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else value.dtype
    if cu_seq_lens_q is not None and max_length_q is not None:
        if rule.reach is not None and rule.reach >= max_length_q - 1:
            rule = rule._replace(reach=None)
        if has_flash(device, dtype, query.shape[-1]):
            query, key, value = (states[0].transpose(0, 1).to(dtype).contiguous() for states in (query, key, value))
            return _by_flash(query, key, value, cu_seq_lens_q, max_length_q, rule)[None], None
    groups = query.shape[1] // key.shape[1]
    if groups > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if cu_seq_lens_q is None or max_length_q is None:
        output = _by_mask(query, key, value, attention_mask, rule)
    elif rule.reach is not None and 3 * max(rule.reach, _LEAST_BAND) < max_length_q:
        output = _by_bands(query, key, value, cu_seq_lens_q, rule)
    elif device.type == "cpu" and not torch.compiler.is_compiling():
        output = _by_sequence(query, key, value, cu_seq_lens_q, rule)
    else:  # no token sees further than the longest sequence, so that is a window too
        rule = rule._replace(reach=max_length_q if rule.reach is None else rule.reach)
        output = _by_bands(query, key, value, cu_seq_lens_q, rule)
    return output.transpose(1, 2).contiguous(), None


@torch.compiler.assume_constant_result
def has_flash(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    """torch's flash kernel needs half precision and an NVIDIA GPU from Ampere on. Wider heads fail on some of those."""
    if device.type != "cuda" or torch.version.hip or not torch.backends.cuda.is_flash_attention_available():
        return False
    suits = dtype in (torch.float16, torch.bfloat16) and head_width % 8 == 0 and head_width <= 192
    return suits and torch.cuda.get_device_capability(device)[0] >= 8


def _by_mask(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rule: _Rule) -> Tensor:
    """Ordinary batches. `mask` marks the padding, [B, L], or is the caller's own, [B, 1, L, L]."""
    length = query.shape[2]
    if mask is None and rule.reach is None and length == key.shape[2]:
        return scaled_dot_product_attention(query, key, value, None, rule.dropout, rule.causal, scale=rule.scale)
    if mask is None or mask.ndim == 2:
        places = torch.arange(key.shape[2], device=key.device)
        allowed = rule.near(places[-length:], places)
        # Padding sees itself, so that no softmax is over nothing.
        itself = places[-length:, None] == places
        mask = allowed if mask is None else allowed & mask[:, None, None, -len(places) :].bool() | itself
    return scaled_dot_product_attention(query, key, value, mask, rule.dropout, scale=rule.scale)


def _by_sequence(query: Tensor, key: Tensor, value: Tensor, edges: Tensor, rule: _Rule) -> Tensor:
    lengths = edges.diff().tolist()
    sequences = zip(*(states.split(lengths, 2) for states in (query, key, value)), strict=True)
    return torch.cat([_by_mask(q, k, v, None, rule) for q, k, v in sequences], 2)


def _by_bands(query: Tensor, key: Tensor, value: Tensor, edges: Tensor, rule: _Rule) -> Tensor:
    """For a short window: each band of queries meets only its own keys and those of the bands beside it."""
    length, band = query.shape[2], max(rule.reach or 0, _LEAST_BAND)
    numbers = torch.bucketize(torch.arange(length, device=edges.device, dtype=edges.dtype), edges, right=True)
    if length <= 3 * band:
        places = torch.arange(length, device=query.device)
        return _by_mask(
            query, key, value, ((numbers[:, None] == numbers) & rule.near(places, places))[None, None], rule
        )
    spare, neighbours = -length % band, 2 if rule.causal else 3

    def with_neighbours(values: Tensor) -> Tensor:
        """[heads, L, D] → [bands, heads, neighbours × band, D]."""
        bands = pad(values, (0, 0, band, spare + band)).unflatten(1, (-1, band)).transpose(0, 1)
        return torch.cat([bands[first : len(bands) - 2 + first] for first in range(neighbours)], 2)

    places = torch.arange(neighbours * band, device=query.device)
    sequences = with_neighbours(numbers[None, :, None])
    mask = (sequences[:, :, band : 2 * band] == sequences.mT) & rule.near(places[band : 2 * band], places)
    queries = pad(query[0], (0, 0, 0, spare)).unflatten(1, (-1, band)).transpose(0, 1)
    output = _by_mask(queries, with_neighbours(key[0]), with_neighbours(value[0]), mask, rule)
    return output.transpose(0, 1).flatten(1, 2)[None, :, :length]


def _by_flash(query: Tensor, key: Tensor, value: Tensor, edges: Tensor, longest: int, rule: _Rule) -> Tensor:
    """[tokens, heads, D] three times. This is what `varlen_attn` calls, which itself passes on no dropout."""
    window = {}
    if rule.reach is not None:
        window = {"window_size_left": rule.reach, "window_size_right": 0 if rule.causal else rule.reach}
    return torch.ops.aten._flash_attention_forward(
        query, key, value, edges, edges, longest, longest, rule.dropout, rule.causal, False, scale=rule.scale, **window
    )[0]


AttentionInterface.register(PACKED_ATTENTION, attend)
AttentionMaskInterface.register(PACKED_ATTENTION, flash_attention_mask)  # passes on the padding mask alone
