"""MDS, the format of mosaicml-streaming. A shard describes itself; an `index.json` lists a folder's shards."""

import hashlib
import io
import math
import posixpath
import re
import struct
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np
import xxhash

from maskloom.errors import InputError
from maskloom.inputs.fields import Record, matching, wanted_fields
from maskloom.inputs.input_chunks import InputChunk, record_chunks
from maskloom.inputs.readers.input_format import InputFormat, OpenFile, StoredFile
from maskloom.inputs.reading import CONTAINER, BadRecord, Reading, line_too_long
from maskloom.storage.streams import Peeked

INDEX = "index.json"
SHARD_NAME = re.compile(r"(.*\.mds)(\.(zstd?|gz|bz2|br|snappy))?")
_SCALARS = {"int": "<i8"} | {
    f"{kind}{bits}": f"<{kind[0]}{bits // 8}"
    for kind in ("uint", "int", "float")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}
_AGAIN = "Copy it again."


class ListedShard(msgspec.Struct):
    format: str
    raw_data: StoredFile


class _Index(msgspec.Struct):
    shards: list[ListedShard]


class Columns(msgspec.Struct):
    column_names: list[str]
    column_encodings: list[str]
    column_sizes: list[int | None]


def raw_name(name: str) -> str:
    """Without a compression's suffix."""
    found = SHARD_NAME.fullmatch(name)
    return found[1] if found else name


def listed_shards(names: Collection[str], read: Callable[[str], bytes | None]) -> dict[str, StoredFile]:
    """Raw file name → its size and hashes, from the indexes that are among these files or beside a shard among them."""
    listed = {}
    folders = {posixpath.dirname(name) for name in names if name.endswith(INDEX) or SHARD_NAME.fullmatch(name)}
    for folder in sorted(folders):
        index = posixpath.join(folder, INDEX)
        content = read(index) or b""
        if not content or (b'"raw_data"' not in content and not any(map(SHARD_NAME.fullmatch, names))):
            continue
        try:
            shards = msgspec.json.decode(content, type=_Index).shards
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InputError(f"{index}: is not the whole index of an MDS dataset ({error}). {_AGAIN}") from None
        for shard in shards:
            path = posixpath.normpath(shard.raw_data.basename)
            if path.startswith(("/", "../")) or "\0" in path:
                raise InputError(f"{index}: names the file {path!r:.200}, which is not inside its folder. {_AGAIN}")
            if shard.format != "mds":
                raise InputError(f"{index}: lists {shard.format!r:.40} shards, not mds. Write the data as MDS.")
            listed[posixpath.join(folder, path)] = shard.raw_data
    return listed


def not_the_data(names: set[str], in_folders: set[str], read: Callable[[str], bytes | None]) -> set[str]:
    """The files to leave out: indexes, shards that an index omits, and compressed copies of raw shards."""
    listed, present = listed_shards(names, read), {}
    for name in sorted(names, reverse=True):  # so that a raw file comes last, and wins
        if SHARD_NAME.fullmatch(name):
            present[raw_name(name)] = name
    indexed = {posixpath.dirname(name) for name in listed}
    for raw in listed.keys() - present.keys():
        if any(posixpath.basename(name) == INDEX and raw.startswith(name.removesuffix(INDEX)) for name in in_folders):
            raise InputError(f"{raw}: is listed in an {INDEX} but is not there. Copy the dataset again.")
    shards = {name for raw, name in present.items() if raw in listed or posixpath.dirname(raw) not in indexed}
    # Whatever else lies beside an index describes the data, as a tokenizer does.
    others = {name for name in names if SHARD_NAME.fullmatch(name) or posixpath.dirname(name) in indexed}
    others |= {name for name in names if listed and posixpath.basename(name) == INDEX}
    return others - shards


def _chunks(file: OpenFile) -> Iterator[InputChunk]:
    if file.name.endswith((".br", ".snappy")):
        raise BadRecord(CONTAINER, "this compression can't be read. Write the shards with zstd, or decompress them.")
    samples = _samples(_CheckedReader(file.stream, file.listed), file.reading)
    return record_chunks(samples, file.name, file.reading, file.chunk_bytes)


class _CheckedReader:
    def __init__(self, stream: Peeked, stored: StoredFile | None) -> None:
        self._stream, self._stored, self.position = io.BufferedReader(stream, 1 << 18), stored, 0
        known = [name for name in _HASHES if stored and name in stored.hashes]
        self._hashes = {name: _HASHES[name]() for name in known[:1]}

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        if len(data) < size:
            raise _damaged(f"it ends after {self.position + len(data):,} bytes")
        self.position += size
        for state in self._hashes.values():
            state.update(data)
        return data

    def finish(self) -> None:
        stored = self._stored
        if self._stream.read(1) or (stored and stored.bytes != self.position):
            raise _damaged("its size is not the one that it or its index states")
        if stored and any(state.hexdigest() != stored.hashes[name] for name, state in self._hashes.items()):
            raise _damaged("it does not match the hash in its index")


