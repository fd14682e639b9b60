"""Layouts that list a row's targets in a fixed number of slots."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from maskloom.batch import IGNORE, Examples, RowShape
from maskloom.errors import OptionError, check_choice, check_int, check_number, import_extra
from maskloom.frameworks.convert import Array
from maskloom.layouts.layout import Layout, target_slots, token_types, wide_pair_columns


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class HasRows(Protocol):
    """A Loader."""

    @property
    def shape(self) -> RowShape: ...
    @property
    def batch_size(self) -> int: ...


class _SlotLayout(Layout):
    def check(self, shape: RowShape, batch_size: int, framework: str) -> None:
        name = type(self).__name__.lower()
        if shape.packed:
            raise OptionError(
                f'the {name} layout can\'t keep packed sequences apart. Use layout="segments", or pack=False.'
            )
        if shape.causal:
            raise OptionError(f'the {name} layout lists masked targets. For Causal, use layout="hf" or "segments".')


@dataclass(frozen=True)
class Bert(_SlotLayout):
    """The seven features of Google's BERT and MLPerf: int64, but for float32 `masked_lm_weights`."""

    def arrays(self, examples: Examples, batch_size: int) -> dict[str, np.ndarray]:
        positions, ids, used = target_slots(examples)
        inputs, mask, types = wide_pair_columns(examples)
        return {
            "input_ids": inputs,
            "input_mask": mask,
            "segment_ids": types,
            "masked_lm_positions": positions,
            "masked_lm_ids": ids,
            "masked_lm_weights": used.astype(np.float32),
            "next_sentence_labels": np.maximum(examples.pair_labels, 0).astype(np.int64),
        }


@dataclass(frozen=True, kw_only=True)
class Static(_SlotLayout):
    """Eight arrays for static-graph Paddle and IPU programs; `list(batch.values())` is the feed list."""

    micro_batch_size: int | None = None
    """Target positions index the flattened micro batch. None is the whole batch."""
    int_dtype: str | None = None
    """None is int32 for positions and int64 for the rest."""
    float_dtype: str = "float32"
    ignore_index: int = -1
    """The label of unused slots, and of rows that hold no pair."""
    mask_value: float = -1e3

    def __post_init__(self) -> None:
        if self.micro_batch_size is not None:
            check_int("micro_batch_size", self.micro_batch_size, 1)
        if self.int_dtype is not None:
            check_choice("int_dtype", self.int_dtype, ("int32", "int64"))
        check_choice("float_dtype", self.float_dtype, ("float16", "float32", "float64"))
        check_int("ignore_index", self.ignore_index, -(2**31), 2**31 - 1)
        check_number("mask_value", self.mask_value, float(np.finfo(self.float_dtype).min), 0)

    def check(self, shape: RowShape, batch_size: int, framework: str) -> None:
        super().check(shape, batch_size, framework)
        if batch_size % (self.micro_batch_size or batch_size):
            raise OptionError(f"micro_batch_size={self.micro_batch_size} must divide batch_size={batch_size}.")

    def specs(self, loader: HasRows) -> dict[str, ArraySpec]:
        """The shape and dtype of each array in one micro batch of this loader, in feed order."""
        if getattr(loader, "layout", None) != self:
            raise OptionError("this takes a Loader that has this layout, as in loader.layout.specs(loader).")
        rows = self.micro_batch_size or loader.batch_size
        arrays = self.arrays(Examples.filler(loader.shape, rows), rows)
        return {name: ArraySpec(array.shape, array.dtype.name) for name, array in arrays.items()}

    def placeholders(self, loader: HasRows) -> dict[str, Array]:
        """A `paddle.static.data` for each of `specs`, in Paddle's current program."""
        specs, paddle = self.specs(loader), import_extra("paddle", "paddle")
        if paddle.in_dynamic_mode():
            raise OptionError("placeholders belong to a static graph. Call paddle.enable_static() first.")
        return {name: paddle.static.data(name, list(spec.shape), spec.dtype) for name, spec in specs.items()}

    def arrays(self, examples: Examples, batch_size: int) -> dict[str, np.ndarray]:
        ids, indices, floats = self.int_dtype or "int64", self.int_dtype or "int32", np.dtype(self.float_dtype)
        rows, seq_len = examples.inputs.shape
        positions, labels, used = target_slots(examples)
        positions += np.arange(rows)[:, None] % (self.micro_batch_size or batch_size) * seq_len
        places, pair_labels = np.arange(seq_len, dtype=indices), examples.pair_labels[:, 0]
        mask = np.where(places < examples.lengths[:, None], floats.type(0), floats.type(self.mask_value))
        return {
            "input_ids": examples.inputs.astype(ids),
            "segment_ids": token_types(examples, ids),
            "input_mask": mask.reshape(rows, 1, 1, seq_len),
            "masked_lm_positions": positions.astype(indices).reshape(-1),
            "masked_lm_labels": np.where(used, labels, self.ignore_index).astype(ids).reshape(-1),
            "next_sentence_labels": np.where(pair_labels == IGNORE, self.ignore_index, pair_labels).astype(ids),
            "masked_lm_scale": np.maximum(used.sum(axis=1, keepdims=True), 1).astype(floats),
            "position_ids": np.tile(places, (rows, 1)),
        }
