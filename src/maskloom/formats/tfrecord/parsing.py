"""`tf.train.Example` in kernels. Nothing in a record is trusted, whatever its CRC says."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from maskloom.formats.bert_features import Out, convert_row
from maskloom.formats.tfrecord.crc import crc_follows, little_endian
from maskloom.formats.tfrecord.example import BYTES, FIXED32, FIXED64, FLOATS, INTEGERS, SIZED, VARINT
from maskloom.formats.tfrecord.numbers import BAD, read_floats, read_integers, read_varint
from maskloom.formats.tfrecord.offsets import FOOTER, HEADER
from maskloom.kernels.jit import CACHE_LINE, array_at, inline, kernel, prefetch

FIRST, SECOND = 1 << 3 | SIZED, 2 << 3 | SIZED
"""The tags of a message's fields 1 and 2, where those have a size."""
UNREADABLE = -1
"""The fault of a record whose framing, CRC or Example is wrong."""
_AHEAD = 4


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
def _field(data: np.ndarray, at: int, end: int) -> tuple[int, int, int]:
    """The field at `at`: its tag or BAD, and where its content starts and ends."""
    if at + 2 < end:  # nearly always, a tag of one byte and a size of one or two
        tag, low, high = int64(data[uint64(at)]), int64(data[uint64(at + 1)]), int64(data[uint64(at + 2)])
        if tag & 0x87 == SIZED and tag >= 8 and low & high < 128:
            start, size = (at + 2, low) if low < 128 else (at + 3, low - 128 + (high << 7))
            return (tag, start, start + size) if start + size <= end else (BAD, end, end)
    tag, start = read_varint(data, at, end)
    if start == BAD or tag < 8:
        return BAD, end, end
    wire = tag & 7
    if wire in (SIZED, VARINT):
        value, after = read_varint(data, start, end)
        if after == BAD:
            return BAD, end, end
        start, size = (after, value) if wire == SIZED else (start, after - start)
    elif wire == FIXED32:
        size = 4
    else:
        size = 8 if wire == FIXED64 else BAD
    return (tag, start, start + size) if 0 <= size <= end - start else (BAD, end, end)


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
                found = read_integers(data, start, place, out[count:], scratch)
            elif kind == FLOATS and (tag == FIRST or tag == 1 << 3 | FIXED32):
                found = read_floats(data[start:place], out[count:])
            if found == BAD:
                return False
            count += found
    return count == len(out)


@inline
def _find(data: np.ndarray, start: int, end: int, schema: Schema) -> int:
    """The number of the feature with this name, or BAD. Names have 8 bytes or more, and are compared 8 at a time."""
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


class Work(NamedTuple):
    extents: np.ndarray
    """int64 [B, 2]: each record's address and size. The size is 0 if it lies outside its file."""
    scratch: np.ndarray
    check_crc: bool


@inline
def _read(work: Work, row: int, schema: Schema, values: np.ndarray) -> bool:
    extents = work.extents
    if row + _AHEAD < len(extents):  # shuffled records lie far apart, where the processor can't foresee them
        for offset in range(0, min(extents[row + _AHEAD, 1], 4096) + CACHE_LINE, CACHE_LINE):
            prefetch(extents[row + _AHEAD, 0] + offset)
    record = array_at(extents[row, 0], extents[row, 1], np.uint8)
    end = len(record) - FOOTER
    if end < HEADER or int64(little_endian(record, 0, 8)) != end - HEADER:
        return False
    if work.check_crc and not (crc_follows(record, 0, 8) and crc_follows(record, HEADER, end)):
        return False
    return parse_into(record[HEADER:end], schema, values, work.scratch)


@kernel
def read_records(work: Work, schema: Schema, values: np.ndarray, out: Out | None) -> tuple[int, int]:
    """Each record's features, end to end in a row of `values`. Returns the first row with a fault, and that fault or 0.

    With `out`, one row serves all records: each is converted at once, while it is in the processor's cache.
    """
    for row in range(len(work.extents)):
        if not _read(work, row, schema, values[row if out is None else 0]):
            return row, UNREADABLE
        if out is not None:
            fault = convert_row(values[0], out, row)
            if fault != 0:
                return row, fault
    return 0, 0
