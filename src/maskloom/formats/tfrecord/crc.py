"""CRC-32C as TFRecord masks it, by the processor's instruction where there is one."""

import numpy as np
from llvmlite import ir
from numba import int64, types, uint64
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from maskloom.kernels.jit import Intrinsic, Values, inline, kernel


def _tables() -> np.ndarray:
    """Row k: what a byte adds to the CRC when k more bytes follow it."""
    tables, values = np.empty((8, 256), np.uint32), np.arange(256, dtype=np.uint32)
    for table in tables:
        for _ in range(8):
            values = (values >> 1) ^ (values & 1) * np.uint32(0x82F63B78)
        table[:] = values
    return tables


_TABLES = _tables()


def _add_word_by_table(crc: int, word: int) -> int:
    word, crc = word ^ crc, uint64(0)
    for byte in range(8):
        crc ^= uint64(_TABLES[7 - byte, (word >> uint64(8 * byte)) & uint64(255)])
    return crc


@intrinsic
def _add_word(context: Context, crc: types.Integer, word: types.Integer) -> Intrinsic:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Values) -> ir.Value:
        features = context.codegen().magic_tuple()[2].split(",")
        if "+sse4.2" not in features or "+crc32" not in features:
            return context.compile_internal(builder, _add_word_by_table, signature, arguments)
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 2)
        instruction = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse42.crc32.64.64")
        return builder.call(instruction, arguments)

    return types.uint64(types.uint64, types.uint64), generate


@inline
def little_endian(data: np.ndarray, at: int, size: int) -> int:
    """uint64. With a constant `size`, this compiles to one load."""
    value = uint64(0)
    for byte in range(size):
        value |= uint64(data[uint64(at + byte)]) << uint64(8 * byte)
    return value


@inline
def masked_crc(data: np.ndarray, start: int, end: int) -> int:
    crc, words = uint64(0xFFFFFFFF), (end - start) >> 3
    for word in range(words):
        crc = _add_word(crc, little_endian(data, start + 8 * word, 8))
    for at in range(start + 8 * words, end):
        crc = uint64(_TABLES[0, (crc ^ uint64(data[at])) & uint64(255)]) ^ (crc >> uint64(8))
    value = int64(crc) ^ 0xFFFFFFFF
    return ((value >> 15 | value << 17) + 0xA282EAD8) & 0xFFFFFFFF


@inline
def crc_follows(data: np.ndarray, start: int, end: int) -> bool:
    return masked_crc(data, start, end) == int64(little_endian(data, end, 4))


@kernel
def _ends_in_crc(data: np.ndarray) -> bool:
    return crc_follows(data, 0, len(data) - 4)


def ends_in_crc(data: bytes) -> bool:
    """Whether the last four bytes are the CRC of the others."""
    return len(data) >= 4 and _ends_in_crc(np.frombuffer(data, np.uint8))
