"""Best-fit decreasing: each sequence, longest first, joins the fullest row that still has room for it."""

from typing import NamedTuple

import numpy as np

from maskloom.kernels.jit import inline, kernel

NONE = -1


class _OpenRows(NamedTuple):
    """Rows that can take more, as a stack for each amount of free space."""

    tops: np.ndarray
    beneath: np.ndarray
    occupied: np.ndarray
    """How many rows each 64 stacks hold together, so that a search can leap over empty ones."""
    sequences: np.ndarray


def pack(sizes: np.ndarray, width: int, max_per_row: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sequences' numbers in row order, and where in that order each row starts, followed by the end."""
    longest_first = np.argsort(-sizes, kind="stable")
    rows = _OpenRows(
        tops=np.full(width + 1, NONE, np.int64),
        beneath=np.empty(len(sizes), np.int64),
        occupied=np.zeros(width // 64 + 1, np.int64),
        sequences=np.zeros(len(sizes), np.int64),
    )
    row_of = np.empty(len(sizes), np.int64)
    count = _best_fit(sizes[longest_first].astype(np.int64), max_per_row, rows, row_of)
    row_firsts = np.concatenate([[0], np.cumsum(rows.sequences[:count])])
    return longest_first[np.argsort(row_of, kind="stable")], row_firsts


@inline
def _tightest_space(rows: _OpenRows, size: int) -> int:
    space = size
    while space < len(rows.tops):
        if rows.occupied[space >> 6] == 0:
            space = (space | 63) + 1
        elif rows.tops[space] == NONE:
            space += 1
        else:
            return space
    return NONE


@kernel
def _best_fit(sizes: np.ndarray, max_per_row: int, rows: _OpenRows, row_of: np.ndarray) -> int:
    count = 0
    for sequence in range(len(sizes)):
        space = _tightest_space(rows, sizes[sequence])
        if space == NONE:
            row, space = count, len(rows.tops) - 1
            count += 1
        else:
            row = rows.tops[space]
            rows.tops[space] = rows.beneath[row]
            rows.occupied[space >> 6] -= 1
        row_of[sequence] = row
        rows.sequences[row] += 1
        space -= sizes[sequence]
        if space > 0 and rows.sequences[row] < max_per_row:
            rows.beneath[row] = rows.tops[space]
            rows.tops[space] = row
            rows.occupied[space >> 6] += 1
    return count
