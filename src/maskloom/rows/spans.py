"""From row numbers to spans: addresses of tokens in memory, in the order in which a row holds them."""

from typing import NamedTuple

import numpy as np

from maskloom.batch import IGNORE
from maskloom.kernels.jit import Record, address_of, inline, prefetch
from maskloom.rows.cutting import SEPARATOR

SPAN = np.dtype(
    [
        ("address", "i8"),
        ("document", "i8"),  # its number in the corpus, or SEPARATOR
        ("sums", "i8"),  # for `check_once`; 0 where there is nothing to check
        ("marks", "i8"),  # the address of the bits that say which ranges have been checked
        ("words", "i8"),  # the address of its first token's bit; 0 where words are not stored
        ("length", "i4"),
        ("width", "i4"),  # bytes per token
        ("room", "i4"),  # tokens from its start to the document's end
        ("ordinal", "i4"),  # how many cuts of its slice come before it
        ("role", "i4"),
        ("label", "i4"),
    ]
)
OPENS, CONTINUES, SECOND = 0, 1, 2
"""A span's role: it starts a sequence, goes on in one, or is a pair's B."""

AHEAD = 4
"""How many rows early their data is prefetched."""


class Window(NamedTuple):
    """Some blocks, cut into rows. Row r is `cuts[row_firsts[r]:row_firsts[r + 1]]`."""

    groups: np.ndarray
    cuts: np.ndarray
    row_firsts: np.ndarray


class RowSpans(NamedTuple):
    """Row r is `spans[extents[r, 0]:extents[r, 1]]`."""

    extents: np.ndarray
    spans: np.ndarray


@inline
def write_span(span: Record, group: Record, cut: Record, skip: int, length: int) -> None:
    """`length` tokens, from `skip` tokens into `cut`."""
    span["address"] = group["tokens"] + (cut["start"] + skip) * group["width"]
    span["document"] = cut["document"]
    span["length"], span["width"], span["room"] = length, group["width"], cut["room"] - skip
    span["sums"], span["marks"] = group["sums"], group["marks"]
    span["words"] = group["words"] + cut["start"] + skip if group["words"] else 0
    span["ordinal"], span["role"], span["label"] = cut["ordinal"], OPENS, IGNORE


@inline
def prefetch_cut(window: Window, rows: np.ndarray, index: int) -> None:
    if index < len(rows):
        prefetch(address_of(window.cuts) + window.row_firsts[rows[index]] * window.cuts.itemsize)


@inline
def single_spans(window: Window, rows: np.ndarray, across: bool, separator: int, out: RowSpans) -> None:
    """Each cut of text starts a sequence, or `across` documents each row is one. `separator` is a uint32's address."""
    for index in range(len(rows)):
        prefetch_cut(window, rows, index + AHEAD)
        first = window.row_firsts[rows[index]]
        for number in range(out.extents[index, 1] - out.extents[index, 0]):
            cut, span = window.cuts[first + number], out.spans[out.extents[index, 0] + number]
            write_span(span, window.groups[cut["group"]], cut, 0, cut["length"])
            if number and (across or cut["document"] == SEPARATOR):
                span["role"] = CONTINUES
            if cut["document"] == SEPARATOR:
                span["address"], span["width"], span["sums"] = separator, 4, 0
