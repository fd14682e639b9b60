"""Additive attention masks [B, 1, L, L] that keep a packed row's sequences apart."""

from typing import TYPE_CHECKING

import numpy as np

from maskloom.batch import Batch, RowShape
from maskloom.frameworks.convert import Array, from_numpy
from maskloom.kernels.buffers import aligned_empty
from maskloom.kernels.jit import CACHE_LINE, address_of, copy_memory, fill, finish_streaming, kernel, stream_line
from maskloom.models import configs
from maskloom.models.kinds import Config, text_config

if TYPE_CHECKING:
    import torch


def dense_masks(segments: Array, positions: Array, config: Config, shape: RowShape, dtype: str) -> "Array | Batch":
    """Make masks from segment ids and positions [B, L], on their device.

    If layers need different masks, returns a dict by kind of layer: a model would silently use a single mask in all.
    """
    text, length = text_config(config), segments.shape[1]

    def mask(groups: Array, reach: int = length) -> Array:
        return _mask(groups, reach, 0 if shape.causal else reach, dtype)

    local = {}
    reach = configs.sliding_reach(text, of_decoder=shape.causal or shape.next_token)
    # One mask is enough for a window as wide as the row.
    if reach is not None and reach < length - 1:
        if not getattr(text, "layer_types", None):  # every layer slides
            return mask(segments, reach)
        local["sliding_attention"] = mask(segments, reach)
    if "chunked_attention" in configs.layer_kinds(text) and text.attention_chunk_size < length:
        local["chunked_attention"] = mask(positions // text.attention_chunk_size * (2 * length + 1) + segments)
    return {"full_attention": mask(segments), **local} if local else mask(segments)


def _mask(groups: Array, before: int, after: int, dtype: str) -> Array:
    """A token sees its neighbours of equal `groups`, as far as so many places before and after it."""
    import ml_dtypes

    if not isinstance(groups, np.ndarray):
        import torch

        if groups.device.type != "cpu":
            return mask_on_device(groups, before, after, getattr(torch, dtype))
        return from_numpy(_mask(groups.numpy(), before, after, dtype))
    # The floats' bits are written as integers, since Numba has no 16-bit floats.
    (rows, length), kind = groups.shape, np.dtype(dtype)
    hidden: np.integer = np.array([ml_dtypes.finfo(kind).min], kind).view(f"i{kind.itemsize}")[0]
    out = aligned_empty((rows, 1, length, length), hidden.dtype)
    _write_mask(groups.astype(np.int64), before, after, hidden, np.empty(length, hidden.dtype), out)
    return out.view(kind)


def mask_on_device(groups: "torch.Tensor", before: int, after: int, dtype: "torch.dtype") -> "torch.Tensor":
    import torch

    places = torch.arange(groups.shape[1], device=groups.device)
    allowed = groups[:, None, :, None] == groups[:, None, None, :]
    allowed &= (places[:, None] - before <= places) & (places <= places[:, None] + after)
    mask = torch.full(allowed.shape, torch.finfo(dtype).min, dtype=dtype, device=groups.device)
    return mask.masked_fill_(allowed, 0)


@kernel
def _write_mask(
    groups: np.ndarray, before: int, after: int, hidden: np.integer, line: np.ndarray, out: np.ndarray
) -> None:
    """`line` is work space for what one token sees, which is mostly what the token before it saw."""
    length, size = len(line), len(line) * line.itemsize
    for row in range(len(groups)):
        start = end = 0
        seen = 0, 0
        for place in range(length):
            if place == end:
                start = place
                while end < length and groups[row, end] == groups[row, start]:
                    end += 1
            low, high = max(start, place - before), min(end, place + after + 1)
            if (low, high) != seen:
                fill(line, hidden)
                fill(line[low:high], 0)
            seen, target = (low, high), address_of(out) + (row * length + place) * size
            if size % CACHE_LINE:
                copy_memory(target, address_of(line), size)
            else:
                for offset in range(0, size, CACHE_LINE):
                    stream_line(target + offset, address_of(line) + offset)
    finish_streaming()
