"""Batches for `model(**batch)` with Hugging Face models."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import numpy as np

from maskloom.errors import OptionError, check_choice
from maskloom.examples import Batch, Examples, RowShape
from maskloom.layouts.layout import Layout, first_places, numbered_columns, token_types, wide_columns
from maskloom.layouts.packed import Varlen

# Their position embeddings start after the pad id.
_OFFSET_POSITIONS = {
    "camembert",
    "data2vec-text",
    "esm",
    "ibert",
    "longformer",
    "luke",
    "mpnet",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
}
# These need a 2-D mask, or number positions themselves, or mix tokens outside attention.
_CANNOT_PACK = {
    "big_bird",
    "convbert",
    "deberta",
    "deberta-v2",
    "fnet",
    "funnel",
    "longformer",
    "luke",
    "mobilebert",
    "mpnet",
}
_FLOATS = ("float32", "float16", "bfloat16", "float64")


@dataclass(frozen=True)
class HuggingFace(Layout):
    """int64 [B, L] `input_ids`, `attention_mask` and `labels`. Pairs add `token_type_ids` and a label [B].

    Packed rows need the model's `config`. They get `position_ids`, and either an additive mask [B, 1, L, L] of `dtype`,
    made on the device as each batch is delivered, or, under flash attention, the `Varlen` arrays.
    """

    wants_wide_rows: ClassVar[bool] = True

    config: Any = field(default=None, repr=False, hash=False)
    _: KW_ONLY
    dtype: Any = "float32"

    def __post_init__(self) -> None:
        if self.config is not None and not hasattr(self.config, "model_type"):
            raise OptionError(
                f"HuggingFace takes a model's config, not a {type(self.config).__name__}. Pass model.config."
            )
        check_choice("dtype", self._dtype_name, _FLOATS)

    def check(self, shape: RowShape, batch_size: int, framework: str) -> None:
        if not shape.packed:
            return
        if self.config is None:
            raise OptionError(
                "packed rows need masks and positions that suit the model. Give layout=ml.layouts.HuggingFace("
                'model.config), or use the "segments" or "varlen" layout.'
            )
        if self.config.model_type in _CANNOT_PACK:
            raise OptionError(f"{self.config.model_type} models can't keep packed sequences apart. Use pack=False.")
        if self.finishes(shape) and framework not in ("numpy", "torch"):
            raise OptionError(f'dense masks are made for torch or NumPy, not {framework}. Use layout="segments".')

    def arrays(self, examples: Examples, batch_size: int) -> dict[str, np.ndarray]:
        inputs, mask, labels = wide_columns(examples)
        arrays = {"input_ids": inputs, "attention_mask": mask, "labels": labels}
        if examples.shape.packed:
            segments, positions = numbered_columns(examples)
            # `finish` expands this. Each pad is a segment of its own, so that it attends to itself alone.
            arrays["attention_mask"] = np.where(segments > 0, segments, -1 - np.arange(mask.shape[1], dtype=np.int32))
            arrays["position_ids"] = self._model_positions(positions.astype(np.int64), mask)
        if examples.shape.pair_task:
            pair_labels = examples.pair_labels.astype(np.int64)
            arrays["token_type_ids"] = token_types(examples, np.int64)
            arrays["next_sentence_label"] = pair_labels if examples.shape.packed else pair_labels[:, 0]
            if examples.shape.packed:
                arrays["cls_positions"] = first_places(examples).astype(np.int64)
        return self._for_model(arrays)

    def batches(self, examples: Examples, batch_size: int) -> list[Batch]:
        shape = examples.shape
        if shape.packed and self._flash:
            batches = [self._for_model(batch) for batch in Varlen().batches(examples, batch_size)]
            real = (np.arange(shape.seq_len) < examples.lengths[:, None]).reshape(len(batches), 1, -1)
            for batch, mask in zip(batches, real, strict=True):
                batch["position_ids"] = self._model_positions(batch["position_ids"], mask)
        else:
            batches = super().batches(examples, batch_size)
        if shape.packed and shape.causal:
            for batch in batches:
                batch["use_cache"] = False
        return batches

    def finishes(self, shape: RowShape) -> bool:
        return shape.packed and not self._flash

    def finish(self, batch: Batch, shape: RowShape) -> Batch:
        batch["attention_mask"] = dense_masks(batch["attention_mask"], self.config, shape.causal, self._dtype_name)
        return batch

    @property
    def _dtype_name(self) -> str:
        return str(getattr(self.dtype, "__name__", self.dtype)).removeprefix("torch.")

    @property
    def _flash(self) -> bool:
        return "flash" in (getattr(self.config, "_attn_implementation", None) or "")

    def _model_positions(self, positions: np.ndarray, mask: np.ndarray) -> np.ndarray:
        if self.config.model_type in _OFFSET_POSITIONS:
            return (positions + 1) * mask + self.config.pad_token_id
        return positions

    def _for_model(self, arrays: Batch) -> Batch:
        if self.config is not None and not getattr(self.config, "type_vocab_size", 0):
            arrays.pop("token_type_ids", None)
        if self.config is not None and self.config.model_type == "albert" and "next_sentence_label" in arrays:
            arrays["sentence_order_label"] = arrays.pop("next_sentence_label")
        return arrays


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
