"""Files that hold nothing but ids: those of datatrove, llm.c, nanoGPT and OLMo."""

import io
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

import msgspec
import numpy as np

from maskloom.inputs.documents import Documents
from maskloom.inputs.input_chunks import InputChunk
from maskloom.inputs.readers.input_format import InputFormat, OpenFile
from maskloom.inputs.reading import CONTAINER, ID_DTYPES, BadRecord, Reading
from maskloom.inputs.ready_ids import ids_of_bytes, known_ids

DATATROVE = ".ds"
DATATROVE_COMPANIONS = (".index", ".metadata", ".loss")
NUMPY_MAGIC = b"\x93NUMPY"
_LLM_C = {struct.pack("<ii", 20240520, 1): "uint16", struct.pack("<ii", 20240801, 7): "uint32"}
_LLM_C_HEADER = 1024


class FlatIds(msgspec.Struct, array_like=True):
    """A chunk's data."""

    dtype: str
    ids: memoryview
    ends: memoryview
    """int64: where each record ends."""


def is_llm_c(head: bytes) -> bool:
    return head[:8] in _LLM_C


def _is_named(name: str, reading: Reading) -> bool:
    return name.endswith(DATATROVE) or bool(reading.dtype and not reading.tokens_field)


def _parse(chunk: InputChunk, reading: Reading) -> Documents:
    flat = msgspec.msgpack.decode(chunk.data, type=FlatIds)
    tokens, ends = np.frombuffer(flat.ids, flat.dtype), np.frombuffer(flat.ends, np.int64)
    found = Documents(lines=list(range(chunk.first_line, chunk.first_line + len(ends))), ids=[None] * len(ends))
    found.kept = [[None for _ in reading.keep] for _ in found.lines] if reading.keep else []
    found.take_ids(tokens, ends, chunk.file, reading, numbered=True, padding=0)
    return found


def _chunks(file: OpenFile) -> Iterator[InputChunk]:
    data, reading, made_by = io.BufferedReader(file.stream), file.reading, ""
    stated: int | None
    if file.name.endswith(DATATROVE):
        ends, dtype, made_by = _datatrove_index(file)
        note, stated = "as datatrove's ids", int(ends[-1]) if len(ends) else 0
        records = _by_index(data, ends, replace(reading, dtype=dtype), file.chunk_bytes)
    else:
        note, dtype, stated = _read_header(data, file.stream.head, reading)
        records = _by_separators(data, replace(reading, dtype=dtype), file.chunk_bytes)
    first, total = 1, 0
    for ids, ends in records:
        packed = msgspec.msgpack.encode(FlatIds(ids.dtype.str, ids.view(np.uint8).data, ends.view(np.uint8).data))
        chunk = InputChunk(file=file.name, data=packed, first_line=first, layout="ids", parse=_parse)
        if first == 1:
            chunk.notes.append(note)
            if made_by and not np.isin(ids[ends[ends > 0] - 1], known_ids(reading).separators).any():
                doubt = f"its documents don't end in this tokenizer's eos. It was made by {made_by!r:.99}."
                chunk.doubts.append(f"{file.name}: {doubt}")
        yield chunk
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


def _datatrove_index(file: OpenFile) -> tuple[np.ndarray, str | None, str]:
    """Where documents end, the ids' dtype, and the name of their tokenizer."""
    index = file.beside(".index")
    if index is None:
        raise BadRecord(CONTAINER, "its .ds.index is not beside it. Copy that too, and unpack any archive.")
    ends = np.frombuffer(index, "<i8", len(index) // 8)
    if len(index) % 8 or (np.diff(ends, prepend=0) < 0).any() or (ends < 0).any():
        raise BadRecord(CONTAINER, "its .ds.index is damaged. Copy it again.")
    name, _, width = (file.beside(".metadata") or b"").decode(errors="replace").partition("\n")[0].rpartition("|")
    return ends, {"2": "uint16", "4": "uint32"}.get(width.strip(), file.reading.dtype), name


def _by_index(
    data: IO[bytes], ends: np.ndarray, reading: Reading, size: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    width, first, start = np.dtype(reading.dtype or "u2").itemsize, 0, 0
    while first < len(ends):
        after = max(first + 1, int(np.searchsorted(ends, start + size // width, "right")))
        count = int(ends[after - 1]) - start
        if count * width > max(size, reading.max_document_bytes):
            raise _too_long(f"its index gives record {first + 1:,} {count:,} ids", reading)
        ids = ids_of_bytes(data.read(count * width), reading)
        if len(ids) < count:
            return
        yield ids, ends[first:after] - start
        first, start = after, start + count


def _by_separators(data: IO[bytes], reading: Reading, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A record ends with one or more separators. Those that open the file belong to the first record."""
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


FLAT_IDS = InputFormat(chunks=_chunks, is_text=False, is_named=_is_named, suffixes=(DATATROVE,))
