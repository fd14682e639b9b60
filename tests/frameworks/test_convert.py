import warnings

import jax
import ml_dtypes
import numpy as np
import paddle
import pytest
import torch

import maskloom as ml
from maskloom.frameworks import from_numpy, to_numpy

TYPES = {"torch": torch.Tensor, "jax": jax.Array, "paddle": paddle.Tensor}
each_framework = pytest.mark.parametrize("framework", TYPES)


def grid(dtype="int32"):
    return np.arange(12).astype(dtype).reshape(3, 4)


def read_only():
    array = grid()
    array.flags.writeable = False
    return array


AWKWARD = {
    "read-only": read_only,
    "reversed": lambda: grid()[::-1, ::-1],
    "transposed": lambda: grid().T,
    "strided": lambda: grid()[:, ::2],
    "broadcast": lambda: np.broadcast_to(grid()[0], (2, 4)),
    "big-endian": lambda: grid(">i4"),
    "big-endian float": lambda: grid(">f4"),
    "0-d": lambda: np.array(7, np.int32),
    "scalar": lambda: np.float32(1.5),
    "empty": lambda: grid()[:0],
    "a record's field": lambda: np.array([(1, 2), (3, 4)], "i1,i4")["f1"],
    "unaligned": lambda: np.frombuffer(bytearray(range(9)), np.int32, offset=1),
    "C's other 64-bit type": lambda: grid("Q"),
    "0-d bfloat16": lambda: np.array(1.5, ml_dtypes.bfloat16),
    "reversed bfloat16": lambda: grid(ml_dtypes.bfloat16)[:, ::-2],
}


@each_framework
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "int32", "float16", "float32", "complex64"])
def test_values_and_dtypes_survive_both_ways(framework, dtype):
    tensor = from_numpy(grid(dtype), framework)
    assert isinstance(tensor, TYPES[framework])
    np.testing.assert_array_equal(to_numpy(tensor), grid(dtype), strict=True)


@each_framework
@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_arrays_keep_their_values_and_shape(framework, kind):
    array = AWKWARD[kind]()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tensor = from_numpy(array, framework)
    assert tuple(tensor.shape) == array.shape
    assert to_numpy(tensor).tolist() == array.tolist()


@each_framework
def test_every_bfloat16_crosses_bit_for_bit(framework):
    bits = np.arange(1 << 16).astype(np.uint16)
    tensor = from_numpy(bits.view(ml_dtypes.bfloat16), framework)
    assert "bfloat16" in str(tensor.dtype)
    assert float(tensor[0x3FC0]) == 1.5
    back = to_numpy(tensor)
    assert back.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(back.view(np.uint16), bits)


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_memory_is_shared_unless_it_is_read_only(framework):
    array = grid()
    assert np.shares_memory(to_numpy(from_numpy(array, framework)), array)
    frozen = read_only()
    from_numpy(frozen, framework)[0, 0] = 99
    assert frozen[0, 0] == 0


def test_a_jax_array_does_not_change_with_its_source():
    memory = np.zeros(4096 + 16, np.float32)
    array = memory[-memory.ctypes.data % 64 // 4 :][:4096]  # aligned so that JAX could use it in place
    tensor = from_numpy(array, "jax")
    array += 1
    assert not to_numpy(tensor).any()


def test_gradients_and_lazy_views_are_left_behind():
    assert to_numpy(torch.ones(2, requires_grad=True) * 2).tolist() == [2, 2]
    assert to_numpy(torch.nn.Parameter(torch.ones(2, 1, dtype=torch.bfloat16)).T).tolist() == [[1, 1]]
    assert to_numpy(torch.tensor([1 + 2j]).conj()).tolist() == [1 - 2j]
    assert to_numpy(paddle.to_tensor([[1.0, 3.0]], stop_gradient=False).T * 2).tolist() == [[2], [6]]
    assert to_numpy(paddle.to_tensor(grid())[1:, 1::2]).tolist() == grid()[1:, 1::2].tolist()


@each_framework
def test_a_corpus_uint16_ids_stay_integers(framework):
    ids = np.array([0, 101, 65_535], np.uint16)
    assert to_numpy(from_numpy(ids, framework)).tolist() == [0, 101, 65_535]


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1, 2**32 + 5])
def test_jax_never_wraps_an_integer(value):
    assert from_numpy(np.array([-(2**31), 2**31 - 1]), "jax").tolist() == [-(2**31), 2**31 - 1]
    with pytest.raises(ml.Error, match=f"{value:,}.*jax_enable_x64"):
        from_numpy(np.array([0, value]), "jax")
    with jax.enable_x64():
        assert from_numpy(np.array([value]), "jax").tolist() == [value]


@each_framework
def test_a_batch_crosses_whole(framework):
    batch = to_numpy(from_numpy({"masks": {"full": grid()}, "use_cache": False}, framework))
    assert (batch["masks"]["full"].tolist(), batch["use_cache"]) == (grid().tolist(), False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_numpy(grid(), "pytorch"), "Did you mean 'torch'"),
        (lambda: from_numpy([1, 2]), "not a list"),
        (lambda: from_numpy(np.array(["a"])), "no arrays of <U1"),
        (lambda: from_numpy(np.array([None]), "jax"), "no arrays of object"),
        (lambda: from_numpy(np.zeros(2, ml_dtypes.float8_e5m2), "paddle"), "no arrays of float8"),
        (lambda: from_numpy(np.array([2**63], np.uint64), "paddle"), "wrap around"),
        (lambda: from_numpy(np.ma.array([1], mask=[True])), "mask"),
        (lambda: to_numpy("text"), "not a str"),
        (lambda: to_numpy(torch.eye(2).to_sparse()), "no NumPy form"),
        (lambda: to_numpy(torch.ones(2, device="meta")), "no NumPy form"),
    ],
)
def test_what_cannot_cross_is_refused(call, message):
    with pytest.raises(ml.Error, match=message):
        call()
