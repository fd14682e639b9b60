import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from maskloom.kernels.buffers import aligned_empty

SHAPE = (129, 513)


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (3, 5), SHAPE, (1100, 1024)])
@pytest.mark.parametrize("dtype", [np.int32, "int64"])
def test_arrays_are_writable_contiguous_and_aligned(shape, dtype):
    array = aligned_empty(shape, dtype)
    array[:] = 7
    assert (array.shape, array.dtype, array.ctypes.data % 64) == (shape, np.dtype(dtype), 0)
    assert array.flags.c_contiguous and array.sum() == 7 * array.size


@pytest.mark.parametrize(
    "hold",
    [
        lambda array: array[5:].reshape(-1)[:9],
        lambda array: torch.from_numpy(array[5]),
        lambda array: torch.from_dlpack(array[5]),
        lambda array: memoryview(array[5]),
    ],
)
def test_memory_is_used_again_only_when_nothing_refers_to_it(hold):
    array = aligned_empty(SHAPE, np.int64)
    array[:] = 1
    address, held = array.ctypes.data, hold(array)
    del array
    gc.collect()
    others = [aligned_empty(SHAPE, np.int64) for _ in range(20)]
    for other in others:
        other[:] = 2
    assert set(held.tolist()) == {1}
    del held
    assert aligned_empty(SHAPE, np.int64).ctypes.data == address


def test_threads_never_share_a_block():
    def overwritten(number):
        array = aligned_empty(SHAPE, np.int64)
        array[:] = number
        return (array != number).any()

    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(overwritten, range(2000)))
