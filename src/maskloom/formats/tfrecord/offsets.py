"""Where each record starts: from a `.index` file, or from one walk along the records' headers."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numba import int64

from maskloom.errors import DataError
from maskloom.formats.derived import derived, stamp
from maskloom.formats.records import REMEDY
from maskloom.formats.tfrecord.crc import crc_follows, ends_in_crc, little_endian
from maskloom.kernels.jit import kernel

HEADER, FOOTER = 12, 4
"""Bytes before a record's data (its length, and a CRC of that) and after it (a CRC of the data)."""
_SPOT_CHECKS = 64


def starts_with_record(head: bytes) -> bool:
    return len(head) >= HEADER and ends_in_crc(head[:HEADER])


def index_of(path: Path) -> Path | None:
    names = [f"{path.name}.index"]
    if path.suffix[1:].replace("_", "").isalpha():  # train.index can't belong to both train.0 and train.1
        names.append(f"{path.stem}.index")
    return next((index for index in map(path.with_name, names) if index != path and index.is_file()), None)


def find_offsets(path: Path, data: np.ndarray) -> np.ndarray:
    """int64 [N + 1]: record n, with its header and footer, is `data[offsets[n]:offsets[n + 1]]`."""
    index = index_of(path)

    def make() -> Iterator[np.ndarray]:
        if index is None:
            return _scan(path, data)
        offsets = _read_index(index, data)
        if offsets is None:
            raise DataError(
                f"{path}: does not have the records that {index.name} lists, so one of them is cut, damaged or out of "
                "date. Copy both again. If the records are as you want them, delete the index, or link them into a "
                "folder without it."
            )
        return iter([offsets])

    return derived(path, "offsets", make, depends=f"index {stamp(index)}" if index else "").view(np.int64)


def _read_index(index: Path, data: np.ndarray) -> np.ndarray | None:
    """The index's offsets, or None unless they cover the file exactly and some sampled records' lengths match.

    Each of the other records is checked when it is read.
    """
    if not len(data) and not index.read_bytes().strip():
        return np.zeros(1, np.int64)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # about an empty file
            starts, sizes = np.loadtxt(index, np.int64, ndmin=2, encoding="utf-8-sig").T
    except (ValueError, OSError):
        return None
    offsets = np.append(starts, len(data))
    inside = offsets[0] == 0 and offsets.min() == 0 and offsets.max() == len(data)
    if not inside or (np.diff(offsets) != sizes).any() or (sizes < HEADER + FOOTER).any():
        return None
    for record in np.linspace(0, len(sizes) - 1, min(len(sizes), _SPOT_CHECKS), dtype=np.int64):
        if data[starts[record] :][:8].view("<i8")[0] != sizes[record] - HEADER - FOOTER:
            return None
    return offsets


def _scan(path: Path, data: np.ndarray) -> Iterator[np.ndarray]:
    at = records = 0
    yield np.zeros(1, np.int64)
    while at < len(data):
        ends = np.empty(1 << 16, np.int64)
        count = _walk(data, at, ends)
        if not count:
            cut = len(data) - at < HEADER or starts_with_record(data[at : at + HEADER].tobytes())
            problem = "the file ends before this record does" if cut else "its length does not match its CRC"
            raise DataError(f"{path}, record {records + 1} (at byte {at:,}): {problem}. {REMEDY}")
        yield ends[:count]
        at, records = int(ends[count - 1]), records + count


@kernel
def _walk(data: np.ndarray, at: int, ends: np.ndarray) -> int:
    """List where the records from `at` end, up to the first that is not whole; returns their number."""
    for count in range(len(ends)):
        room = len(data) - at - HEADER - FOOTER
        if room < 0 or not crc_follows(data, at, at + 8):
            return count
        length = int64(little_endian(data, at, 8))
        if not 0 <= length <= room:
            return count
        at += HEADER + length + FOOTER
        ends[count] = at
    return len(ends)
