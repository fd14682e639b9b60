"""Memory for batches, used again once nothing refers to it.

An allocator may hand large freed blocks back to the system. Faulting them in again can take 40% of a loader's time.
"""

import math
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from maskloom.kernels.jit import CACHE_LINE

KEPT_SIZES = range(1 << 16, 1 << 23)
"""Bytes. Allocators keep smaller blocks themselves."""
KEPT_BLOCKS = 16
LARGE_SIZES = range(1 << 23, 1 << 28)
LARGE_BLOCKS = 2
"""Enough for the dense masks of a batch."""


class _Block:
    def __init__(self, size: int) -> None:
        self.size, self.memory = size, np.empty(size + CACHE_LINE, np.uint8)
        self.address = self.memory.__array_interface__["data"][0] + CACHE_LINE - 1 & -CACHE_LINE


# No lock, since a block can come back from the garbage collector at any moment. Each deque operation is atomic.
_spare: deque[_Block] = deque(maxlen=KEPT_BLOCKS)
_spare_large: deque[_Block] = deque(maxlen=LARGE_BLOCKS)


def _home_of(size: int) -> deque[_Block] | None:
    if size in KEPT_SIZES:
        return _spare
    return _spare_large if size in LARGE_SIZES else None


class _Loan:
    """An array's `base`. It lives as long as any view or tensor of the array, and then returns the block for reuse."""

    def __init__(self, block: _Block, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._block, self._home = block, _home_of(block.size)
        self.__array_interface__ = {"data": (block.address, False), "shape": shape, "typestr": dtype.str, "version": 3}

    def __del__(self) -> None:
        if self._home is not None:
            self._home.append(self._block)


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """As `np.empty`, but starting on a cache line, so that vector stores don't straddle two."""
    dtype = np.dtype(dtype)
    return np.asarray(_Loan(_take(math.prod(shape) * dtype.itemsize), shape, dtype))


def _take(size: int) -> _Block:
    if spare := _home_of(size):
        for block in reversed(spare.copy()):  # the latest is the likeliest to be in the processor's cache
            if block.size == size:
                with suppress(ValueError, IndexError):  # another thread was quicker
                    spare.remove(block)
                    return block
    return _Block(size)
