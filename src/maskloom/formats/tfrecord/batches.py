"""Checking and parsing many records, of any number of files, in one call."""

from typing import NamedTuple

import numpy as np
from numba import int64

from maskloom.examples import Examples, RowShape
from maskloom.formats import slots
from maskloom.formats.slots import convert_row
from maskloom.formats.tfrecord.crc import crc_follows, little_endian
from maskloom.formats.tfrecord.offsets import FOOTER, HEADER
from maskloom.formats.tfrecord.parsing import Schema, parse_into
from maskloom.kernel import CACHE_LINE, array_at, inline, kernel, prefetch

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
        """As `slots.to_examples` of `values`, but a record at a time, while it is in the processor's cache."""
        out, values = slots.Out.of(shape, len(files)), np.empty(self._width, np.int32)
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
def _read_examples(work: _Work, schema: Schema, values: np.ndarray, out: slots.Out) -> tuple[int, int]:
    for row in range(len(work.extents)):
        fault = convert_row(values, out, row) if _read(work, row, schema, values) else _UNREADABLE
        if fault != 0:
            return row, fault
    return 0, 0
