"""The one decorator that owns Numba's settings, and the few low-level operations that kernels share."""

import gc
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import llvmlite
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, event, serialize, types
from numba.core.base import BaseContext
from numba.core.caching import NullCache
from numba.core.codegen import Codegen
from numba.core.compiler import Compiler, CompileResult
from numba.core.runtime import rtsys
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from maskloom.storage import cache

Function = TypeVar("Function", bound=Callable[..., Any])
Record = Any
"""One element of a structured array. Inside a kernel it is a reference, so its fields can be assigned."""

Values = Sequence[ir.Value]
Intrinsic = tuple[Signature, Callable[[BaseContext, ir.IRBuilder, Signature, Values], ir.Value]]
"""What Numba asks of an `intrinsic`: its types, and a function that writes its instructions."""

CACHE_LINE = 64

# Without Numba's runtime there are no reference counts to keep in hot loops, and compiling is quicker.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}
_COMPILER_SETTINGS = ("NUMBA_OPT", "NUMBA_LOOP_VECTORIZE", "NUMBA_SLP_VECTORIZE", "NUMBA_DEBUGINFO")


def kernel(function: Function) -> Function:
    """Compile `function` on first call: serial, free of the GIL, and cached on disk where a folder can be written.

    A kernel can't allocate or return arrays, and checks no indices unless NUMBA_BOUNDSCHECK=1: its Python caller
    allocates and validates.
    """
    dispatcher = numba.njit(function, **_OPTIONS)
    dispatcher._cache = _KernelCache(f"{function.__module__}.{function.__qualname__}")
    # The hook would import every installed extension of Numba, which is half of start-up. Compiling still loads them.
    dispatcher._compilation_chain_init_hook = lambda: None
    return cast(Function, dispatcher)


class _KernelCache(NullCache):
    """Numba's own cache (0.68) misses edits to other files, has no checksum, and names files without a lock."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _key(self, signature: Signature, codegen: Codegen) -> object:
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        settings = sorted(item for item in os.environ.items() if item[0] in _COMPILER_SETTINGS)
        processor = codegen.magic_tuple()
        return cache.SOURCE_DIGEST, versions, settings, numba.config.BOUNDSCHECK, processor, self._name, str(signature)

    def load_overload(self, signature: Signature, context: BaseContext) -> CompileResult | None:
        content = cache.load("kernels", self._key(signature, context.codegen()))
        if content is None:
            return None
        # Numba would first import all that compiling needs, which takes as long as the rest of start-up.
        rtsys.initialize(context)
        # Only what this very code wrote, with its checksum intact, gets this far.
        return CompileResult._rebuild(context, *pickle.loads(content))

    def save_overload(self, signature: Signature, compiled: CompileResult) -> None:
        if not hasattr(CompileResult, "_rebuild") or not hasattr(compiled, "_reduce"):
            return  # under a Numba that lacks these private methods, every process compiles
        # The package may have been edited or upgraded under a running process.
        if not compiled.library.has_dynamic_globals and cache.source_digest() == cache.SOURCE_DIGEST:
            cache.store("kernels", self._key(signature, compiled.codegen), serialize.dumps(compiled._reduce()))


def inline(function: Function) -> Function:
    """A helper that only kernels call. It is compiled into them."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    dispatcher = numba.njit(function, pipeline_class=_HelperCompiler, **_OPTIONS, **options)
    # Numba would compile it again for each constant that it is given.
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda arguments, keywords: template([*map(types.unliteral, arguments)], keywords)
    return cast(Function, dispatcher)


class _HelperCompiler(Compiler):
    """Numba would optimize a helper fully by itself, and then again in each function that it is compiled into."""

    def compile_extra(self, function: Callable[..., Any]) -> CompileResult:
        self.state.library = self.state.targetctx.codegen().create_library(function.__qualname__)
        self.state.library._optimize_final_module = lambda: None
        return super().compile_extra(function)


