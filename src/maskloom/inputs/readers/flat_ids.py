"""Files that are one long run of ids: those of datatrove, llm.c, nanoGPT and OLMo."""

import io
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO

import msgspec
import numpy as np

from maskloom.inputs.input_chunks import Excerpt
from maskloom.inputs.reading import CONTAINER, ID_DTYPES, BadRecord, Reading
from maskloom.inputs.ready_ids import ids_of_bytes, known_ids
from maskloom.storage.streams import Peeked

DATATROVE = ".ds"
DATATROVE_COMPANIONS = (".index", ".metadata", ".loss")
NUMPY_MAGIC = b"\x93NUMPY"
_LLM_C = {struct.pack("<ii", 20240520, 1): "uint16", struct.pack("<ii", 20240801, 7): "uint32"}
_LLM_C_HEADER = 1024

ReadBeside = Callable[[str], bytes | None]
"""Takes a suffix, and returns the content of the file named like this one plus that suffix, or None."""


class FlatIds(msgspec.Struct, array_like=True):
    """An excerpt's data."""

    dtype: str
    ids: memoryview
    ends: memoryview
    """int64: where each record ends."""


def is_llm_c(head: bytes) -> bool:
    return head[:8] in _LLM_C


def flat_excerpts(stream: Peeked, file: str, beside: ReadBeside, reading: Reading, size: int) -> Iterator[Excerpt]:
    data, stated, doubt = io.BufferedReader(stream), None, None
    if file.endswith(DATATROVE):
        ends, dtype, made_by = _datatrove_index(beside, reading)
        note, stated = "as datatrove's ids", int(ends[-1]) if len(ends) else 0
        records = _by_index(data, ends, replace(reading, dtype=dtype), size)
        doubt = made_by and f"{file}: its documents don't end in this tokenizer's eos. It was made by {made_by!r:.99}."
    else:
        note, dtype, stated = _read_header(data, stream.head, reading)
        records = _by_separators(data, replace(reading, dtype=dtype), size)
    first, total = 1, 0
    for ids, ends in records:
        packed = msgspec.msgpack.encode(FlatIds(ids.dtype.str, ids.view(np.uint8).data, ends.view(np.uint8).data))
        excerpt = Excerpt(file, "ids", first, packed, notes=[note] * (first == 1))
        if first == 1 and doubt and not np.isin(ids[ends[ends > 0] - 1], known_ids(reading).separators).any():
            excerpt.doubts.append(doubt)
        yield excerpt
        first, total = first + len(ends), total + len(ids)
    if stated not in (None, total) or data.read(1):
        raise BadRecord(CONTAINER, f"this file does not hold the {stated:,} ids that it states. Copy it again.")


def _read_header(data: IO[bytes], head: bytes, reading: Reading) -> tuple[str, str | None, int | None]:
    """How the file is read, its dtype, and how many ids it states."""
    if is_llm_c(head):
        count = int.from_bytes(data.read(_LLM_C_HEADER)[8:12], "little")
        return "as llm.c's ids", _LLM_C[head[:8]], count
    if head.startswith(NUMPY_MAGIC):
        shape, _, dtype = _NUMPY_HEADERS[np.lib.format.read_magic(data)](data)
        if len(shape) != 1 or dtype.name not in ID_DTYPES or dtype.byteorder == ">":
            raise BadRecord(CONTAINER, f"this is an array of {dtype} {shape}. Save the ids as one flat run of uint32.")
        return "as a NumPy array of ids", dtype.name, shape[0]
    return f"as bare {reading.dtype} ids", reading.dtype, None


_NUMPY_HEADERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}


def _datatrove_index(beside: ReadBeside, reading: Reading) -> tuple[np.ndarray, str | None, str]:
    """Where documents end, the ids' dtype, and the name of their tokenizer."""
    if (index := beside(".index")) is None:
        raise BadRecord(CONTAINER, "its .ds.index is not beside it. Copy that too, and unpack any archive.")
    ends = np.frombuffer(index, "<i8", len(index) // 8)
    if len(index) % 8 or (np.diff(ends, prepend=0) < 0).any() or (ends < 0).any():
        raise BadRecord(CONTAINER, "its .ds.index is damaged. Copy it again.")
    name, _, width = (beside(".metadata") or b"").decode(errors="replace").partition("\n")[0].rpartition("|")
    return ends, {"2": "uint16", "4": "uint32"}.get(width.strip(), reading.dtype), name


def _by_index(
    data: IO[bytes], ends: np.ndarray, reading: Reading, size: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    width, first, start = np.dtype(reading.dtype or "u2").itemsize, 0, 0
    while first < len(ends):
        after = max(first + 1, int(np.searchsorted(ends, start + size // width, "right")))
        count = int(ends[after - 1]) - start
        if count * width > max(size, reading.max_document_bytes):
            raise _too_long(f"its index gives record {first + 1:,} {count:,} ids", reading)
        if len(ids := ids_of_bytes(data.read(count * width), reading)) < count:
            return
        yield ids, ends[first:after] - start
        first, start = after, start + count


def _by_separators(data: IO[bytes], reading: Reading, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A record ends with a run of separators. One that opens the file belongs to the first record."""
    separators, rest = known_ids(reading).separators, b""
    if not separators:
        raise BadRecord(
            CONTAINER, "bare ids are cut at eos, and the tokenizer has none. Name one: ml.Tokenizer(…, eos=)."
        )
    while more := data.read(max(size // 8 * 8, len(rest))):
        ids = ids_of_bytes(rest + more, reading)
        places = places_of(ids, separators)
        ends = places[np.diff(places, append=len(ids)) > 1] + 1
        ends = ends[ends != np.searchsorted(places, ends)]
        if len(ends):
            yield ids[: ends[-1]], ends
        rest = ids[ends[-1] if len(ends) else 0 :].tobytes()
        if len(rest) > reading.max_document_bytes:
            raise _too_long(f"{len(rest) // ids.itemsize:,} ids in a row have no separator", reading)
    if rest:
        ids = ids_of_bytes(rest, reading)
        yield ids, np.array([len(ids)])


def places_of(ids: np.ndarray, wanted: tuple[int, ...]) -> np.ndarray:
    """Many times as fast as `np.isin`, for the few ids that are ever wanted."""
    found = np.zeros(len(ids), bool)
    for id in wanted:
        if id <= np.iinfo(ids.dtype).max:
            found |= ids == id
    return np.flatnonzero(found)


def _too_long(problem: str, reading: Reading) -> BadRecord:
    return BadRecord(
        CONTAINER,
        f"{problem}, which is past {reading.max_document_bytes:,} bytes. Check the --tokenizer and the copy, or raise "
        "--max-document-bytes.",
    )
