"""Checking tokens against their sums inside a kernel. `corpus/checksums.py` describes the sums."""

import numpy as np
from numba import uint32, uint64

from maskloom.corpus.checksums import SUM_BYTES, SUM_FACTORS, SUM_SHIFT, SUM_START
from maskloom.kernels.jit import array_at, inline, kernel, writable_array_at

_WORDS = len(SUM_FACTORS)


def new_marks(address: int, size: int) -> tuple[np.ndarray, int]:
    """Allocate a bit for each checksummed range of these bytes, to be set once the range is checked.

    Returns the array, and the address that `is_marked` takes.
    """
    marks = np.zeros((size >> SUM_SHIFT + 3) + 2, np.uint8)
    return marks, marks.ctypes.data - (address >> SUM_SHIFT + 3)


@inline
def is_marked(marks: int, address: int) -> bool:
    number = address >> SUM_SHIFT
    return array_at(marks + (number >> 3), 1, np.uint8)[0] >> (number & 7) & 1 != 0


@inline
def _matches_sum(sums: int, address: int) -> bool:
    """Whether the range that holds this address matches its checksum."""
    words, total = array_at(address & -SUM_BYTES, _WORDS, np.uint32), uint64(SUM_START)
    for index in range(_WORDS):
        total += uint64(words[index]) * uint64(SUM_FACTORS[index])
    return uint32(total ^ total >> uint64(32)) == array_at(sums + 4 * (address >> SUM_SHIFT), 1, np.uint32)[0]


@inline
def match_sums(sums: int, start: int, end: int) -> bool:
    """Whether the bytes from `start` to `end` match their checksums. With 0 for `sums`, they have none."""
    if not sums:
        return True
    sound = True
    for address in range(start & -SUM_BYTES, end, SUM_BYTES):
        sound &= _matches_sum(sums, address)
    return sound


@kernel
def first_damaged(sums: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> int:
    """The first of these spans of memory that does not match its sums, or -1."""
    for span in range(len(sums)):
        if not match_sums(sums[span], starts[span], ends[span]):
            return span
    return -1


@inline
def check_once(sums: int, marks: int, start: int, end: int) -> bool:
    """Whether the bytes from `start` to `end` match their checksums. Ranges that pass are marked and skipped later.

    Threads may overwrite each other's marks, which only costs another check.
    """
    for address in range(start & -SUM_BYTES, end, SUM_BYTES):
        if not is_marked(marks, address):
            if not _matches_sum(sums, address):
                return False
            number = address >> SUM_SHIFT
            writable_array_at(marks + (number >> 3), 1, np.uint8)[0] |= 1 << (number & 7)
    return True
