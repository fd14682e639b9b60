"""A shard as a corpus stores it: a folder of `.npy` files, each checked as it is read."""

import math
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from maskloom.corpus.checksums import SUM_BYTES, TABLES, address_of_sums, token_sums
from maskloom.corpus.columns import Column
from maskloom.corpus.manifest import REPAIR, check_file
from maskloom.corpus.shard import Origin, Shard
from maskloom.errors import DataError
from maskloom.storage.files import map_file, parts_of
from maskloom.storage.remote.range_cache import RANGE_BYTES, range_checksums

HEADER_BYTES = 128
FILE, LINE, NUMBER, LABEL = range(4)
"""The columns of `origins`. FILE and LABEL are offsets into `labels`; -1 means none."""

_DOCUMENTS_AT_ONCE = 1 << 18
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

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_files": {}, "_checked": {}}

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
        values = array[first:end]
        if self.has_checksums and len(values):
            start = HEADER_BYTES + first * array.strides[0]
            self._check_ranges(name, start // RANGE_BYTES, (start + values.nbytes - 1) // RANGE_BYTES + 1)
        return values

    def _check_ranges(self, name: str, first: int, end: int) -> None:
        """Check these ranges of a file against their checksums. Each is checked only once per process."""
        data = self._files[name]
        if name not in self._checked:
            self._checked[name] = bytearray(-(-len(data) // RANGE_BYTES))
        checked = self._checked[name]
        for number in range(first, end):
            if not checked[number]:
                (found,) = range_checksums(data[number * RANGE_BYTES : (number + 1) * RANGE_BYTES].data)
                if found != self.array("checksums").item(self.first_ranges[name] + number):
                    raise DataError(
                        f"{self.name}/{name}.npy: does not match its checksums near byte {number * RANGE_BYTES:,}, so "
                        f"it or they are damaged. `maskloom verify` tells which. {REPAIR}"
                    )
                checked[number] = True

    def sums_address(self) -> int:
        return address_of_sums(self.array("token_sums"), self.tokens) if self.has_checksums else 0

    def make_tables(self) -> dict[str, bytes]:
        """The files of checksums, from the arrays as they are now."""
        checksums, sums = [], []
        for name in self.types:
            self.array(name)  # checks its size and header
            for part in parts_of(Path(self.name, f"{name}.npy")):
                checksums += range_checksums(part)
                if name == "tokens":
                    sums.append(token_sums(part))
        tables = zip(TABLES, (np.array(checksums, "<u8"), np.concatenate(sums)), strict=True)
        return {f"{name}.npy": npy_header(*self._type_of(name)) + table.tobytes() for name, table in tables}

    def check_files(self, names: Iterable[str]) -> None:
        """Check these whole files against the manifest's checksums."""
        for name in names:
            remedy = _MAKE_TABLES if name.removesuffix(".npy") in TABLES else REPAIR
            check_file(Path(self.name, name), self.entry["files"][name], remedy)

    def verify(self, vocab_size: int) -> list[int]:
        """Check every byte, offset and id. Returns the sizes of the files."""
        self.check_files(self.entry["files"])
        copy = StoredShard(self.name, self.entry, self.token_dtype)  # so that its maps are released afterwards
        for name in self.types:
            copy.array(name)
        for first in range(0, self.num_documents, _DOCUMENTS_AT_ONCE):
            copy.offsets(first, min(first + _DOCUMENTS_AT_ONCE, self.num_documents))
        highest = int(copy.tokens.max(initial=0))
        if highest >= vocab_size:
            raise DataError(f"{self.name}: holds the id {highest:,}, but the vocabulary has {vocab_size:,}. {REPAIR}")
        return [Path(self.name, name).stat().st_size for name in self.entry["files"]]

    @property
    def data_files(self) -> list[str]:
        """The shard's files except the checksum tables, which can be made again from them."""
        return [name for name in self.entry["files"] if name.removesuffix(".npy") not in TABLES]

    def origin(self, document: int) -> Origin:
        file, line, number, label = self.read("origins", document, document + 1)[0].tolist()
        identity = number if label < 0 <= number else self._label(label)
        return Origin(self._label(file), line if line >= 0 else None, identity)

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
            files = [self._label(offset) for offset in offsets[firsts].tolist()]
            numbers = {file: number for number, file in enumerate(dict.fromkeys(filter(None, files)))}
            codes = [float(numbers.get(file, np.nan)) for file in files]
            return Column("string", np.repeat(codes, np.diff(firsts, append=len(offsets))), list(numbers))
        values_file, strings_file = column_files(list(self.column_kinds).index(name))
        values = self.whole_file(values_file)[HEADER_BYTES:].view("<f8")
        return Column(self.column_kinds[name], values, msgspec.json.decode(self.whole_file(strings_file).data))

    def whole_file(self, name: str) -> np.ndarray:
        """uint8: all of a file, checked against the manifest."""
        self.check_files([name])
        return map_file(Path(self.name, name))

    def _label(self, offset: int) -> Any:
        if offset < 0:
            return None
        text, size = self.read("labels", offset, offset + 256).tobytes(), 256
        while b"\n" not in text and len(text) == size:
            size *= 16
            text = self.read("labels", offset, offset + size).tobytes()
        try:
            return msgspec.json.decode(text.partition(b"\n")[0], type=str | int)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise DataError(f"{self.name}: its origins or labels are damaged. {REPAIR}") from None
