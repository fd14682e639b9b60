"""Columns that are added to a finished corpus. They are files in its shards that no digest covers."""

import numbers
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from maskloom.corpus.columns import Column, join_columns, kind_of
from maskloom.corpus.manifest import MANIFEST, SHARDS, WORK, read_manifest, seal
from maskloom.corpus.numbering import StoredDocuments
from maskloom.corpus.stored_shard import HEADER_BYTES, StoredShard, npy_header
from maskloom.errors import DataError, OptionError
from maskloom.storage.files import checksum, remove, write_file
from maskloom.storage.locks import locked

ADDED = "added-"
"""Starts the name of such a file."""
SCAN = "scan."
"""Starts the name of a scan's column."""


class AddedColumns:
    """Those of some shards. A corpus and its views share one, and so read each column once."""

    def __init__(self, stored: StoredDocuments) -> None:
        self._stored = stored
        self._records: list[dict[str, Any]] = [
            shard.entry.get("added", {}) if isinstance(shard, StoredShard) else {} for shard in stored.shards
        ]
        self.names = sorted(set().union(*self._records))
        self._columns: dict[str, Column] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return AddedColumns, (self._stored,)

    def _has_values(self, name: str) -> list[bool]:
        return [name in own and own[name]["corpus"] in (None, self._stored.digest) for own in self._records]

    def is_stale(self, name: str) -> bool:
        """Whether documents have joined these since the column was added."""
        return not all(self._has_values(name))

    def read(self, name: str, documents: np.ndarray | slice) -> Column:
        """For these stored numbers, all of which must have been there when the column was added."""
        has_values = self._has_values(name)
        is_old = np.repeat(has_values, np.diff(self._stored.firsts))
        if not is_old[documents].all():
            raise OptionError(
                f"the column {name!r} is stale, as documents were appended or merged. {_renew(name, is_old)}"
            )
        if name not in self._columns:
            parts = self._stored.each(partial(self._read, name), list(enumerate(has_values)))
            self._columns[name] = join_columns(name, parts)
        return self._columns[name].take(documents)

    def _read(self, name: str, place: tuple[int, bool]) -> Column:
        number, has_values = place
        shard = cast(StoredShard, self._stored.shards[number])
        if not has_values:
            return Column(None, np.full(shard.num_documents, np.nan), [])
        record = self._records[number][name]
        try:
            values, *strings = map(shard.whole_file, record["files"])
        except DataError as error:
            raise DataError(
                f"{shard.name}: its column {name!r} is damaged, or was replaced. Open the corpus again. If that does "
                "not help, make the column again, with `maskloom scan` or add_column."
            ) from error
        meanings = msgspec.json.decode(strings[0].data) if strings else []
        return Column(record["kind"], values[HEADER_BYTES:].view("<f8"), meanings)


def _renew(name: str, is_old: np.ndarray) -> str:
    if name.startswith(SCAN):
        return "Run `maskloom scan` on the whole corpus, with any --against. Merge several folders into one first."
    first = int(is_old.argmax())
    count = int(np.append(is_old[first:], False).argmin())
    return (
        f"Give all documents a value with add_column. {is_old.sum():,} have one already, and a view of those reads "
        f"it: corpus.select(range({first}, {first + count})).column({name!r})."
    )


