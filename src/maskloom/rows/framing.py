"""Copying spans into rows, with the template's special tokens around them."""

from typing import NamedTuple

import numpy as np
from numba import uint32

from maskloom.buffers import aligned_empty
from maskloom.examples import IGNORE, Examples, RowShape
from maskloom.kernel import CACHE_LINE, array_at, fill, inline, kernel, prefetch
from maskloom.rows.cutting import SEPARATOR
from maskloom.rows.spans import AHEAD, OPENS, SECOND, RowSpans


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
    token_mask: np.ndarray
    """Of width 0 unless the rows are wide."""
    bounds: np.ndarray
    second_starts: np.ndarray
    pair_labels: np.ndarray
    origins: np.ndarray


class Framing(NamedTuple):
    """Rows that are allocated but not yet written. Masking writes each just in time, while it is in the cache."""

    rows: RowSpans
    frame: Frame
    pad_id: int
    vocab_size: int
    out: _Out


def start_framing(
    rows: RowSpans, frame: Frame, shape: RowShape, vocab_size: int, wide: bool
) -> tuple[Examples, Framing]:
    """Examples that mean nothing until the framing is done."""
    count, sequences, dtype = len(rows.extents), shape.max_per_row, np.int64 if wide else np.int32
    out = _Out(
        inputs=aligned_empty((count, shape.seq_len), dtype),
        labels=aligned_empty((count, shape.seq_len), dtype),
        token_mask=aligned_empty((count, shape.seq_len * wide), dtype),
        bounds=np.empty((count, sequences + 1), np.int32),
        second_starts=np.empty((count, sequences), np.int32),
        pair_labels=np.empty((count, sequences), np.int32),
        origins=np.empty((count, 2), np.int64),
    )
    examples = Examples(shape=shape, **out._asdict())
    examples.token_mask = out.token_mask if wide else None
    return examples, Framing(rows, frame, shape.pad_id, vocab_size, out)


@kernel
def frame_rows(framing: Framing) -> int:
    """Returns how many rows were written before the first with an id outside the vocabulary."""
    for row in range(len(framing.rows.extents)):
        if not frame_row(framing, row):
            return row
    return len(framing.rows.extents)


@inline
def _append(row: np.ndarray, place: int, tokens: np.ndarray) -> int:
    target = row[place:]
    for index in range(len(tokens)):
        target[index] = tokens[index]
    return place + len(tokens)


@inline
def _append_checked(row: np.ndarray, place: int, tokens: np.ndarray, vocab_size: int) -> bool:
    target, highest = row[place:], uint32(0)
    for index in range(len(tokens)):
        target[index] = tokens[index]
        highest = max(highest, uint32(tokens[index]))
    return highest < vocab_size


@inline
def _prefetch_row(rows: RowSpans, row: int, lines: int) -> None:
    """Shuffled rows lie far apart, where the processor can't foresee them."""
    if row < len(rows.extents):
        for number in range(rows.extents[row, 0], rows.extents[row, 1]):
            span = rows.spans[number]
            for offset in range(0, min(span["length"] * span["width"] + CACHE_LINE, lines * CACHE_LINE), CACHE_LINE):
                prefetch(span["address"] + offset)


@inline
def frame_row(framing: Framing, row: int) -> bool:
    """Write one row, with no targets. Returns whether its ids are within the vocabulary."""
    rows, frame, out = framing.rows, framing.frame, framing.out
    _prefetch_row(rows, row + AHEAD, 1)  # finding its page takes longest
    _prefetch_row(rows, row + 1, 17)
    tokens, first, end = out.inputs[row], rows.extents[row, 0], rows.extents[row, 1]
    place, sequence, sound = 0, 0, True
    fill(out.pair_labels[row], IGNORE)
    out.bounds[row, 0], out.origins[row, 0], out.origins[row, 1] = 0, -1, -1
    for number in range(first, end):
        span = rows.spans[number]
        if span["role"] == OPENS:
            place = _append(tokens, place, frame.prefix)
        elif span["role"] == SECOND:
            place = _append(tokens, place, frame.middle)
            out.second_starts[row, sequence], out.pair_labels[row, sequence] = place, span["label"]
        address, length = span["address"], span["length"]
        if span["width"] == 2:
            sound &= _append_checked(tokens, place, array_at(address, length, np.uint16), framing.vocab_size)
        else:
            sound &= _append_checked(tokens, place, array_at(address, length, np.uint32), framing.vocab_size)
        place += length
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
    fill(tokens[place:], framing.pad_id)
    fill(out.labels[row], IGNORE)
    fill(out.token_mask[row, :place], 1)
    fill(out.token_mask[row, place:], 0)
    return sound
