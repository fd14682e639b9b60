"""The output folder: whose it is, who may write to it, and the one moment at which it becomes a corpus."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from maskloom.corpus.manifest import MANIFEST, SHARDS, WORK, has_manifest, read_manifest, seal
from maskloom.errors import DataError
from maskloom.storage.files import checksum, names_in, not_ours, output_path, remove, write_file
from maskloom.storage.locks import locked

_LOCK, _COMMITTING = "lock", "committing"
_OUR_SHARD = re.compile(r"[0-9]{5,}-[0-9a-f]{12}")
_OUR_FILE = re.compile(r"skipped-[0-9a-f]{12}\.jsonl|\..*\.[0-9a-f]{12}\.tmp")


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"{error.filename or folder}: can't be written ({error.strerror or error}). "
            "Put that right and rerun the same command: finished work is kept."
        ) from error


def output_folder(output: Any) -> Path:
    """The absolute path of a folder that is new, empty or ours."""
    folder = output_path(output)
    try:
        names = names_in(folder)
    except FileNotFoundError:
        return folder
    except OSError as error:
        raise DataError(f"{output}: can't hold a corpus ({error.strerror}). Choose a new or empty folder.") from error
    if names and WORK not in names and not has_manifest(folder):
        raise not_ours(output, names, "a corpus")
    return folder


def existing_manifest(folder: Path, overwrite: bool) -> dict[str, Any] | None:
    try:
        return read_manifest(folder) if (folder / MANIFEST).exists() else None
    except DataError:
        if overwrite:
            return None
        raise


@contextmanager
def holding(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Be the folder's only writer. Folders that were made only for the lock go with it."""
    is_new = not folder.exists()
    try:
        with ExitStack() as stack:
            with writing(folder):
                stack.enter_context(locked(folder / WORK / _LOCK, wait=wait))
            yield
    finally:
        with suppress(OSError):
            (folder / WORK).rmdir()
            if is_new:
                folder.rmdir()


def commit(folder: Path, manifest: dict[str, Any], files: dict[str, bytes]) -> None:
    """Turn the folder into the corpus of `manifest`, whose shards are in place. Needs the lock."""
    text = seal(manifest)
    with writing(folder):
        # All are written before any is moved, so that a full disk leaves the old corpus as it was.
        staged = {**files, MANIFEST: text}
        for name, data in staged.items():
            write_file(folder / WORK / name, data)
        write_file(folder / WORK / _COMMITTING, checksum(text).encode())
        for name in staged:
            os.replace(folder / WORK / name, folder / name)
    _sweep(folder, manifest)


def sweep_after_crash(folder: Path) -> None:
    """Finish the tidying of a build that was killed just after it committed. Unfinished work stays."""
    if (folder / WORK).exists():
        with suppress(OSError, DataError), holding(folder, wait=False):
            if (folder / WORK / _COMMITTING).read_text() == checksum((folder / MANIFEST).read_bytes()):
                _sweep(folder, read_manifest(folder))


def _sweep(folder: Path, manifest: dict[str, Any]) -> None:
    current = {*manifest["files"], *(shard["name"] for shard in manifest["shards"])}
    stale = [path for path in (folder / SHARDS).iterdir() if _OUR_SHARD.fullmatch(path.name)]
    stale += [path for path in folder.iterdir() if _OUR_FILE.fullmatch(path.name)]
    work = [path for path in (folder / WORK).iterdir() if path.name not in (_LOCK, _COMMITTING)]
    for path in [*(path for path in stale if path.name not in current), *work, folder / WORK / _COMMITTING]:
        remove(path)
