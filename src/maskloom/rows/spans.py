"""From row numbers to spans: addresses of tokens in memory, in the order in which a row holds them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maskloom.examples import IGNORE
from maskloom.kernels.jit import Record, address_of, inline, kernel, prefetch
from maskloom.rows.cutting import SEPARATOR

SPAN = np.dtype(
    [
        ("address", "i8"),
        ("document", "i8"),  # its number in the corpus, or SEPARATOR
        ("sums", "i8"),  # for `check_once`; 0 where there is nothing to check
        ("marks", "i8"),
        ("length", "i4"),
        ("width", "i4"),  # bytes per token
        ("room", "i4"),
        ("ordinal", "i4"),
        ("role", "i4"),
        ("label", "i4"),
    ]
)
OPENS, CONTINUES, SECOND = 0, 1, 2
"""A span's role: it starts a sequence, runs on in one, or is a pair's B."""

AHEAD = 4
"""How many rows early their data is prefetched."""

PLACED_BLOCK = np.dtype(
    [
        ("first_cut", "i8"),
        ("first_document", "i8"),
        ("tokens", "i8"),  # an address
        ("num_tokens", "i8"),
        ("width", "i8"),
        ("offsets", "i8"),  # an address
        ("num_offsets", "i8"),
        ("sums", "i8"),
        ("marks", "i8"),
    ]
)


class Window(NamedTuple):
    """Some blocks, cut into rows. Row r is `cuts[row_firsts[r]:row_firsts[r + 1]]`."""

    blocks: np.ndarray
    cuts: np.ndarray
    row_firsts: np.ndarray


class RowSpans(NamedTuple):
    """Row r is `spans[extents[r, 0]:extents[r, 1]]`."""

    extents: np.ndarray
    spans: np.ndarray


def allocate_spans(window: Window, rows: np.ndarray, per_cut: int) -> RowSpans:
    counts = (window.row_firsts[rows + 1] - window.row_firsts[rows]) * per_cut
    ends = np.cumsum(counts, dtype=np.int64)
    return RowSpans(np.stack([ends - counts, ends], axis=1), np.empty(ends[-1], SPAN))


def join_spans(parts: Sequence[tuple[np.ndarray, RowSpans]], rows: int) -> RowSpans:
    """Put each part's rows at the places given with it. Rows that no part has stay empty."""
    extents, total = np.zeros((rows, 2), np.int64), 0
    for places, part in parts:
        extents[places] = part.extents + total
        total += len(part.spans)
    # As plain bytes: NumPy copies records field by field.
    spans = np.concatenate([np.empty(0, np.uint8), *(part.spans.view(np.uint8) for _, part in parts)])
    return RowSpans(extents, spans.view(SPAN))


def single_spans(window: Window, rows: np.ndarray, across: bool, separator: np.ndarray | None) -> RowSpans:
    """Each cut is a sequence, or `across` documents each row is one. `separator` is uint32 [1], if cuts need it."""
    out = allocate_spans(window, rows, 1)
    _single_spans(window, rows, across, 0 if separator is None else separator.ctypes.data, out)
    return out


@inline
def block_of(window: Window, cut: int) -> int:
    low, step = 0, 1
    while 2 * step < len(window.blocks):
        step *= 2
    while step:
        probe = min(low + step, len(window.blocks) - 1)
        low += (probe - low) & ((window.blocks[probe]["first_cut"] - cut - 1) >> 63)
        step >>= 1
    return low


@inline
def write_span(span: Record, block: Record, cut: Record, skip: int, length: int) -> None:
    """`length` tokens, from `skip` tokens into `cut`."""
    span["address"] = block["tokens"] + (cut["start"] + skip) * block["width"]
    span["document"] = block["first_document"] + cut["document"]
    span["length"], span["width"], span["room"] = length, block["width"], cut["room"] - skip
    span["sums"], span["marks"] = block["sums"], block["marks"]
    span["ordinal"], span["role"], span["label"] = cut["ordinal"], OPENS, IGNORE


@inline
def prefetch_cut(window: Window, rows: np.ndarray, index: int) -> None:
    if index < len(rows):
        prefetch(address_of(window.cuts) + window.row_firsts[rows[index]] * window.cuts.itemsize)


@kernel
def _single_spans(window: Window, rows: np.ndarray, across: bool, separator: int, out: RowSpans) -> None:
    for index in range(len(rows)):
        prefetch_cut(window, rows, index + AHEAD)
        first = window.row_firsts[rows[index]]
        block = window.blocks[block_of(window, first)]
        for number in range(out.extents[index, 1] - out.extents[index, 0]):
            cut, span = window.cuts[first + number], out.spans[out.extents[index, 0] + number]
            write_span(span, block, cut, 0, cut["length"])
            if across and number:
                span["role"] = CONTINUES
            if cut["document"] == SEPARATOR:
                span["address"], span["width"], span["document"], span["sums"] = separator, 4, SEPARATOR, 0
