"""Lists of numbers as Protocol Buffers stores them → int32."""

import numpy as np
from llvmlite import ir
from numba import int64, types, uint32, uint64
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from maskloom.formats.tfrecord.crc import little_endian
from maskloom.kernels.jit import Intrinsic, Values, inline

BAD = -1
_LIMIT = 2**31
_SET_BITS = b"".join(bytes(bit for bit in range(8) if byte >> bit & 1).ljust(8, b"\0") for byte in range(256))
"""For each byte, the places of its set bits."""


@inline
def _keep(values: np.ndarray, lasts: np.ndarray, start: int, end: int, count: int) -> int:
    """Append to `values[:count]` those of `values[start:end]` whose byte in `lasts` ends a number."""
    for at in range(uint64(start), uint64(end)):
        values[uint64(count)] = values[at]
        count += lasts[at] < 128
    return count


@intrinsic
def _keep_eight(_: Context, values: types.Array, lasts: types.Array, start: types.Type, count: types.Type) -> Intrinsic:
    """`_keep` of eight values, by one shuffle where the processor has AVX2."""

    def portable(values: np.ndarray, lasts: np.ndarray, start: int, count: int) -> int:
        return _keep(values, lasts, start, start + 8, count)

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        if "+avx2" not in context.codegen().magic_tuple()[2].split(","):
            return context.compile_internal(builder, portable, signature, arguments)
        words, octets = (ir.VectorType(ir.IntType(bits), 8) for bits in (32, 8))

        def address(array: int, index: ir.Value, kind: ir.Type) -> ir.Value:
            data = context.make_array(signature.args[array])(context, builder, arguments[array]).data
            return builder.bitcast(builder.gep(data, [index]), kind.as_pointer())

        start, count = arguments[2:]
        flags = builder.icmp_signed(">=", builder.load(address(1, start, octets), align=1), octets(None))
        kept = builder.zext(builder.bitcast(flags, ir.IntType(8)), count.type)
        table = context.insert_unique_const(builder.module, "set_bits", cgutils.make_bytearray(_SET_BITS))
        order = builder.load(builder.gep(builder.bitcast(table, octets.as_pointer()), [kept]), align=1)
        kind = ir.FunctionType(words, [words, words])
        shuffle = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx2.permd")
        moved = builder.call(shuffle, [builder.load(address(0, start, words), align=1), builder.zext(order, words)])
        builder.store(moved, address(0, count, words), align=1)
        return builder.add(count, builder.ctpop(kept))

    return types.int64(values, lasts, types.int64, types.int64), generate


@inline
def read_varint(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """A number, and where it ends or BAD."""
    value = shift = 0
    while at < end and shift < 70:
        byte = int64(data[uint64(at)])
        value |= (byte & 127) << shift
        at, shift = at + 1, shift + 7
        if byte < 128:
            return value, at
    return 0, BAD


@inline
def _single_bytes(stored: np.ndarray, out: np.ndarray) -> bool:
    """Fast path for masks and segment ids: copy the bytes, and return whether each was a whole number."""
    seen = np.uint8(0)
    for at in range(len(stored)):
        out[at] = stored[at]
        seen = np.uint8(seen | stored[at])
    return bool(seen < 128)


@inline
def _short_integers(stored: np.ndarray, out: np.ndarray, scratch: np.ndarray) -> int:
    """Token ids, of up to three bytes, with no branch on their lengths: those can't be predicted.

    `stored` starts with the two bytes before the numbers. The second of them ends a number: a size, or a tag.
    """
    size, longer = len(stored) - 2, np.uint8(0)
    for at in range(size):  # the number that would end at each byte; this loop is vectorised
        first, second, last = stored[at], stored[at + 1], stored[at + 2]
        value = uint32(last)
        value = uint32(value << uint32(7) | uint32(second & 127)) if second >= 128 else value
        value = uint32(value << uint32(7) | uint32(first & 127)) if first & second >= 128 else value
        scratch[at] = value
        longer = np.uint8(longer | first & second & last)
    count, lasts = 0, stored[2:]
    for block in range(size >> 3):
        count = _keep_eight(scratch, lasts, block << 3, count)
    count = _keep(scratch, lasts, size & ~7, size, count)
    if longer >= 128 or stored[size + 1] >= 128 or count > len(out):
        return BAD
    for index in range(count):
        out[index] = scratch[index]
    return count


@inline
def read_integers(data: np.ndarray, at: int, end: int, out: np.ndarray, scratch: np.ndarray) -> int:
    """Fill the start of `out`; returns the number of values, or BAD."""
    if end - at <= len(out) and _single_bytes(data[at:end], out):
        return end - at
    count = _short_integers(data[at - 2 : end], out, scratch) if end - at <= len(scratch) else BAD
    if count != BAD:
        return count
    count = 0
    while at < end:
        value, at = read_varint(data, at, end)
        if at == BAD or count == len(out) or not -_LIMIT <= value < _LIMIT:
            return BAD
        out[count] = value
        count += 1
    return count


@inline
def read_floats(stored: np.ndarray, out: np.ndarray) -> int:
    """As `read_integers`. Floats are weights or sequence numbers here, so they must be whole."""
    count = len(stored) >> 2
    if len(stored) & 3 or count > len(out):
        return BAD
    whole = True
    for index in range(count):
        value = np.uint32(little_endian(stored, 4 * index, 4)).view(np.float32)
        number = np.int32(value if abs(value) < np.float32(_LIMIT) else np.float32(0))
        out[index] = number
        whole &= np.float32(number) == value
    return count if whole else BAD