class _CompileListener(event.Listener):
    """Explains the pause of the first use. It shortens it too, by collecting the compiler's garbage only at the end."""

    said, paused_by = False, None

    def on_start(self, started: event.Event) -> None:
        # Numba reports the whole process's compiling, and others' functions may have no module.
        dispatcher = started.data["dispatcher"]
        if not str(getattr(getattr(dispatcher, "py_func", None), "__module__", None)).startswith("maskloom."):
            return
        if gc.isenabled():
            self.paused_by = dispatcher
            gc.disable()
        if not self.said:
            self.said = True
            print("maskloom: compiling kernels for this machine; later runs load them from a cache.", file=sys.stderr)

    def on_end(self, ended: event.Event) -> None:
        if ended.data["dispatcher"] is self.paused_by:
            self.paused_by = None
            gc.enable()


event.register("numba:compile", _CompileListener())


@inline
def fill(values: np.ndarray, value: float | np.number) -> None:
    """As `values[:] = value`, which is far slower to compile."""
    for index in range(len(values)):
        values[index] = value


@inline
def address_of(array: np.ndarray) -> int:
    return numba.int64(array.ctypes.data)


def _array_at(dtype: types.DTypeSpec, readonly: bool) -> Intrinsic:
    kind = types.Array(dtype.dtype, 1, "C", readonly=readonly)

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Values) -> ir.Value:
        array, item = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
        size = context.get_constant(types.intp, context.get_abi_sizeof(item))
        data = builder.inttoptr(arguments[0], array.data.type)
        context.populate_array(array, data=data, shape=[arguments[1]], strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return kind(types.int64, types.intp, dtype), generate


@intrinsic
def array_at(context: Context, address: types.Integer, length: types.Integer, dtype: types.DTypeSpec) -> Intrinsic:
    """A read-only array at a raw address. This lets one kernel call read from any number of memory maps."""
    return _array_at(dtype, readonly=True)


@intrinsic
def writable_array_at(_: Context, address: types.Integer, length: types.Integer, dtype: types.DTypeSpec) -> Intrinsic:
    return _array_at(dtype, readonly=False)


def _instruction(write: Callable[..., None]) -> Callable[..., None]:
    """An operation on int64s, with no result, that `write` spells in LLVM. Kernels call it without the builder."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Values) -> ir.Value:
        write(builder, *arguments)
        return context.get_dummy_value()

    @wraps(write)  # Numba reads the number of arguments from the signature
    def typed(context: Context, *arguments: types.Integer) -> Intrinsic:
        return types.void(*[types.int64] * len(arguments)), generate

    return intrinsic(typed)


@_instruction
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Start loading the cache line at `address`. Never faults."""
    int32 = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, cgutils.voidptr_t), int32(0), int32(2), int32(1)])


@inline
def prefetch_line(addresses: tuple[int, ...], line: int) -> None:
    """Prefetch cache line number `line` after each address. Call it once per iteration, to overlap loads with work."""
    for address in addresses:
        prefetch(address + line * CACHE_LINE)


@_instruction
def copy_memory(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, size: ir.Value) -> None:
    """Copy `size` bytes from one address to another. The two ranges must not overlap."""
    target, source = builder.inttoptr(target, cgutils.voidptr_t), builder.inttoptr(source, cgutils.voidptr_t)
    cgutils.raw_memcpy(builder, target, source, size, 1)


@_instruction
def finish_reading(builder: ir.IRBuilder) -> None:
    """A memory fence: no later read happens before an earlier one. Needed for memory that another process writes."""
    builder.fence("acquire")


@_instruction
def stream_line(builder: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
    """Copy one cache line past the caches, which spares reading the target first. It must be aligned."""
    line = ir.VectorType(ir.IntType(64), CACHE_LINE // 8).as_pointer()
    target, source = builder.inttoptr(target, line), builder.inttoptr(source, line)
    store = builder.store(builder.load(source, align=1), target, align=CACHE_LINE)
    store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))


@_instruction
def finish_streaming(builder: ir.IRBuilder) -> None:
    """Make the lines of `stream_line` visible to other threads."""
    builder.fence("seq_cst")
