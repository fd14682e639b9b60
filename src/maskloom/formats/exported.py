"""An export's folder. `export.json` lists its files and checksums, and the facts that the formats can't store."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash

from maskloom.corpus.checksums import token_sums
from maskloom.corpus.manifest import PLAIN_NAME, seal
from maskloom.errors import DataError
from maskloom.storage.files import file_checksum
from maskloom.storage.folders import names_in, not_ours
from maskloom.storage.locks import locked

EXPORT_MANIFEST, TOKENIZER, EXPORT_WORK = "export.json", "tokenizer.json", ".exporting"
SUMS = "export.sums"
"""uint32: a sum for every 512 bytes of each file that is read in place. Its `first_sum` says where they start."""
_IN_PLACE = (".bin", ".npy", ".tfrecord", ".json")
_JOURNAL = ".replacing"
"""While an export replaces an earlier one, this file lists the files of both."""
_LOCK = ".export-lock"
_KIND = "maskloom-export"
_VERSION = 1


def read_export(folder: Path) -> dict[str, Any] | None:
    """The manifest, or None where the folder is not an export."""
    if os.path.exists(folder / _JOURNAL):
        raise DataError(f"{folder}: an export into it is finishing, or was stopped just then. Run the export again.")
    return _read_manifest(folder)


def _read_manifest(folder: Path) -> dict[str, Any] | None:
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
            others = names_in(folder) - {EXPORT_WORK, _JOURNAL, _LOCK}
            if others and not _our_files(folder):
                raise not_ours(folder, others, "an export")
            shutil.rmtree(folder / EXPORT_WORK, ignore_errors=True)
            (folder / EXPORT_WORK).mkdir(parents=True)
            try:
                yield folder / EXPORT_WORK
            finally:
                shutil.rmtree(folder / EXPORT_WORK, ignore_errors=True)
    except OSError as error:
        raise DataError(f"{folder}: can't be written ({error.strerror or error}). Choose another folder.") from error
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()


def commit_export(folder: Path, facts: dict[str, Any]) -> dict[str, Any]:
    """Replace the earlier export's files by the staged ones; any others are left alone. Returns the manifest."""
    work, ours = folder / EXPORT_WORK, _our_files(folder)
    files = _describe(work, facts["data"])
    manifest, names = {"kind": _KIND, "version": _VERSION, **facts, "files": files}, [*files, EXPORT_MANIFEST]
    if taken := [name for name in names if name not in ours and os.path.lexists(folder / name)]:
        raise DataError(f"{folder / taken[0]}: is not from an export, and is never overwritten. Move it away.")
    (work / EXPORT_MANIFEST).write_bytes(seal(manifest))
    (work / _JOURNAL).write_text("\n".join(sorted(ours.union(names))))
    for name in (*names, _JOURNAL):
        with open(work / name, "rb+") as file:
            os.fsync(file.fileno())
    os.replace(work / _JOURNAL, folder / _JOURNAL)
    for name in ours:
        (folder / name).unlink(missing_ok=True)
    for name in names:
        os.replace(work / name, folder / name)
    (folder / _JOURNAL).unlink()
    return manifest


def _describe(work: Path, data: list[str]) -> dict[str, dict[str, int | str]]:
    """Write the sums of the staged data, and return the manifest's entry for each file."""
    files: dict[str, dict[str, int | str]] = {}
    for name in data:
        path = work / name.replace(".idx", ".bin")
        if path.suffix in _IN_PLACE:
            with open(work / SUMS, "ab") as sums:
                first, whole = sums.tell() // 4, xxhash.xxh3_128()
                sums.writelines(part.data for part in read_sums(path, whole))
            files[path.name] = {"bytes": path.stat().st_size, "checksum": whole.hexdigest(), "first_sum": first}
    return {
        path.name: files.get(path.name) or {"bytes": path.stat().st_size, "checksum": file_checksum(path)}
        for path in sorted(work.iterdir())
    }


def read_sums(path: Path, whole: xxhash.xxh3_128) -> Iterator[np.ndarray]:
    """A file's sums, some at a time. Its bytes also go to `whole`, so that it is read only once."""
    with open(path, "rb") as file:
        while data := file.read(1 << 20):
            whole.update(data)
            yield token_sums(data)


def _our_files(folder: Path) -> set[str]:
    with suppress(FileNotFoundError):
        return set(filter(PLAIN_NAME.fullmatch, (folder / _JOURNAL).read_text(errors="replace").split("\n")))
    manifest = _read_manifest(folder)
    return {*manifest["files"], EXPORT_MANIFEST} if manifest else set()
