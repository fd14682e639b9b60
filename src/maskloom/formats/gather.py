"""Kernels over any number of memory-mapped files: copying fixed-size rows, and checking spans against their sums."""

from collections.abc import Sequence

import numpy as np

from maskloom.corpus.checking import matches_sum
from maskloom.corpus.checksums import SUM_BYTES
from maskloom.kernels.jit import array_at, kernel


class RowTables:
    def __init__(self, tables: Sequence[np.ndarray], dtype: np.dtype) -> None:
        self._tables, self._dtype = tables, dtype
        self._addresses = np.array([table.ctypes.data for table in tables], np.int64)

    def gather(self, files: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Row `places[i]` of table `files[i]`, for each i. The rows must exist."""
        out = np.empty((len(files), self._dtype.itemsize), np.uint8)
        _gather(self._addresses[files] + places * self._dtype.itemsize, out)
        return np.frombuffer(out, self._dtype)


@kernel
def _gather(addresses: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        source, target = array_at(addresses[row], out.shape[1], np.uint8), out[row]
        for byte in range(len(source)):
            target[byte] = source[byte]


@kernel
def first_damaged(sums: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> int:
    """The first of these spans of memory that does not match its sums, or -1. Those whose `sums` is 0 have none."""
    for span in range(len(sums)):
        if sums[span]:
            for address in range(starts[span] & -SUM_BYTES, ends[span], SUM_BYTES):
                if not matches_sum(sums[span], address):
                    return span
    return -1
