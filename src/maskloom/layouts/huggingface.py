"""Batches for `model(**batch)` with Hugging Face models."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import numpy as np

from maskloom.batch import EXTRAS, Batch, Examples, RowShape
from maskloom.errors import OptionError, check_choice, warn
from maskloom.layouts.dense_masks import dense_masks
from maskloom.layouts.layout import Layout, first_places, loss_arrays, numbered_columns, token_types, wide_columns
from maskloom.layouts.packed import Varlen
from maskloom.models import configs, model_types
from maskloom.models.fit import check_direction
from maskloom.models.kinds import PAIR_HEADS, Config, first_position

_FLOATS = ("float32", "float16", "bfloat16", "float64")
ELECTRA_REMEDY = (
    "ElectraForPreTraining's own loss takes labels of 0 and 1 and a mask of one row for each sequence. Call it without "
    "labels and score its logits yourself, or train ElectraForMaskedLM."
)


@dataclass(frozen=True)
class HuggingFace(Layout):
    """int64 [B, L] `input_ids`, `attention_mask` and `labels`. Pairs add `token_type_ids` and a label [B].

    Packed rows need the model's `config`. They get `position_ids`, and either an additive mask [B, 1, L, L] of `dtype`,
    made on the device as each batch is delivered, or, under flash attention or `ml.hf.use_packed_attention`, the
    `Varlen` arrays. Unless it is given, `dtype` is the config's, or float32 if the config has none.
    Rows of `MLM(next_token=True)` are laid out in that way even if they are not packed, and attend both ways.
    """

    holds = frozenset(EXTRAS)
    wants_wide_rows: ClassVar[bool] = True

    config: Config = field(default=None, repr=False, hash=False)
    _: KW_ONLY
    dtype: Any = None

    def __post_init__(self) -> None:
        if self.config is not None and not hasattr(self.config, "model_type"):
            raise OptionError(
                f"HuggingFace takes a model's config, not a {type(self.config).__name__}. Pass model.config."
            )
        if self.dtype is not None:
            check_choice("dtype", _name(self.dtype), _FLOATS)

    def check_direction(self, shape: RowShape) -> None:
        if self.config is not None:
            check_direction(self.config, shape)

    def check(self, shape: RowShape, batch_size: int, framework: str) -> None:
        if not sets_attention(shape):
            return
        if self.config is None and shape.next_token:
            raise OptionError(
                "MLM(next_token=True) needs masks that make a decoder attend both ways, and the hf layout can't make "
                "those without a config. Give layout=ml.layouts.HuggingFace(model.config)."
            )
        if self.config is None:
            raise OptionError(
                "packed rows need masks and positions that suit the model. Give layout=ml.layouts.HuggingFace("
                'model.config), or use the "segments" or "varlen" layout.'
            )
        kind, verdict = self.config.model_type, configs.packing_verdict(self.config, shape.seq_len)
        if shape.next_token and (verdict.status == "leaks" or kind in model_types.ONE_WAY):
            reason = verdict.reason if verdict.status == "leaks" else "it hides later tokens whatever its mask"
            raise OptionError(f"this {kind} model can't be made to attend both ways: {reason}. Use ml.Causal().")
        if verdict.status == "leaks":
            raise OptionError(f"this {kind} model can't keep packed sequences apart: {verdict.reason}. Use pack=False.")
        if self._has_dense_masks(shape) and framework not in ("numpy", "torch"):
            raise OptionError(f'dense masks are made for torch or NumPy, not {framework}. Use layout="segments".')
        if "ElectraForPreTraining" in (getattr(self.config, "architectures", None) or ()):
            warn(ELECTRA_REMEDY)

    def doubt(self, shape: RowShape) -> str | None:
        verdict = configs.packing_verdict(self.config, shape.seq_len) if sets_attention(shape) else None
        if verdict is None or verdict.status != "unknown":
            return None
        task, instead = "keep packed sequences apart", "pack=False"
        if shape.next_token:
            task, instead = "follow masks that attend both ways", "ml.Causal()"
        return (
            f"this {self.config.model_type} model may not {task}: {verdict.reason}. Give the Loader model=model, "
            f"which tries the real one, or use {instead}."
        )

    def arrays(self, examples: Examples, batch_size: int) -> dict[str, np.ndarray]:
        inputs, mask, labels = wide_columns(examples)
        arrays = {"input_ids": inputs, "attention_mask": mask, "labels": labels, **loss_arrays(examples)}
        if sets_attention(examples.shape):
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
        if sets_attention(shape) and configs.reads_lengths(self.config):
            batches = [self._for_model(batch) for batch in Varlen().batches(examples, batch_size)]
            real = (np.arange(shape.seq_len) < examples.lengths[:, None]).reshape(len(batches), 1, -1)
            for batch, mask in zip(batches, real, strict=True):
                batch["position_ids"] = self._model_positions(batch["position_ids"], mask)
                if shape.next_token:
                    batch["is_causal"] = False
        else:
            batches = super().batches(examples, batch_size)
        if (shape.packed and shape.causal) or shape.next_token:
            for batch in batches:
                batch["use_cache"] = False
        return batches

    def finishes(self, shape: RowShape) -> bool:
        return self._has_dense_masks(shape) or super().finishes(shape)

    def finish(self, batch: Batch, shape: RowShape) -> Batch:
        if self._has_dense_masks(shape):
            segments, positions = batch["attention_mask"], batch["position_ids"]
            batch["attention_mask"] = dense_masks(segments, positions, self.config, shape, self.dtype_name)
        return super().finish(batch, shape)

    def _has_dense_masks(self, shape: RowShape) -> bool:
        return sets_attention(shape) and not configs.reads_lengths(self.config)

    @property
    def dtype_name(self) -> str:
        name = _name(getattr(self.config, "dtype", None) if self.dtype is None else self.dtype)
        return name if name in _FLOATS else "float32"

    def _model_positions(self, positions: np.ndarray, mask: np.ndarray) -> np.ndarray:
        first = first_position(self.config)
        return (positions + 1) * mask + (first - 1) if first else positions

    def _for_model(self, arrays: Batch) -> Batch:
        if self.config is None:
            return arrays
        if not getattr(self.config, "type_vocab_size", 0):
            arrays.pop("token_type_ids", None)
        head = PAIR_HEADS.get(self.config.model_type)
        if head and head.label not in arrays and "next_sentence_label" in arrays:
            arrays[head.label] = arrays.pop("next_sentence_label")
        return arrays


def sets_attention(shape: RowShape) -> bool:
    """Whether the model's own masks would be wrong for these rows."""
    return shape.packed or shape.next_token


def _name(dtype: Any) -> str:
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
