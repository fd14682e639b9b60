"""The output folder: whose it is, who may write to it, and the one moment at which it becomes a corpus."""

import errno
import fcntl
import logging
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from maskloom.corpus.manifest import MANIFEST, SHARDS, WORK, checksum, has_manifest, read_manifest, seal
from maskloom.corpus.ownership import names_in, not_ours, output_path
from maskloom.corpus.writer import write_file
from maskloom.errors import DataError, DataWarning

log = logging.getLogger("maskloom")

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
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """The lock dies with its process. Without `wait`, a held lock is a BlockingIOError."""
    path, is_new = folder / WORK / _LOCK, not folder.exists()
    while (descriptor := _try_lock(path, wait)) is None:
        pass
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
            path.parent.rmdir()
            if is_new:
                folder.rmdir()
        os.close(descriptor)


def _try_lock(path: Path, wait: bool) -> int | None:
    """None if the last holder removed the file while we were on our way to it."""
    with writing(path.parent):
        descriptor = _create(path)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise
            log.info("waiting for another build of %s", path.parent.parent)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            warnings.warn(f"{path}: this file system has no locks. Run one build at a time.", DataWarning, stacklevel=2)
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return os.dup(descriptor)
        return None
    finally:
        os.close(descriptor)


def _create(path: Path) -> int:
    attempts = 20
    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except (FileNotFoundError, FileExistsError):
            # Another build that is leaving can remove the folder between these two steps.
            if not (attempts := attempts - 1):
                raise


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
        with suppress(OSError, DataError), locked(folder, wait=False):
            if (folder / WORK / _COMMITTING).read_text() == checksum((folder / MANIFEST).read_bytes()):
                _sweep(folder, read_manifest(folder))


def _sweep(folder: Path, manifest: dict[str, Any]) -> None:
    current = {*manifest["files"], *(shard["name"] for shard in manifest["shards"])}
    stale = [path for path in (folder / SHARDS).iterdir() if _OUR_SHARD.fullmatch(path.name)]
    stale += [path for path in folder.iterdir() if _OUR_FILE.fullmatch(path.name)]
    work = [path for path in (folder / WORK).iterdir() if path.name not in (_LOCK, _COMMITTING)]
    for path in [*(path for path in stale if path.name not in current), *work, folder / WORK / _COMMITTING]:
        remove(path)


def remove(path: Path) -> None:
    if not path.is_dir():
        with suppress(OSError):
            path.unlink()
    for _ in range(3):  # a task of a killed build may still be adding its file
        shutil.rmtree(path, ignore_errors=True)
