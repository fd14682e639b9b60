"""Copying rows of a fixed size from any number of memory-mapped files."""

from collections.abc import Sequence

import numpy as np

from maskloom.kernels.jit import address_of, copy_memory, kernel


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
        copy_memory(address_of(out[row]), addresses[row], out.shape[1])
