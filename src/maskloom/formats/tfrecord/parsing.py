"""Checking and parsing many records in one call. Nothing in a record is trusted, whatever its CRC says."""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from maskloom.formats.tfrecord.crc import crc_follows, little_endian
from maskloom.formats.tfrecord.example import BYTES, FIXED32, FIXED64, FLOATS, INTEGERS, SIZED, VARINT
from maskloom.formats.tfrecord.offsets import FOOTER, HEADER
from maskloom.kernel import array_at, inline, kernel, prefetch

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


FILE = np.dtype([("data", "i8"), ("size", "i8"), ("offsets", "i8"), ("records", "i8")])
"""The addresses and lengths of a file's bytes and offsets."""


def parse_records(
    table: np.ndarray, files: np.ndarray, places: np.ndarray, schema: Schema, check_crc: bool
) -> tuple[list[np.ndarray], int]:
    """An int32 [B, width] array for each feature, and how many records were read before one that is wrong."""
    rows = len(files)
    values = np.empty(rows * schema.starts[-1], np.int32)
    done = _parse_records(table, files, places, schema, check_crc, np.empty((rows, 2), np.int64), values)
    edges = (schema.starts * rows).tolist()
    return [values[start:end].reshape(rows, -1) for start, end in pairwise(edges)], done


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
def _integers(run: np.ndarray, out: np.ndarray) -> int:
    """Fill the start of `out`; returns the number of values, or BAD."""
    if len(run) <= len(out):  # masks and segment ids take a byte each, and this loop is vectorised
        seen = np.uint8(0)
        for at in range(len(run)):
            out[at] = run[at]
            seen |= run[at]
        if seen < 128:
            return len(run)
    at = count = 0
    while at < len(run):
        if at + 1 < len(run) and run[uint64(at + 1)] < 128 <= run[uint64(at)]:  # most token ids take two
            value, at = int64(run[uint64(at)]) - 128 + (int64(run[uint64(at + 1)]) << 7), at + 2
        else:
            value, at = _varint(run, at, len(run))
        if at == BAD or count == len(out) or not -_LIMIT <= value < _LIMIT:
            return BAD
        out[uint64(count)] = value
        count += 1
    return count


@inline
def _floats(run: np.ndarray, out: np.ndarray) -> int:
    """As `_integers`. Floats are weights or sequence numbers here, so they must be whole."""
    count = len(run) >> 2
    if len(run) & 3 or count > len(out):
        return BAD
    for index in range(count):
        value = np.uint32(little_endian(run, 4 * index, 4)).view(np.float32)
        if not abs(value) < _LIMIT or int64(value) != value:
            return BAD
        out[index] = int64(value)
    return count


@inline
def _feature(data: np.ndarray, at: int, end: int, out: np.ndarray) -> bool:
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
                found = _integers(data[start:place], out[count:])
            elif kind == FLOATS and (tag == FIRST or tag == 1 << 3 | FIXED32):
                found = _floats(data[start:place], out[count:])
            if found == BAD:
                return False
            count += found
    return count == len(out)


@inline
def _find(name: np.ndarray, schema: Schema) -> int:
    for feature in range(len(schema.starts) - 1):
        known = schema.names[schema.name_starts[feature] : schema.name_starts[feature + 1]]
        if len(known) == len(name):
            differences = 0
            for at in range(len(name)):
                differences |= name[at] ^ known[at]
            if not differences:
                return feature
    return BAD


@inline
def _example(data: np.ndarray, schema: Schema, values: np.ndarray, row: int, rows: int) -> bool:
    """Whether the Example has every feature of the schema at its width. Others are skipped."""
    seen = end = 0
    while end < len(data):
        tag, at, end = _field(data, end, len(data))
        while tag == FIRST and at < end:
            entry_tag, place, at = _field(data, at, end)
            feature, first, last = BAD, 0, 0
            while entry_tag == FIRST and place < at:
                part_tag, start, place = _field(data, place, at)
                if part_tag == FIRST:
                    feature = _find(data[start:place], schema)
                elif part_tag == SECOND:
                    first, last = start, place
                elif part_tag == BAD:
                    return False
            if entry_tag == BAD:
                return False
            if feature != BAD:
                width = schema.starts[feature + 1] - schema.starts[feature]
                start = schema.starts[feature] * rows + row * width
                if not _feature(data, first, last, values[start : start + width]):
                    return False
                seen |= 1 << feature
        if tag == BAD:
            return False
    return seen == (1 << len(schema.starts) - 1) - 1


@kernel
def _parse_records(
    table: np.ndarray,
    files: np.ndarray,
    places: np.ndarray,
    schema: Schema,
    check_crc: bool,
    extents: np.ndarray,
    values: np.ndarray,
) -> int:
    rows = len(files)
    for row in range(rows):  # a loop of its own, so that its cache misses overlap
        file = table[files[row]]
        offsets = array_at(file["offsets"], file["records"] + 1, np.int64)
        start, end = offsets[places[row]], offsets[places[row] + 1]
        if not 0 <= start <= end <= file["size"] or end - start < HEADER + FOOTER:
            return row
        extents[row, 0], extents[row, 1] = file["data"] + start, end - start
    for row in range(rows):
        if row + 2 < rows:
            for offset in range(0, min(extents[row + 2, 1], 2048) + 64, 64):
                prefetch(extents[row + 2, 0] + offset)
        record = array_at(extents[row, 0], extents[row, 1], np.uint8)
        end = len(record) - FOOTER
        if int64(little_endian(record, 0, 8)) != end - HEADER:
            return row
        if check_crc and not (crc_follows(record, 0, 8) and crc_follows(record, HEADER, end)):
            return row
        if not _example(record[HEADER:end], schema, values, row, rows):
            return row
    return rows