def column_of(name: str, given: ArrayLike, count: int) -> Column:
    """The user's values for `count` documents. None and NaN are missing ones."""
    if isinstance(given, np.ma.MaskedArray | Iterator):
        given = given.tolist() if isinstance(given, np.ma.MaskedArray) else list(given)
    values = np.asarray(given, None if hasattr(given, "__array__") else object)
    if values.shape != (count,):
        raise OptionError(f"{name!r} got values of shape {values.shape} for {count:,} documents. Give one for each.")
    if values.dtype == np.float32:  # as it prints, so that its 0.7 meets a limit of 0.7
        return Column("number", np.fromiter(map(float, map(str, values)), np.float64, count), [])
    if values.dtype.kind in "bf":
        return Column("boolean" if values.dtype == bool else "number", values.astype(np.float64), [])
    present = [value for value in values.tolist() if value is not None and not _is_nan(value)]
    kinds = {kind_of(value) for value in present}
    if len(kinds) != 1 or None in kinds:
        types = sorted({type(value).__name__ for value in present}) or ["None"]
        raise OptionError(f"{name!r} got {' and '.join(types)}. A column holds numbers, booleans or strings.")
    if kinds == {"string"}:
        codes = {string: code for code, string in enumerate(dict.fromkeys(present))}
        return Column("string", np.array([codes.get(value, np.nan) for value in values.tolist()], float), list(codes))
    if any(isinstance(value, numbers.Integral) and abs(int(value)) > 2**53 for value in present):
        raise OptionError(f"{name!r} has whole numbers past 2^53, which a column would round. Give them as strings.")
    return Column(kinds.pop(), values.astype(np.float64), [])


def _is_nan(value: object) -> bool:
    return isinstance(value, numbers.Real) and value != value


def write_columns(
    folder: Path,
    digest: str,
    columns: Mapping[str, Column],
    scanned: Mapping[str, Any] | None = None,
    dropped: Collection[str] = (),
) -> dict[str, Any]:
    """Add these to the corpus with this digest, all in the one step that replaces its manifest, which is returned.

    `scanned` is what a scan notes of its columns. Those hold only for this very corpus, and not for a shard of it.
    """
    with adding_columns(folder, WORK):
        manifest = read_manifest(folder)
        if manifest["digest"] != digest:
            raise DataError(f"{folder}: has changed since it was opened, so no column was added. Open it again.")
        end = 0
        for entry in manifest["shards"]:
            first, end = end, end + entry["documents"]
            added = {name: record for name, record in entry.get("added", {}).items() if name not in dropped}
            for name, column in columns.items():
                files = _write(folder / SHARDS / entry["name"], column.take(slice(first, end)))
                entry["files"] |= files
                added[name] = {"kind": column.kind, "files": list(files), "corpus": digest if scanned else None}
            used = {file for record in added.values() for file in record["files"]}
            unused = {file for file in entry["files"] if file.startswith(ADDED)} - used
            entry["files"] = {file: value for file, value in entry["files"].items() if file not in unused}
            entry["added"] = added
        manifest["scanned"] = {**manifest.get("scanned", {}), **(scanned or {})}
        write_file(folder / MANIFEST, seal(manifest))
        for entry in manifest["shards"]:
            for path in (folder / SHARDS / entry["name"]).glob(f"*{ADDED}*"):
                if path.name not in entry["files"]:
                    remove(path)
    return read_manifest(folder)


def remote_is_read_only() -> OptionError:
    return OptionError(
        "a corpus at a URL can't be scanned or given columns, though those that it has can be read. Do that to a copy "
        "on a disk, and upload the copy, with manifest.json last."
    )


@contextmanager
def adding_columns(folder: Path, work: str) -> Iterator[None]:
    """Hold the lock in the corpus's folder `work`, which goes afterwards if it is empty."""
    try:
        with locked(folder / work / "lock"):
            yield
    except OSError as error:
        raise DataError(
            f"{error.filename or folder}: can't be written ({error.strerror}), and columns are stored in their corpus. "
            f"Put that right, or work on a copy: maskloom merge {folder} -o NEW"
        ) from error
    finally:
        with suppress(OSError):
            (folder / work).rmdir()


def _write(shard: Path, column: Column) -> dict[str, str]:
    """Files are named by content, so that a reader of an earlier manifest never gets other values."""
    values = column.values.astype("<f8")
    contents = {"npy": npy_header(values.dtype, values.shape) + values.tobytes()}
    if column.kind == "string":
        contents["json"] = msgspec.json.encode(column.strings)
    files = {}
    for suffix, content in contents.items():
        name = f"{ADDED}{checksum(content)[:16]}.{suffix}"
        write_file(shard / name, content)
        files[name] = checksum(content)
    return files
