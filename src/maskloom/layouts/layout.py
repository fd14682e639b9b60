"""What every layout does, and the per-token arrays that layouts derive from Examples."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from numba import int64, uint64
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import DTypeLike

from maskloom.batch import IGNORE, Batch, Examples, RowShape
from maskloom.kernels.buffers import aligned_empty
from maskloom.kernels.jit import fill, kernel
from maskloom.kernels.randomness import count_up


class Layout(ABC):
    holds: ClassVar[frozenset[str]] = frozenset()
    """The keys of `batch.EXTRAS` that this layout supports."""
    wants_user_ids: ClassVar[bool] = False
    """If True, `Examples.origins` holds the user's document ids instead of document numbers. This costs a look-up."""
    wants_wide_rows: ClassVar[bool] = False
    """An optional speed-up: see `Examples.token_mask`. Layouts must accept int32 rows too."""

    def check(self, shape: RowShape, batch_size: int, framework: str) -> None:  # noqa: B027
        """Refuse rows that this layout would misrepresent."""

    def check_direction(self, shape: RowShape) -> None:  # noqa: B027
        """Refuse targets that the layout's model, if it knows one, would score wrongly."""

    def doubt(self, shape: RowShape) -> str | None:
        """Why these rows may not be served until the real model has been tried on them, if that is so."""
        return None

    @abstractmethod
    def arrays(self, examples: Examples, batch_size: int) -> dict[str, np.ndarray]:
        """The arrays of several batches at once. Each array's first axis divides evenly between the batches."""

    def batches(self, examples: Examples, batch_size: int) -> list[Batch]:
        """The rows, a multiple of `batch_size`, as batches of NumPy arrays that don't overlap."""
        arrays, count = self.arrays(examples, batch_size), len(examples) // batch_size
        if count == 1:
            return [arrays]
        parts = [array.reshape(count, len(array) // count, *array.shape[1:]) for array in arrays.values()]
        names = tuple(arrays)
        return [dict(zip(names, batch)) for batch in zip(*parts)]  # noqa: B905 (strict= doubles the cost of a small batch)

    def finishes(self, shape: RowShape) -> bool:
        """Whether batches need `finish`."""
        return shape.weighted

    def finish(self, batch: Batch, shape: RowShape) -> Batch:
        """Add what is too large to make ahead, or needs the whole batch. The batch is on its device by now."""
        if shape.weighted:  # under a JAX sharding, only now are all processes' rows together
            total = batch["loss_denominator"].sum()
            batch["loss_denominator"] = np.asarray(total) if isinstance(total, np.generic) else total
        return batch


def loss_arrays(examples: Examples) -> dict[str, np.ndarray]:
    """Where targets have weights: those, and each row's share of the denominator, which `Layout.finish` adds up."""
    if examples.loss_weights is None or examples.loss_counts is None:
        return {}
    return {"loss_weights": examples.loss_weights, "loss_denominator": examples.loss_counts}


def wide_columns(examples: Examples) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """int64 [B, L]: inputs, 1 on tokens and 0 on padding, and labels."""
    if examples.token_mask is not None:
        return examples.inputs, examples.token_mask, examples.labels
    if examples.shape.target_len:  # these are int64 already
        real = np.arange(examples.shape.seq_len) < examples.lengths[:, None]
        return examples.inputs, real.astype(np.int64), examples.labels
    inputs, mask, labels = (aligned_empty(examples.inputs.shape, np.int64) for _ in range(3))
    _widen(examples.inputs, examples.labels, examples.bounds, inputs, mask, labels)
    return inputs, mask, labels


def wide_pair_columns(examples: Examples) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """int64 [B, L], for rows that are not packed: inputs, 1 on tokens and 0 on padding, and token types."""
    inputs, mask, types = (aligned_empty(examples.inputs.shape, np.int64) for _ in range(3))
    _widen_pairs(
        examples.inputs, examples.bounds, examples.second_starts, examples.shape.second_type, (inputs, mask, types)
    )
    return inputs, mask, types


def numbered_columns(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """int32 [B, L]: each token's sequence from 1, and its position in that from 0. Both are 0 on padding."""
    segments, positions = (aligned_empty(examples.inputs.shape, np.int32) for _ in range(2))
    _number(examples.bounds, segments, positions)
    return segments, positions


def token_types(examples: Examples, dtype: DTypeLike) -> np.ndarray:
    """[B, L]: the template's type on each pair's B and on what closes it; 0 elsewhere."""
    types: np.ndarray = aligned_empty(examples.inputs.shape, dtype)
    _mark_seconds(examples.bounds, examples.second_starts, examples.shape.second_type, types)
    return types


def first_places(examples: Examples) -> np.ndarray:
    """int32 [B, K]: where each sequence starts; 0 for unused ones."""
    starts = examples.bounds[:, :-1]
    return np.where(starts < examples.bounds[:, 1:], starts, 0)


def target_slots(examples: Examples) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """int64 [B, P]: the targets' ascending positions and ids, padded with 0; and bool [B, P], the slots in use."""
    slots = examples.shape.max_predictions
    positions, ids = np.zeros((2, len(examples), slots), np.int64)
    used = np.empty((len(examples), slots), bool)
    _list_targets(examples.labels, positions, ids, used)
    return positions, ids, used


@kernel
def _widen(
    inputs: np.ndarray,
    labels: np.ndarray,
    bounds: np.ndarray,
    wide: np.ndarray,
    mask: np.ndarray,
    wide_labels: np.ndarray,
) -> None:
    for row in range(len(inputs)):
        length = bounds[row, -1]
        for place in range(inputs.shape[1]):
            wide[row, place] = inputs[row, place]
            mask[row, place] = place < length
            wide_labels[row, place] = labels[row, place]


@kernel
def _widen_pairs(
    inputs: np.ndarray, bounds: np.ndarray, second_starts: np.ndarray, second_type: int, out: tuple[np.ndarray, ...]
) -> None:
    wide, mask, types = out
    for row in range(len(inputs)):
        length, second_start = bounds[row, -1], second_starts[row, 0]
        for place in range(inputs.shape[1]):
            wide[row, place] = inputs[row, place]
            mask[row, place] = place < length
            types[row, place] = second_type if (second_start <= place) & (place < length) else 0


@kernel
def _number(bounds: np.ndarray, segments: np.ndarray, positions: np.ndarray) -> None:
    for row in range(len(bounds)):
        length, sequence = bounds[row, -1], 0
        while bounds[row, sequence] < length:
            start, end = bounds[row, sequence], bounds[row, sequence + 1]
            sequence += 1
            fill(segments[row, start:end], sequence)
            count_up(positions[row, start:end])
        fill(segments[row, length:], 0)
        fill(positions[row, length:], 0)


@kernel
def _mark_seconds(bounds: np.ndarray, second_starts: np.ndarray, second_type: int, types: np.ndarray) -> None:
    for row in range(len(bounds)):
        fill(types[row], 0)
        for sequence in range(second_starts.shape[1]):
            fill(types[row, second_starts[row, sequence] : bounds[row, sequence + 1]], second_type)


@kernel
def _list_targets(labels: np.ndarray, positions: np.ndarray, ids: np.ndarray, used: np.ndarray) -> None:
    slots = positions.shape[1]
    for row in range(len(labels)):
        count = 0
        for start in range(0, labels.shape[1], 64):  # a bit for each label, so that only targets are visited
            some, targets = labels[row, start : start + 64], uint64(0)
            for place in range(len(some)):
                targets |= uint64(some[place] != IGNORE) << uint64(place)
            while targets != 0 and count < slots:
                place = trailing_zeros(targets)
                positions[row, uint64(count)], ids[row, uint64(count)] = start + int64(place), some[place]
                targets, count = targets & (targets - uint64(1)), count + 1
        for slot in range(slots):
            used[row, slot] = slot < count
