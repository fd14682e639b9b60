"""The one decorator that owns Numba's settings, and the few low-level operations that kernels share."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, event, types
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from maskloom.files import cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])
Record = Any
"""One element of a structured array. Inside a kernel it is a reference, so its fields can be assigned."""

CACHE_LINE = 64

# Without Numba's runtime there are no reference counts to keep in hot loops, and compiling is quicker.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}

_digests: dict[str, str] = {}


def kernel(function: Function) -> Function:
    """Compile `function` on first call: serial, free of the GIL, and cached on disk where a folder can be written.

    A kernel can't allocate or return arrays, and checks no indices unless NUMBA_BOUNDSCHECK=1: its Python caller
    allocates and validates.
    """
    dispatcher, folder = numba.njit(function, **_OPTIONS), cache_folder("kernels")
    users_folder = numba.config.CACHE_DIR
    try:
        if folder is not None:
            numba.config.CACHE_DIR = str(folder / _digest(function.__globals__))
            with suppress(RuntimeError):  # no folder can be made there
                dispatcher._cache = _ForgivingCache(function)
    finally:
        numba.config.CACHE_DIR = users_folder
    return cast(Function, dispatcher)


class _ForgivingCache(FunctionCache):
    """A full or damaged cache costs a compilation, not the run."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # Numba's own method first imports all that compiling needs, SciPy and others' extensions included.
            # That takes as long as the rest of start-up, and loading needs only the runtime's symbols.
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception:  # damaged bytes can fail in any way
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError, EOFError, UnpicklingError):
            super().save_overload(*arguments)


def inline(function: Function) -> Function:
    """A helper that only kernels call. It is compiled into them."""
    _digest(function.__globals__)
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(Function, numba.njit(function, **_OPTIONS, **options))


def _digest(namespace: dict[str, Any]) -> str:
    """Names a module's compiled code. Numba's own key misses callees and constants from other files."""
    name = namespace["__name__"]
    if name not in _digests:
        parts = [Path(__file__).read_bytes(), Path(namespace["__file__"]).read_bytes(), numba.config.BOUNDSCHECK]
        for key, value in namespace.items():
            if isinstance(value, numba.core.dispatcher.Dispatcher):
                parts.append(_digests.get(value.py_func.__module__))
            elif key.isupper() and isinstance(value, int | float):
                parts.append(value)
        _digests[name] = hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()
    return _digests[name]


class _CompileNotice(event.Listener):
    """Explains the pause of a first run."""

    said = False

    def on_start(self, started: Any) -> None:
        # Numba reports the whole process's compiling, and others' functions may have no module.
        module = getattr(getattr(started.data["dispatcher"], "py_func", None), "__module__", None)
        if not self.said and str(module).startswith("maskloom."):
            self.said = True
            print("maskloom: compiling kernels for this machine; later runs load them from a cache.", file=sys.stderr)

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())


@inline
def fill(values: Any, value: float) -> None:
    """As `values[:] = value`, which is far slower to compile."""
    for index in range(len(values)):
        values[index] = value


@inline
def address_of(array: Any) -> int:
    return numba.int64(array.ctypes.data)


@intrinsic
def array_at(context: Any, address: Any, length: Any, dtype: Any) -> Any:
    """The read-only array that lies at an address: one kernel call can then read any number of maps."""
    kind = types.Array(dtype.dtype, 1, "C", readonly=True)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, item = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
        size = context.get_constant(types.intp, context.get_abi_sizeof(item))
        data = builder.inttoptr(arguments[0], array.data.type)
        context.populate_array(array, data=data, shape=[arguments[1]], strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return kind(types.int64, types.intp, dtype), generate


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """Start loading the cache line at `address`. Never faults."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), int32(0), int32(2), int32(1)])
        return context.get_dummy_value()

    return types.void(types.int64), generate


@inline
def prefetch_line(addresses: tuple[int, ...], line: int) -> None:
    """That cache line after each address. Called once a turn, it lets memory work while the processor does."""
    for address in addresses:
        prefetch(address + line * CACHE_LINE)
