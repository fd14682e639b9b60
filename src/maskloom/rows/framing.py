"""Copying spans into rows, with the template's special tokens around them."""

from typing import NamedTuple

import numpy as np
from numba import uint32

from maskloom.batch import IGNORE, Examples, RowShape
from maskloom.corpus.checking import check_once, is_marked
from maskloom.corpus.checksums import SUM_BYTES, SUM_SHIFT
from maskloom.kernels.buffers import aligned_empty
from maskloom.kernels.jit import CACHE_LINE, array_at, fill, inline, kernel, prefetch
from maskloom.kernels.words import NOT_STORED, STARTS_WORD, OrdinaryIds, bit_at, count_ordinary
from maskloom.rows.cutting import SEPARATOR
from maskloom.rows.spans import AHEAD, OPENS, SECOND, RowSpans

_OUTSIDE = -1


class Frame(NamedTuple):
    """int32 ids before a sequence, between A and B, and after it."""

    prefix: np.ndarray
    middle: np.ndarray
    suffix: np.ndarray

    @property
    def size(self) -> int:
        return sum(map(len, self))


class FramedRows(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray
    token_mask: np.ndarray
    """Of width 0 unless the rows are wide."""
    bounds: np.ndarray
    second_starts: np.ndarray
    pair_labels: np.ndarray
    origins: np.ndarray


class Framing(NamedTuple):
    """Rows that are allocated but not yet written. Masking writes each row just before use, so it is in CPU cache."""

    rows: RowSpans
    frame: Frame
    pad_id: int
    ids: OrdinaryIds
    out: FramedRows
    ordinary: np.ndarray
    """int32 [K]: the ordinary tokens in each sequence of the latest row, which cost least to count while copying."""


def start_framing(
    rows: RowSpans, frame: Frame, shape: RowShape, ids: OrdinaryIds, wide: bool
) -> tuple[Examples, Framing]:
    """Allocate the rows. The Examples hold garbage until `frame_row` has written each row."""
    count, sequences, dtype = len(rows.extents), shape.max_per_row, np.int64 if wide else np.int32
    out = FramedRows(
        inputs=aligned_empty((count, shape.seq_len), dtype),
        labels=aligned_empty((count, shape.seq_len), dtype),
        token_mask=aligned_empty((count, shape.seq_len if wide else 0), dtype),
        bounds=np.empty((count, sequences + 1), np.int32),
        second_starts=np.empty((count, sequences), np.int32),
        pair_labels=np.empty((count, sequences), np.int32),
        origins=np.empty((count, 2), np.int64),
    )
    examples = Examples(shape=shape, **out._asdict())
    examples.token_mask = out.token_mask if wide else None
    return examples, Framing(rows, frame, shape.pad_id, ids, out, np.empty(sequences, np.int32))


@kernel
def frame_rows(framing: Framing) -> int:
    """Write all rows, stopping at the first with a bad checksum or id. Returns how many came before it."""
    for row in range(len(framing.rows.extents)):
        if not frame_row(framing, row):
            return row
    return len(framing.rows.extents)


@inline
def append(row: np.ndarray, place: int, tokens: np.ndarray) -> int:
    target = row[place:]
    for index in range(len(tokens)):
        target[index] = tokens[index]
    return place + len(tokens)


@inline
def _append_text(row: np.ndarray, place: int, tokens: np.ndarray, ids: OrdinaryIds) -> int:
    """Returns how many of the tokens are ordinary, or _OUTSIDE if one is outside the vocabulary."""
    target, farthest = row[place:], uint32(0)
    for index in range(len(tokens)):
        target[index] = tokens[index]
        farthest = max(farthest, uint32(uint32(tokens[index]) - uint32(ids.first)))
    if farthest < ids.length:
        return len(tokens)
    for index in range(len(tokens)):
        if tokens[index] >= len(ids.flags):
            return _OUTSIDE
    return count_ordinary(ids.flags, tokens)


@inline
def _prefetch_row(rows: RowSpans, row: int, lines: int) -> None:
    """Prefetch a row's tokens. Shuffled rows lie far apart, so the processor can't predict these reads."""
    if row < len(rows.extents):
        for number in range(rows.extents[row, 0], rows.extents[row, 1]):
            span = rows.spans[number]
            start = span["address"]
            end = start + min(span["length"] * span["width"] + CACHE_LINE, lines * CACHE_LINE)
            if span["sums"] and lines == 1:
                prefetch(span["sums"] + 4 * (start >> SUM_SHIFT))
                prefetch(span["marks"] + (start >> SUM_SHIFT + 3))
            elif span["sums"] and not is_marked(span["marks"], start):  # checking reads whole ranges
                start, end = start & -SUM_BYTES, (end - CACHE_LINE + SUM_BYTES - 1) & -SUM_BYTES
            for address in range(start, end, CACHE_LINE):
                prefetch(address)


@inline
def frame_row(framing: Framing, row: int) -> bool:
    """Write one row, with no targets. Returns whether its tokens match their sums and are within the vocabulary."""
    rows, frame, ids, out = framing.rows, framing.frame, framing.ids, framing.out
    _prefetch_row(rows, row + AHEAD, 1)  # finding its page takes longest
    _prefetch_row(rows, row + 1, 17)
    tokens, first, end = out.inputs[row], rows.extents[row, 0], rows.extents[row, 1]
    place, sequence, ordinary, sound = 0, 0, 0, True
    fill(out.pair_labels[row], IGNORE)
    out.bounds[row, 0], out.origins[row, 0], out.origins[row, 1] = 0, -1, -1
    for number in range(first, end):
        span = rows.spans[number]
        if span["role"] == OPENS:
            place, ordinary = append(tokens, place, frame.prefix), 0  # a template's tokens are all special
        elif span["role"] == SECOND:
            place = append(tokens, place, frame.middle)
            out.second_starts[row, sequence], out.pair_labels[row, sequence] = place, span["label"]
        address, length = span["address"], span["length"]
        if span["sums"] and not check_once(span["sums"], span["marks"], address, address + length * span["width"]):
            sound = False
        if span["width"] == 2:
            found = _append_text(tokens, place, array_at(address, length, np.uint16), ids)
        else:
            found = _append_text(tokens, place, array_at(address, length, np.uint32), ids)
        place, ordinary, sound = place + length, ordinary + found, sound and found != _OUTSIDE
        if out.origins[row, 0] < 0 and span["document"] != SEPARATOR:
            out.origins[row, 0], out.origins[row, 1] = span["document"], span["ordinal"]
        if number + 1 == end or rows.spans[number + 1]["role"] == OPENS:
            place = append(tokens, place, frame.suffix)
            if span["role"] != SECOND:
                out.second_starts[row, sequence] = place
            framing.ordinary[sequence] = ordinary
            sequence += 1
            out.bounds[row, sequence] = place
    fill(out.bounds[row, sequence + 1 :], place)
    fill(out.second_starts[row, sequence:], place)
    fill(tokens[place:], framing.pad_id)
    fill(out.labels[row], IGNORE)
    fill(out.token_mask[row, :place], 1)
    fill(out.token_mask[row, place:], 0)
    return sound


def stored_word_starts(rows: RowSpans, frame: Frame, seq_len: int) -> np.ndarray:
    """uint8 [B, L], for the rows that `frame_row` writes: whether each token starts a word."""
    starts = np.full((len(rows.extents), seq_len), STARTS_WORD, np.uint8)
    _copy_word_starts(rows, frame, starts)
    return starts


@kernel
def _copy_word_starts(rows: RowSpans, frame: Frame, starts: np.ndarray) -> None:
    for row in range(len(starts)):
        place = -len(frame.suffix)
        for number in range(rows.extents[row, 0], rows.extents[row, 1]):
            span = rows.spans[number]
            if span["role"] == OPENS:
                place += len(frame.suffix) + len(frame.prefix)
            elif span["role"] == SECOND:
                place += len(frame.middle)
            own = starts[row, place : place + span["length"]]
            if not span["words"]:
                fill(own, NOT_STORED)
            else:
                for index in range(1, len(own)):
                    own[index] = bit_at(span["words"] + index)
            place += len(own)
