"""A corpus folder: opening it, which reads the manifest and no shard, and verifying it, which reads every byte."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np

from maskloom.corpus.checksums import SUM_BYTES, SUM_SHIFT, TABLES, token_sums
from maskloom.corpus.columns import Column
from maskloom.corpus.corpus import Corpus
from maskloom.corpus.manifest import REPAIR, SHARDS, WORK, has_manifest, read_manifest
from maskloom.corpus.shard import Origin, Shard
from maskloom.errors import DataError, OptionError
from maskloom.storage.files import file_checksum, map_file
from maskloom.storage.remote.range_cache import RANGE_BYTES, range_checksum, range_checksums
from maskloom.tokenizer.tokenizer import Tokenizer, same_vocabulary

HEADER_BYTES = 128
FILE, LINE, NUMBER, LABEL = range(4)
"""The columns of `origins`. FILE and LABEL are offsets into `labels`; -1 means none."""

_MAKE_TABLES = "Run `maskloom verify --add-checksums` on the corpus: it makes this file again."


def npy_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    """A `.npy` header of fixed length, so that it can be filled in after the data and checked without parsing."""
    fields = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {shape}, }}"
    return b"\x93NUMPY\x01\x00\x76\x00" + fields.ljust(HEADER_BYTES - 11).encode() + b"\n"


def array_types(entry: dict[str, Any], token_dtype: str) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
    """The dtype and shape of each array of the shard that a manifest's entry describes."""
    return {
        "tokens": (np.dtype(token_dtype), (entry["tokens"],)),
        "sentences": (np.dtype("<i8"), (entry["sentences"] + 1,)),
        "documents": (np.dtype("<i8"), (entry["documents"] + 1,)),
        "hashes": (np.dtype("<u8"), (entry["documents"],)),
        "origins": (np.dtype("<i8"), (entry["documents"], 4)),
        "labels": (np.dtype("u1"), (entry["label_bytes"],)),
        **({"words": (np.dtype("u1"), (-(-entry["tokens"] // 8),))} if entry.get("words") else {}),
    }


def column_files(number: int) -> tuple[str, str]:
    """The file names of a shard's kept field: its values, and the strings that they stand for."""
    return f"column-{number}.npy", f"column-{number}.json"


def file_size(dtype: np.dtype, shape: tuple[int, ...]) -> int:
    return HEADER_BYTES + dtype.itemsize * math.prod(shape)


class StoredShard(Shard):
    """A folder of `.npy` files."""

    def __init__(self, folder: str, entry: dict[str, Any], token_dtype: str) -> None:
        super().__init__(folder, entry["documents"], entry["tokens"])
        self.entry = entry
        self.token_dtype = token_dtype
        self.column_kinds = entry.get("columns", {})
        self.has_words = bool(entry.get("words"))
        self.has_checksums = all(f"{name}.npy" in entry["files"] for name in TABLES)
        self._files: dict[str, np.ndarray] = {}
        self._checked: dict[str, bytearray] = {}
        """For each range of a file, whether it has been checked."""
        self._sums_address = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_files": {}, "_checked": {}, "_sums_address": 0}

    @cached_property
    def types(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        return array_types(self.entry, self.token_dtype)

    @cached_property
    def first_ranges(self) -> dict[str, int]:
        """Where each file's checksums start in their table, and last the table's length."""
        counts = (-(-file_size(*kind) // RANGE_BYTES) for kind in self.types.values())
        return dict(zip([*self.types, "end"], accumulate(counts, initial=0), strict=True))

    def _type_of(self, name: str) -> tuple[np.dtype, tuple[int, ...]]:
        if name == "token_sums":
            return np.dtype("<u4"), (-(-file_size(*self.types["tokens"]) // SUM_BYTES),)
        return (np.dtype("<u8"), (self.first_ranges["end"],)) if name == "checksums" else self.types[name]

    def load(self, name: str) -> np.ndarray:
        path, remedy = Path(f"{self.name}/{name}.npy"), _MAKE_TABLES if name in TABLES else REPAIR
        dtype, shape = self._type_of(name)
        try:
            data = map_file(path)
        except DataError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                raise DataError(f"{path}: is missing. If the corpus was replaced, open it again. {remedy}") from None
            raise
        size = file_size(dtype, shape)
        if len(data) != size:
            raise DataError(f"{path}: has {len(data):,} bytes where the manifest says {size:,}. {remedy}")
        if data[:HEADER_BYTES].tobytes() != npy_header(dtype, shape):
            raise DataError(f"{path}: its header does not match the manifest, so it is damaged. {remedy}")
        return self._files.setdefault(name, data)[HEADER_BYTES:].view(dtype).reshape(shape)

    def read(self, name: str, first: int, end: int) -> np.ndarray:
        array = self.array(name)
        if self.has_checksums and len(values := array[first:end]):
            start = HEADER_BYTES + first * array.strides[0]
            self._check_ranges(name, start // RANGE_BYTES, (start + values.nbytes - 1) // RANGE_BYTES + 1)
        return array[first:end]

    def _check_ranges(self, name: str, first: int, end: int) -> None:
        """Check these ranges of a file against their checksums. Each is checked only once per process."""
        data = self._files[name]
        if (checked := self._checked.get(name)) is None:
            checked = self._checked[name] = bytearray(-(-len(data) // RANGE_BYTES))
        for number in range(first, end):
            if not checked[number]:
                found = range_checksum(data[number * RANGE_BYTES : (number + 1) * RANGE_BYTES].data)
                if found != self.array("checksums").item(self.first_ranges[name] + number):
                    raise DataError(
                        f"{self.name}/{name}.npy: does not match its checksums near byte {number * RANGE_BYTES:,}, so "
                        f"it or they are damaged. `maskloom verify` tells which. {REPAIR}"
                    )
                checked[number] = True

    def sums_address(self) -> int:
        if self.has_checksums and not self._sums_address:
            # A map starts on a page, so a range of the file is also an aligned range of memory.
            first_range = (self.tokens.ctypes.data - HEADER_BYTES) >> SUM_SHIFT
            self._sums_address = self.array("token_sums").ctypes.data - 4 * first_range
        return self._sums_address

    def make_tables(self) -> dict[str, bytes]:
        """The files of checksums, from the arrays as they are now."""
        checksums, sums = [], []
        for name in self.types:
            self.array(name)  # checks its size and header
            with open(Path(self.name, f"{name}.npy"), "rb") as file:  # through the map, all of it would stay in memory
                while data := file.read(16 * RANGE_BYTES):
                    checksums += range_checksums(data)
                    if name == "tokens":
                        sums.append(token_sums(np.frombuffer(data, np.uint8)))
        tables = zip(TABLES, (np.array(checksums, "<u8"), np.concatenate(sums)), strict=True)
        return {f"{name}.npy": npy_header(*self._type_of(name)) + table.tobytes() for name, table in tables}

    def check_files(self, names: Iterable[str]) -> None:
        """Check these whole files against the manifest's checksums."""
        for name in names:
            remedy = _MAKE_TABLES if name.removesuffix(".npy") in TABLES else REPAIR
            check_file(Path(self.name, name), self.entry["files"][name], remedy)

    @property
    def data_files(self) -> list[str]:
        """The shard's files except the checksum tables, which can be made again from them."""
        return [name for name in self.entry["files"] if name.removesuffix(".npy") not in TABLES]

    def origin(self, document: int) -> Origin:
        file, line, number, label = self.read("origins", document, document + 1)[0].tolist()
        identity = self._label(label) if label >= 0 else number if number >= 0 else None
        return Origin(self._label(file) if file >= 0 else None, line if line >= 0 else None, identity)

    def integer_ids(self, documents: np.ndarray) -> np.ndarray:
        origins = self.array("origins")
        if self.has_checksums:
            for number in np.unique((HEADER_BYTES + documents * origins.strides[0]) // RANGE_BYTES).tolist():
                self._check_ranges("origins", number, number + 1)
        return np.asarray(origins[documents, NUMBER], np.int64)

    def column(self, name: str) -> Column:
        if name == "file":
            offsets = self.read("origins", 0, self.num_documents)[:, FILE]
            firsts = np.flatnonzero(np.diff(offsets, prepend=-2))
            files = [self._label(offset) if offset >= 0 else None for offset in offsets[firsts].tolist()]
            numbers = {file: number for number, file in enumerate(dict.fromkeys(filter(None, files)))}
            values = np.repeat(
                [float(numbers.get(file, np.nan)) for file in files], np.diff(firsts, append=len(offsets))
            )
            return Column("string", values, list(numbers))
        values_file, strings_file = column_files(list(self.column_kinds).index(name))
        values = self.whole_file(values_file)[HEADER_BYTES:].view("<f8")
        return Column(self.column_kinds[name], values, msgspec.json.decode(self.whole_file(strings_file).data))

    def whole_file(self, name: str) -> np.ndarray:
        """uint8: all of a file, checked against the manifest."""
        self.check_files([name])
        return map_file(Path(self.name, name))

    def _label(self, offset: int) -> Any:
        size = 256
        while b"\n" not in (text := self.read("labels", offset, offset + size).tobytes()) and len(text) == size:
            size *= 16
        try:
            return msgspec.json.decode(text.partition(b"\n")[0], type=str | int)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise DataError(f"{self.name}: its origins or labels are damaged. {REPAIR}") from None


def is_corpus(path: str | os.PathLike[str]) -> bool:
    """Whether this is a corpus folder: whole, damaged or half built."""
    return has_manifest(Path(path)) or os.path.isdir(Path(path, WORK))


def open_corpus(path: str | os.PathLike[str], tokenizer: Tokenizer | None = None) -> Corpus:
    """The corpus in a folder. A given tokenizer may set other roles, but must have the corpus's vocabulary."""
    folder = Path(path).absolute()
    manifest = read_manifest(folder)
    stored = Tokenizer.restore(checked_file(folder, manifest, "tokenizer.json"), manifest["tokenizer"])
    _ = stored.json  # read now, so that a later overwrite can't slip another tokenizer under this corpus
    chosen = chosen_tokenizer(stored, tokenizer, str(path))
    prefix = f"{folder}/{SHARDS}/"
    shards = [StoredShard(prefix + entry["name"], entry, manifest["token_dtype"]) for entry in manifest["shards"]]
    return Corpus(shards, chosen, digest=manifest["digest"], path=folder, manifest=manifest)


def chosen_tokenizer(stored: Tokenizer, given: Tokenizer | None, name: str) -> Tokenizer:
    if given is not None and not same_vocabulary(stored, given):
        own = "ml.open(url).tokenizer" if "://" in name else repr(name)
        raise OptionError(
            f"{name}: was built with another vocabulary than the given tokenizer's. Leave `tokenizer` out, "
            f"or give roles to the corpus's own: ml.Tokenizer({own}, mask=...)."
        )
    return stored if given is None else given


def checked_file(folder: Path, manifest: dict[str, Any], name: str) -> Path:
    """The path of a file that the manifest lists, checked. During a commit it may still be in the work folder."""
    for path in (folder / name, folder / WORK / name):
        with suppress(OSError):
            if file_checksum(path) == manifest["files"][name]:
                return path
    check_file(folder / name, manifest["files"][name])
    return folder / name


def check_file(path: Path, expected: str, remedy: str = REPAIR) -> None:
    try:
        found = file_checksum(path)
    except OSError as error:
        raise DataError(f"{path}: can't be read ({error.strerror}). {remedy}") from error
    if found != expected:
        raise DataError(f"{path}: does not match its checksum, so it was damaged or edited. {remedy}")


_DOCUMENTS_AT_ONCE = 1 << 18


def verify_corpus(path: str | os.PathLike[str], progress: Callable[[int, int], None] | None = None) -> dict[str, int]:
    """Check checksums, sizes, offsets and id ranges; the first fault is a DataError.

    Returns how many files, bytes, shards, documents, sentences and tokens were checked.
    `progress(tokens done, tokens in all)` is called after each shard.
    """
    corpus = open_corpus(path)
    folder, manifest = Path(path), corpus.manifest
    files = [folder / "manifest.json", *(checked_file(folder, manifest, name) for name in manifest["files"])]
    done = 0
    for shard in cast(list[StoredShard], corpus.shards):
        shard.check_files(shard.entry["files"])
        files += [Path(shard.name, name) for name in shard.entry["files"]]
        # Check a copy of the shard, so that its memory maps are released afterwards.
        _check_values(StoredShard(shard.name, shard.entry, shard.token_dtype), corpus.tokenizer.vocab_size)
        done += shard.num_tokens
        if progress:
            progress(done, corpus.num_tokens)
    size = sum(file.stat().st_size for file in files)
    return {"files": len(files), "bytes": size, "shards": len(corpus.shards), **manifest["counts"]}


def _check_values(shard: StoredShard, vocab_size: int) -> None:
    for name in shard.types:
        shard.array(name)
    for first in range(0, shard.num_documents, _DOCUMENTS_AT_ONCE):
        shard.offsets(first, min(first + _DOCUMENTS_AT_ONCE, shard.num_documents))
    highest = int(shard.tokens.max(initial=0))
    if highest >= vocab_size:
        raise DataError(f"{shard.name}: holds the id {highest:,}, but the vocabulary has {vocab_size:,}. {REPAIR}")
