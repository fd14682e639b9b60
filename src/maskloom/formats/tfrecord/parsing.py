"""`tf.train.Example` in kernels. Nothing in a record is trusted, whatever its CRC says."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from maskloom.batch import Examples, RowShape
from maskloom.formats import bert_features
from maskloom.formats.bert_features import convert_row
from maskloom.formats.tfrecord.crc import crc_follows, little_endian
from maskloom.formats.tfrecord.example import BYTES, FIXED32, FIXED64, FLOATS, INTEGERS, SIZED, VARINT
from maskloom.formats.tfrecord.numbers import BAD, read_floats, read_integers, read_varint
from maskloom.formats.tfrecord.offsets import FOOTER, HEADER
from maskloom.kernels.jit import CACHE_LINE, array_at, inline, kernel, prefetch

FIRST, SECOND = 1 << 3 | SIZED, 2 << 3 | SIZED
"""The tags of a message's fields 1 and 2, where those have a size."""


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
    else:
        size = 4 if wire == FIXED32 else 8 if wire == FIXED64 else BAD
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


FILE = np.dtype([("data", "i8"), ("size", "i8"), ("offsets", "i8"), ("records", "i8")])
"""The addresses and lengths of a file's bytes and offsets."""
_AHEAD = 4
_UNREADABLE = -1


class Unreadable(Exception):
    """The argument is the first row whose framing, CRC or Example is wrong."""


class _Work(NamedTuple):
    extents: np.ndarray
    """int64 [B, 2]: each record's address and size."""
    scratch: np.ndarray
    check_crc: bool


class BatchReader:
    def __init__(self, table: np.ndarray, schema: Schema, check_crc: bool) -> None:
        self._table, self._schema, self._check_crc, self._width = table, schema, check_crc, int(schema.starts[-1])

    def values(self, files: np.ndarray, places: np.ndarray) -> np.ndarray:
        """int32 [B, width]: each record's features, end to end."""
        values = np.empty((len(files), self._width), np.int32)
        if (done := _read_values(self._work(files, places), self._schema, values)) < len(files):
            raise Unreadable(done)
        return values

    def examples(self, files: np.ndarray, places: np.ndarray, shape: RowShape) -> Examples:
        """As `bert_features.to_examples` of `values`, but a record at a time, while it is in the processor's cache."""
        out, values = bert_features.Out.of(shape, len(files)), np.empty(self._width, np.int32)
        row, fault = _read_examples(self._work(files, places), self._schema, values, out)
        if fault == _UNREADABLE:
            raise Unreadable(row)
        return out.examples(shape, row, fault)

    def _work(self, files: np.ndarray, places: np.ndarray) -> _Work:
        extents = np.empty((len(files), 2), np.int64)
        if (done := _locate(self._table, files, places, extents)) < len(files):
            raise Unreadable(done)
        return _Work(extents, np.empty(self._width, np.int32), self._check_crc)


@kernel
def _locate(table: np.ndarray, files: np.ndarray, places: np.ndarray, extents: np.ndarray) -> int:
    for row in range(len(files)):
        file = table[files[row]]
        offsets = array_at(file["offsets"], file["records"] + 1, np.int64)
        start, end = offsets[places[row]], offsets[places[row] + 1]
        if not 0 <= start <= end <= file["size"] or end - start < HEADER + FOOTER:
            return row
        extents[row, 0], extents[row, 1] = file["data"] + start, end - start
    return len(files)


@inline
def _read(work: _Work, row: int, schema: Schema, values: np.ndarray) -> bool:
    extents = work.extents
    if row + _AHEAD < len(extents):  # shuffled records lie far apart, where the processor can't foresee them
        for offset in range(0, min(extents[row + _AHEAD, 1], 4096) + CACHE_LINE, CACHE_LINE):
            prefetch(extents[row + _AHEAD, 0] + offset)
    record = array_at(extents[row, 0], extents[row, 1], np.uint8)
    end = len(record) - FOOTER
    if int64(little_endian(record, 0, 8)) != end - HEADER:
        return False
    if work.check_crc and not (crc_follows(record, 0, 8) and crc_follows(record, HEADER, end)):
        return False
    return parse_into(record[HEADER:end], schema, values, work.scratch)


@kernel
def _read_values(work: _Work, schema: Schema, values: np.ndarray) -> int:
    for row in range(len(values)):
        if not _read(work, row, schema, values[row]):
            return row
    return len(values)


@kernel
def _read_examples(work: _Work, schema: Schema, values: np.ndarray, out: bert_features.Out) -> tuple[int, int]:
    for row in range(len(work.extents)):
        fault = convert_row(values, out, row) if _read(work, row, schema, values) else _UNREADABLE
        if fault != 0:
            return row, fault
    return 0, 0
