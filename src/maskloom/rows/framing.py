"""Copying spans into rows, with the template's special tokens around them."""

from typing import NamedTuple

import numpy as np
from numba import uint32

from maskloom.examples import IGNORE, Examples, RowShape
from maskloom.kernel import array_at, inline, kernel, prefetch
from maskloom.rows.cutting import SEPARATOR
from maskloom.rows.spans import OPENS, SECOND, RowSpans

CACHE_LINE = 64


class Frame(NamedTuple):
    """int32 ids before a sequence, between A and B, and after it."""

    prefix: np.ndarray
    middle: np.ndarray
    suffix: np.ndarray

    @property
    def size(self) -> int:
        return sum(map(len, self))


class _Out(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray
    bounds: np.ndarray
    second_starts: np.ndarray
    pair_labels: np.ndarray
    origins: np.ndarray


def frame_rows(rows: RowSpans, frame: Frame, shape: RowShape) -> tuple[Examples, int]:
    """The rows, with no targets yet, and the highest token id in them."""
    count, sequences = len(rows.extents), shape.max_per_row
    out = _Out(
        inputs=np.empty((count, shape.seq_len), np.int32),
        labels=np.empty((count, shape.seq_len), np.int32),
        bounds=np.empty((count, sequences + 1), np.int32),
        second_starts=np.empty((count, sequences), np.int32),
        pair_labels=np.empty((count, sequences), np.int32),
        origins=np.empty((count, 2), np.int64),
    )
    highest = _frame_rows(rows, frame, shape.pad_id, out)
    return Examples(shape=shape, **out._asdict()), highest


@inline
def fill(values: np.ndarray, value: int) -> None:
    for index in range(len(values)):
        values[index] = value


@inline
def _append(row: np.ndarray, place: int, tokens: np.ndarray) -> int:
    target = row[place:]
    for index in range(len(tokens)):
        target[index] = tokens[index]
    return place + len(tokens)


@inline
def _highest(row: np.ndarray) -> int:
    highest = uint32(0)
    for index in range(len(row)):
        highest = max(highest, uint32(row[index]))
    return highest


@inline
def _prefetch_row(rows: RowSpans, row: int) -> None:
    """Shuffled rows lie far apart, where the processor can't foresee them."""
    for number in range(rows.extents[row, 0], rows.extents[row, 1]):
        span = rows.spans[number]
        for offset in range(0, min(span["length"] * span["width"], 16 * CACHE_LINE) + CACHE_LINE, CACHE_LINE):
            prefetch(span["address"] + offset)


@kernel
def _frame_rows(rows: RowSpans, frame: Frame, pad_id: int, out: _Out) -> int:
    highest = uint32(0)
    for row in range(len(rows.extents)):
        if row + 1 < len(rows.extents):
            _prefetch_row(rows, row + 1)
        tokens, first, end = out.inputs[row], rows.extents[row, 0], rows.extents[row, 1]
        place, sequence = 0, 0
        fill(out.pair_labels[row], IGNORE)
        out.bounds[row, 0], out.origins[row, 0], out.origins[row, 1] = 0, -1, -1
        for number in range(first, end):
            span = rows.spans[number]
            if span["role"] == OPENS:
                place = _append(tokens, place, frame.prefix)
            elif span["role"] == SECOND:
                place = _append(tokens, place, frame.middle)
                out.second_starts[row, sequence], out.pair_labels[row, sequence] = place, span["label"]
            if span["width"] == 2:
                place = _append(tokens, place, array_at(span["address"], span["length"], np.uint16))
            else:
                place = _append(tokens, place, array_at(span["address"], span["length"], np.uint32))
            if out.origins[row, 0] < 0 and span["document"] != SEPARATOR:
                out.origins[row, 0], out.origins[row, 1] = span["document"], span["ordinal"]
            if number + 1 == end or rows.spans[number + 1]["role"] == OPENS:
                place = _append(tokens, place, frame.suffix)
                if span["role"] != SECOND:
                    out.second_starts[row, sequence] = place
                sequence += 1
                out.bounds[row, sequence] = place
        fill(out.bounds[row, sequence + 1 :], place)
        fill(out.second_starts[row, sequence:], place)
        fill(tokens[place:], pad_id)
        fill(out.labels[row], IGNORE)
        highest = max(highest, _highest(tokens[:place]))
    return highest
