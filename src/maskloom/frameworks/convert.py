"""Arrays between NumPy and a framework, with their values unchanged."""

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from maskloom.batch import Batch
from maskloom.errors import OptionError, check_choice, import_extra

if TYPE_CHECKING:
    import jax
    import paddle
    import torch

Array: TypeAlias = "np.ndarray | torch.Tensor | jax.Array | paddle.Tensor"
Device: TypeAlias = "str | int | torch.device | jax.Device | jax.sharding.Sharding | paddle.base.core.Place | None"

FRAMEWORKS = ("numpy", "torch", "jax", "paddle")
_ARRAY_TYPES = {"torch": "Tensor", "jax": "Array", "paddle": "Tensor"}
# Floats that NumPy knows only through ml_dtypes. They cross as integers of the same width.
_EXTRA_FLOATS = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
# Paddle reads uint16 as bfloat16, and has next to no operations on the wider two.
_SIGNED_FOR_PADDLE = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}


def framework_of(value: object) -> str | None:
    """The name of the framework that this array belongs to; None if it is not an array. Imports nothing."""
    if isinstance(value, np.ndarray | np.generic):
        return "numpy"
    for framework, name in _ARRAY_TYPES.items():
        if isinstance(value, getattr(sys.modules.get(framework), name, ())):
            return framework
    return None


def to_numpy(tensor: Any) -> Any:
    """A torch, JAX or Paddle array, or a dict of them, as NumPy, without its gradient.

    The result shares the memory of an array that is on the CPU; JAX's is read-only. bfloat16 is that of `ml_dtypes`.
    """
    if isinstance(tensor, Mapping):
        return _each_array(to_numpy, tensor)
    framework = framework_of(tensor)
    if framework is None:
        raise OptionError(f"to_numpy takes a NumPy, torch, JAX or Paddle array, not a {type(tensor).__name__}.")
    if framework == "jax" and not (tensor.is_fully_addressable or tensor.is_fully_replicated):
        raise OptionError(
            "parts of this JAX array are in other processes. Use its addressable_shards, or "
            "jax.experimental.multihost_utils.process_allgather."
        )
    if framework == "torch":
        return _torch_to_numpy(tensor)
    return _paddle_to_numpy(tensor) if framework == "paddle" else np.asarray(tensor)


def from_numpy(array: Any, framework: str = "torch") -> Any:
    """Convert a NumPy array, or a dict of them, to `framework`'s arrays.

    torch and Paddle share its memory, unless it is read-only or laid out in a way that they can't use. JAX gets a copy,
    because its arrays must never change. An integer that the framework can't hold is an error.
    """
    check_choice("framework", framework, FRAMEWORKS)
    if isinstance(array, Mapping):
        return _each_array(lambda value: from_numpy(value, framework), array)
    if not isinstance(array, np.ndarray | np.generic):
        raise OptionError(f"from_numpy takes a NumPy array, not a {type(array).__name__}. Use np.asarray or to_numpy.")
    if np.ma.isMaskedArray(array):
        raise OptionError("a masked array would lose its mask. Pass array.filled(value).")
    array = np.asarray(array)
    if framework == "numpy":
        return array
    library = import_extra(framework, framework)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    known = array.dtype.name in (_EXTRA_FLOATS[:1] if framework == "paddle" else _EXTRA_FLOATS)
    if not known and (array.dtype.kind not in "biufc" or array.dtype.char in "gG" or array.dtype.isbuiltin == 2):
        raise OptionError(f"{framework} has no arrays of {array.dtype}. Convert it with astype first.")
    if framework == "jax":
        return library.device_put(narrow_for_jax(array).copy())
    if framework == "paddle":
        return to_paddle(array, None)
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not (array.flags.writeable and array.flags.aligned):
        array = array.copy()
    if array.dtype.name in _EXTRA_FLOATS:
        return library.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(library, array.dtype.name))
    return library.from_numpy(array.view(array.dtype.name))  # torch knows uint64 under only one of its two C names


def narrow_for_jax(array: np.ndarray, name: str | None = None) -> np.ndarray:
    """Cast integers to the width that JAX uses. Raises if one doesn't fit, where JAX would silently wrap it."""
    if array.dtype.kind not in "iu":
        return array
    dtype = sys.modules["jax"].dtypes.canonicalize_dtype(array.dtype)
    what = "this array" if name is None else f"the batch's {name!r}"
    return _fit(array, dtype, what, 'Call jax.config.update("jax_enable_x64", True) first.')


def to_paddle(array: np.ndarray, place: Device) -> "paddle.Tensor":
    """A Paddle tensor on `place`, or on Paddle's current device if that is None."""
    import paddle

    if not paddle.in_dynamic_mode():
        raise OptionError('Paddle is in static mode, where programs are fed NumPy arrays. Use framework="numpy".')
    if array.dtype.name == "bfloat16":
        array = array.view(np.uint16)
    elif array.dtype.name in _SIGNED_FOR_PADDLE:
        array = _fit(array, np.dtype(_SIGNED_FOR_PADDLE[array.dtype.name]), "this array", "Paddle has no wider one.")
    if not (array.flags.c_contiguous and array.flags.writeable and array.flags.aligned):
        array = array.copy()
    if (place or paddle.get_device()) == "cpu" and array.dtype != np.uint16:
        return paddle.from_dlpack(array)
    return paddle.to_tensor(array, place=place)


def _each_array(convert: Callable[[Array], Array], batch: Mapping[str, Array]) -> Batch:
    return {
        name: convert(value) if isinstance(value, Mapping) or framework_of(value) else value
        for name, value in batch.items()
    }


def _fit(array: np.ndarray, dtype: np.dtype, name: str, remedy: str) -> np.ndarray:
    if array.size and not np.can_cast(array.dtype, dtype):
        for value in (int(array.min()), int(array.max())):
            if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                raise OptionError(f"{name} holds {value:,}, which would wrap around in {dtype}. {remedy}")
    return array.astype(dtype, copy=False)


def _torch_to_numpy(tensor: "torch.Tensor") -> np.ndarray:
    import ml_dtypes
    import torch

    name = str(tensor.dtype).removeprefix("torch.")
    try:
        if name not in _EXTRA_FLOATS:
            return tensor.numpy(force=True)
        bits = tensor.detach().resolve_neg().view(torch.int16 if name == "bfloat16" else torch.int8)
        return bits.numpy(force=True).view(getattr(ml_dtypes, name))
    except (TypeError, NotImplementedError) as error:  # sparse, quantized or without data
        raise OptionError(f"this tensor has no NumPy form: {error}") from error


def _paddle_to_numpy(tensor: "paddle.Tensor") -> np.ndarray:
    import ml_dtypes
    import paddle

    if tensor.dtype == paddle.bfloat16:
        return tensor.numpy().view(ml_dtypes.bfloat16)
    return np.from_dlpack(tensor.detach()) if tensor.place.is_cpu_place() and tensor.size else tensor.numpy()
