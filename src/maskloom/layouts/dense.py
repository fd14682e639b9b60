"""Additive attention masks for packed rows. A boolean mask would leak under eager attention."""

from typing import Any

import numpy as np


def dense_masks(segments: Any, config: Any, causal: bool, dtype: str) -> Any:
    """[B, 1, L, L] from segment ids [B, L], on their device; a dict of two for a model with sliding layers."""
    places = _arange(segments)
    allowed = segments[:, None, :, None] == segments[:, None, None, :]
    if causal:
        allowed &= places[:, None] >= places[None, :]
    reach = _sliding_reach(config, causal)
    if reach is None:
        return _additive(allowed, dtype)
    near = allowed & (places[:, None] <= places[None, :] + reach) & (places[None, :] <= places[:, None] + reach)
    if not getattr(config, "layer_types", None):  # every layer slides
        return _additive(near, dtype)
    return {"full_attention": _additive(allowed, dtype), "sliding_attention": _additive(near, dtype)}


def _sliding_reach(config: Any, causal: bool) -> int | None:
    """How many tokens away a sliding layer sees. A model given one ready mask would silently use it in every layer."""
    window, layer_types = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    if window is None or (layer_types and "sliding_attention" not in layer_types and config.model_type != "modernbert"):
        return None
    return int(window) - 1 if causal else int(window)


def _arange(segments: Any) -> Any:
    if isinstance(segments, np.ndarray):
        return np.arange(segments.shape[1])
    import torch

    return torch.arange(segments.shape[1], device=segments.device)


def _additive(allowed: Any, dtype: str) -> Any:
    if isinstance(allowed, np.ndarray):
        import ml_dtypes

        kind = np.dtype(dtype)
        return np.where(allowed, kind.type(0), kind.type(ml_dtypes.finfo(kind).min))
    import torch

    torch_kind = getattr(torch, dtype)
    mask = torch.full(allowed.shape, torch.finfo(torch_kind).min, dtype=torch_kind, device=allowed.device)
    return mask.masked_fill_(allowed, 0)
