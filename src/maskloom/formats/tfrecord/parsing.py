"""`tf.train.Example` in kernels. Nothing in a record is trusted, whatever its CRC says."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from maskloom.formats.tfrecord.crc import little_endian
from maskloom.formats.tfrecord.example import BYTES, FIXED32, FIXED64, FLOATS, INTEGERS, SIZED, VARINT
from maskloom.kernel import inline

FIRST, SECOND = 1 << 3 | SIZED, 2 << 3 | SIZED
"""The tags of a message's fields 1 and 2, where those have a size."""
BAD = -1
_LIMIT = 2**31


class Schema(NamedTuple):
    """Feature f is named `names[name_starts[f]:name_starts[f + 1]]`, and has `starts[f + 1] - starts[f]` values."""

    names: np.ndarray
    name_starts: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, widths: Mapping[str, int]) -> "Schema":
        names = np.frombuffer("".join(widths).encode(), np.uint8)
        return cls(names, np.cumsum([0, *map(len, widths)]), np.cumsum([0, *widths.values()]))


@inline
def _varint(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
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
def _field(data: np.ndarray, at: int, end: int) -> tuple[int, int, int]:
    """The field at `at`: its tag or BAD, and where its content starts and ends."""
    if at + 2 < end:  # nearly always, a tag of one byte and a size of one or two
        tag, low, high = int64(data[uint64(at)]), int64(data[uint64(at + 1)]), int64(data[uint64(at + 2)])
        if tag & 0x87 == SIZED and tag >= 8 and low & high < 128:
            start, size = (at + 2, low) if low < 128 else (at + 3, low - 128 + (high << 7))
            return (tag, start, start + size) if start + size <= end else (BAD, end, end)
    tag, start = _varint(data, at, end)
    if start == BAD or tag < 8:
        return BAD, end, end
    wire = tag & 7
    if wire in (SIZED, VARINT):
        value, after = _varint(data, start, end)
        if after == BAD:
            return BAD, end, end
        start, size = (after, value) if wire == SIZED else (start, after - start)
    else:
        size = 4 if wire == FIXED32 else 8 if wire == FIXED64 else BAD
    return (tag, start, start + size) if 0 <= size <= end - start else (BAD, end, end)


@inline
def _single_bytes(run: np.ndarray, out: np.ndarray) -> bool:
    """Masks and segment ids."""
    seen = np.uint8(0)
    for at in range(len(run)):
        out[at] = run[at]
        seen = np.uint8(seen | run[at])
    return seen < 128


@inline
def _short_integers(run: np.ndarray, out: np.ndarray, scratch: np.ndarray) -> int:
    """Token ids, of up to three bytes, with no branch on their lengths: those can't be predicted.

    `run` starts with the two bytes before the numbers. The second of them ends a number: a size, or a tag.
    """
    size, longer = len(run) - 2, np.int32(0)
    for at in range(size):  # the number that would end at each byte; this loop is vectorised
        first, second, last = np.int32(run[at]), np.int32(run[at + 1]), np.int32(run[at + 2])
        two = np.int32(last << 7 | second & 127)
        three = np.int32(two << 7 | first & 127)
        scratch[at] = last if second < 128 else two if first < 128 else three
        longer = np.int32(longer | first & second & last)
    count = uint64(0)
    for at in range(size):
        scratch[count] = scratch[at]
        count += uint64(run[at + 2] < 128)
    if longer >= 128 or run[size + 1] >= 128 or int64(count) > len(out):
        return BAD
    for index in range(int64(count)):
        out[index] = scratch[index]
    return int64(count)


@inline
def _integers(data: np.ndarray, at: int, end: int, out: np.ndarray, scratch: np.ndarray) -> int:
    """Fill the start of `out`; returns the number of values, or BAD."""
    if end - at <= len(out) and _single_bytes(data[at:end], out):
        return end - at
    count = _short_integers(data[at - 2 : end], out, scratch) if end - at <= len(scratch) else BAD
    if count != BAD:
        return count
    count = 0
    while at < end:
        value, at = _varint(data, at, end)
        if at == BAD or count == len(out) or not -_LIMIT <= value < _LIMIT:
            return BAD
        out[count] = value
        count += 1
    return count


@inline
def _floats(run: np.ndarray, out: np.ndarray) -> int:
    """As `_integers`. Floats are weights or sequence numbers here, so they must be whole."""
    count = len(run) >> 2
    if len(run) & 3 or count > len(out):
        return BAD
    whole = True
    for index in range(count):
        value = np.uint32(little_endian(run, 4 * index, 4)).view(np.float32)
        number = np.int32(value if abs(value) < np.float32(_LIMIT) else np.float32(0))
        out[index] = number
        whole &= np.float32(number) == value
    return count if whole else BAD


@inline
def _feature(data: np.ndarray, at: int, end: int, out: np.ndarray, scratch: np.ndarray) -> bool:
    """Whether the feature filled `out` exactly."""
    count = kind = 0
    while at < end:
        tag, place, at = _field(data, at, end)
        if tag == BAD or tag == BYTES << 3 | SIZED:
            return False
        if tag != FLOATS << 3 | SIZED and tag != INTEGERS << 3 | SIZED:
            continue
        count, kind = count if kind == tag >> 3 else 0, tag >> 3
        while place < at:
            tag, start, place = _field(data, place, at)
            found = BAD if tag == BAD else 0
            if kind == INTEGERS and (tag == FIRST or tag == 1 << 3 | VARINT):
                found = _integers(data, start, place, out[count:], scratch)
            elif kind == FLOATS and (tag == FIRST or tag == 1 << 3 | FIXED32):
                found = _floats(data[start:place], out[count:])
            if found == BAD:
                return False
            count += found
    return count == len(out)


@inline
def _find(data: np.ndarray, start: int, end: int, schema: Schema) -> int:
    """Names have eight bytes or more, and are compared eight at a time."""
    for feature in range(len(schema.starts) - 1):
        known, size = schema.name_starts[feature], end - start
        if schema.name_starts[feature + 1] - known == size:
            differences = little_endian(data, end - 8, 8) ^ little_endian(schema.names, known + size - 8, 8)
            at = 0
            while at < size - 8 and not differences:
                differences = little_endian(data, start + at, 8) ^ little_endian(schema.names, known + at, 8)
                at += 8
            if not differences:
                return feature
    return BAD


@inline
def parse_into(data: np.ndarray, schema: Schema, values: np.ndarray, scratch: np.ndarray) -> bool:
    """Whether the Example has every feature of the schema at its width. Other features are skipped."""
    seen = end = 0
    while end < len(data):
        tag, at, end = _field(data, end, len(data))
        while tag == FIRST and at < end:
            entry_tag, place, at = _field(data, at, end)
            feature, first, last = BAD, 0, 0
            while entry_tag == FIRST and place < at:
                part_tag, start, place = _field(data, place, at)
                if part_tag == FIRST:
                    feature = _find(data, start, place, schema)
                elif part_tag == SECOND:
                    first, last = start, place
                elif part_tag == BAD:
                    return False
            if entry_tag == BAD:
                return False
            if feature != BAD:
                out = values[schema.starts[feature] : schema.starts[feature + 1]]
                if not _feature(data, first, last, out, scratch):
                    return False
                seen |= 1 << feature
        if tag == BAD:
            return False
    return seen == (1 << len(schema.starts) - 1) - 1