_HASHES: dict[str, Callable[[], Any]] = {
    **{name: getattr(xxhash, name) for name in ("xxh3_64", "xxh3_128", "xxh64", "xxh128", "xxh32")},
    **{name: partial(hashlib.new, name) for name in sorted(hashlib.algorithms_guaranteed) if "shake" not in name},
}
"""The fastest first."""


def read_columns(read: Callable[[int], bytes], limit: int) -> tuple[Columns, list[int]]:
    """Read a shard's header. Returns its columns, and each sample's size in bytes."""
    count = int.from_bytes(read(4), "little")
    if 4 * count > limit:
        raise _damaged(f"it states {count:,} samples")
    offsets = np.frombuffer(read(4 * count + 4), "<u4").astype(np.int64)
    sizes = np.diff(offsets, prepend=4 * count + 8)
    if (sizes < 0).any() or sizes[0] > limit:
        raise _damaged("its offsets are out of order")
    try:
        columns = msgspec.json.decode(read(int(sizes[0])), type=Columns)
    except (msgspec.DecodeError, UnicodeError):
        raise _damaged("its list of columns can't be read") from None
    if not len(columns.column_names) == len(columns.column_encodings) == len(columns.column_sizes):
        raise _damaged("its lists of columns differ in length")
    return columns, sizes[1:].tolist()


def _samples(shard: _CheckedReader, reading: Reading) -> Iterator[Record]:
    """Only the columns that are asked for are decoded. The others are None."""
    columns, sizes = read_columns(shard.read, 1 << 28)
    asked = {name for field in wanted_fields(reading) for name in (field, field.partition(".")[0])}
    wanted = {name for field in asked for name in matching(columns.column_names, field)}
    head = struct.Struct(f"<{columns.column_sizes.count(None)}I")
    for number, size in enumerate(sizes, 1):
        if size > reading.max_line_bytes:
            raise BadRecord(CONTAINER, f"in record {number:,}, {line_too_long(reading).message}")
        data, sample, start = shard.read(size), {}, head.size
        try:
            variable = iter(head.unpack_from(data))
            for name, encoding, fixed in zip(*msgspec.structs.astuple(columns), strict=True):
                end = start + (next(variable) if fixed is None else fixed)
                sample[name], start = _decoded(name, encoding, data[start:end]) if name in wanted else None, end
            if start != size:
                raise ValueError
        except (ValueError, KeyError, IndexError, RecursionError, struct.error, msgspec.DecodeError):
            raise _damaged(f"record {number:,} does not fit its columns") from None
        yield sample
    shard.finish()


def _decoded(name: str, encoding: str, data: bytes) -> Any:
    if encoding == "str":
        return data.decode()
    if encoding in ("bytes", "json"):
        return data if encoding == "bytes" else msgspec.json.decode(data)
    if encoding in _SCALARS:
        return np.frombuffer(data, _SCALARS[encoding]).item()
    kind, *stated = encoding.split(":")
    if kind != "ndarray":
        raise BadRecord(
            CONTAINER,
            f"the column {name!r} has the encoding {encoding!r:.40}, which is never decoded. Write it as str, json, a "
            "number or an ndarray.",
        )
    if not stated:
        stated, data = [f"{('uint', 'int', 'float')[data[0] & 3]}{data[0] & ~3}"], data[1:]
    if len(stated) > 1:
        shape, start = [int(size) for size in stated[1].split(",")], 0
    else:
        dimensions, width = data[0] >> 2, 1 << (data[0] & 3)
        shape, start = np.frombuffer(data, f"<u{width}", dimensions, 1).tolist(), 1 + dimensions * width
    values = np.frombuffer(data, _SCALARS[stated[0]], offset=start)
    if math.prod(shape) != len(values):
        raise ValueError
    return values.reshape(shape)


def _damaged(problem: str) -> BadRecord:
    return BadRecord(CONTAINER, f"this MDS shard is damaged: {problem}. {_AGAIN}")


MDS = InputFormat(
    title="MDS",
    chunks=_chunks,
    is_text=False,
    has_tokens_field=True,
    is_named=lambda name, reading: bool(SHARD_NAME.fullmatch(name)),
    suffixes=(".mds",),
)
