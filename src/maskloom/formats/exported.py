"""An export's folder. `export.json` lists its files and checksums, and the facts that the formats can't store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from maskloom.corpus.checksums import SUM_BYTES, token_sums
from maskloom.corpus.manifest import PLAIN_NAME, seal
from maskloom.errors import DataError
from maskloom.formats.derived import derived
from maskloom.storage import folders
from maskloom.storage.files import Checksummed, file_checksum, map_file, parts_of
from maskloom.storage.locks import locked

AGAIN = "Copy the export again, or export again."
EXPORT_MANIFEST, TOKENIZER, EXPORT_WORK = "export.json", "tokenizer.json", ".exporting"
SUMS = "export.sums"
"""uint32: a sum for every 512 bytes of each file that is read in place. Its `first_sum` says where they start."""
_IN_PLACE = (".bin", ".npy", ".tfrecord", ".json")
_JOURNAL = ".replacing"
"""While an export replaces an earlier one, this file lists the files of both."""
_LOCK = ".export-lock"
_KIND = "maskloom-export"
_VERSION = 1

ExportManifest = dict[str, Any]


@dataclass(frozen=True)
class ExportedFile:
    """A file, and what its export's manifest says of it."""

    path: Path
    bytes: int
    checksum: str
    first_sum: int | None = None
    """Where its sums start in `SUMS`, if they are there."""

    def check_size(self, size: int) -> None:
        if size != self.bytes:
            raise DataError(f"{self.path}: has {size:,} bytes, but was exported with {self.bytes:,}. {AGAIN}")

    def check_whole(self, found: str | None = None) -> None:
        if (found or file_checksum(self.path)) != self.checksum:
            raise DataError(f"{self.path}: does not match the checksum from its export, so it is damaged. {AGAIN}")

    def sums(self, data: np.ndarray) -> np.ndarray:
        """The sums of `data`, which is this file's map.

        Where the export has none, the file is checked whole, once on each machine, and its sums go in the cache.
        """
        self.check_size(len(data))
        if self.first_sum is not None:
            size = 4 * -(-self.bytes // SUM_BYTES)
            with suppress(DataError):
                stored = map_file(self.path.with_name(SUMS))[4 * self.first_sum :][:size]
                if len(stored) == size:
                    return stored
        return derived(self.path, "sums", self._checked_sums, depends=self.checksum)

    def _checked_sums(self) -> Iterator[np.ndarray]:
        parts = Checksummed(parts_of(self.path))
        yield from map(token_sums, parts)
        self.check_whole(parts.checksum())


def read_export(folder: Path) -> ExportManifest | None:
    """The manifest, or None where the folder is not an export."""
    if os.path.exists(folder / _JOURNAL):
        raise DataError(f"{folder}: an export into it is finishing, or was stopped just then. Run the export again.")
    return _read_manifest(folder)


def _read_manifest(folder: Path) -> ExportManifest | None:
    path = folder / EXPORT_MANIFEST
    try:
        with open(path, "rb") as file:
            text = file.read(200)
            if f'"{_KIND}"'.encode() not in text:
                return None
            text += file.read()
    except OSError:
        return None
    with suppress(msgspec.DecodeError, UnicodeError):
        manifest = msgspec.json.decode(text, type=dict)
        if seal(manifest) == text and all(map(PLAIN_NAME.fullmatch, [*manifest["files"], *manifest["data"]])):
            if manifest["version"] != _VERSION:
                raise DataError(f"{path}: has version {manifest['version']}, which is newer. Upgrade maskloom.")
            return manifest
    raise DataError(f"{path}: does not match its own checksum. Copy it again, or delete the folder and export again.")


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty folder to write in. Until `commit_export`, an earlier export stays as it was."""
    is_new = not folder.exists()
    try:
        with locked(folder / _LOCK):
            others = folders.names_in(folder) - {EXPORT_WORK, _JOURNAL, _LOCK}
            if others and not _our_files(folder):
                raise folders.not_ours(folder, others, "an export")
            with folders.staging(folder / EXPORT_WORK) as work:
                yield work
    except OSError as error:
        raise DataError(f"{folder}: can't be written ({error.strerror or error}). Choose another folder.") from error
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()


def commit_export(folder: Path, facts: dict[str, Any]) -> ExportManifest:
    """Replace the earlier export's files by the staged ones; any others are left alone. Returns the manifest."""
    work, ours = folder / EXPORT_WORK, _our_files(folder)
    entries = _describe(work, facts["data"])
    manifest, names = {"kind": _KIND, "version": _VERSION, **facts, "files": entries}, [*entries, EXPORT_MANIFEST]
    if taken := [name for name in names if name not in ours and os.path.lexists(folder / name)]:
        raise DataError(f"{folder / taken[0]}: is not from an export, and is never overwritten. Move it away.")
    (work / EXPORT_MANIFEST).write_bytes(seal(manifest))
    (work / _JOURNAL).write_text("\n".join(sorted(ours.union(names))))
    folders.synced(work)
    folders.move_files(work, folder, [_JOURNAL])
    for name in ours:
        (folder / name).unlink(missing_ok=True)
    folders.move_files(work, folder, names)
    (folder / _JOURNAL).unlink()
    return manifest


def _describe(work: Path, data: list[str]) -> dict[str, dict[str, int | str]]:
    """Write the sums of the staged data, and return the manifest's entry for each file."""
    entries: dict[str, dict[str, int | str]] = {}
    for name in data:
        path = work / name.replace(".idx", ".bin")
        if path.suffix in _IN_PLACE:
            with open(work / SUMS, "ab") as sums:
                first, parts = sums.tell() // 4, Checksummed(parts_of(path))
                sums.writelines(token_sums(part).data for part in parts)
            entries[path.name] = {"bytes": path.stat().st_size, "checksum": parts.checksum(), "first_sum": first}
    return {
        path.name: entries.get(path.name) or {"bytes": path.stat().st_size, "checksum": file_checksum(path)}
        for path in sorted(work.iterdir())
    }


def _our_files(folder: Path) -> set[str]:
    with suppress(FileNotFoundError):
        return set(filter(PLAIN_NAME.fullmatch, (folder / _JOURNAL).read_text(errors="replace").split("\n")))
    manifest = _read_manifest(folder)
    return {*manifest["files"], EXPORT_MANIFEST} if manifest else set()
