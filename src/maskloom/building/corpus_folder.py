"""The output folder: checking that it is ours, locking it, and the commit that turns it into a corpus."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from maskloom.corpus.manifest import MANIFEST, SHARDS, WORK, has_manifest, read_manifest, seal
from maskloom.errors import DataError
from maskloom.storage.files import checksum, file_checksum, output_path, remove, write_file
from maskloom.storage.folders import move_files, names_in, not_ours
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
    """Hold the folder's write lock. First finishes any commit that was interrupted."""
    is_new = not folder.exists()
    try:
        with ExitStack() as stack:
            with writing(folder):
                stack.enter_context(locked(folder / WORK / _LOCK, wait=wait))
                _finish_commit(folder)
            yield
    finally:
        with suppress(OSError):
            # Beside shards that have no manifest yet, the work folder stays: it tells a rerun that they are ours.
            if (folder / MANIFEST).exists() or names_in(folder) == {WORK}:
                (folder / WORK).rmdir()
            if is_new:
                folder.rmdir()


def commit(
    folder: Path, manifest: dict[str, Any], files: dict[str, bytes], tidy: Callable[[], None] | None = None
) -> None:
    """Turn the folder into the corpus of `manifest`, whose shards are in place. Needs the lock.

    Moving the manifest is the one step that does it. Files that the old corpus needs, such as its tokenizer, are
    replaced only afterwards, and until then readers find the new ones in the work folder. `tidy` may then remove
    some of the work, before this process removes the rest.
    """
    text = seal(manifest)
    with writing(folder):
        # All are written before any is moved, so that a full disk leaves the old corpus as it was.
        for name, data in {**files, MANIFEST: text, _COMMITTING: checksum(text).encode()}.items():
            write_file(folder / WORK / name, data)
        move_files(folder / WORK, folder, [*(name for name in files if not (folder / name).exists()), MANIFEST])
        if tidy:
            tidy()
        _finish_commit(folder)


def _finish_commit(folder: Path) -> None:
    work = folder / WORK
    if not ((work / _COMMITTING).exists() and (folder / MANIFEST).exists()):
        return
    if (work / _COMMITTING).read_bytes() != checksum((folder / MANIFEST).read_bytes()).encode():
        return
    manifest = read_manifest(folder)
    left = [name for name in manifest["files"] if (work / name).exists()]
    move_files(work, folder, [name for name in left if file_checksum(work / name) == manifest["files"][name]])

    current = {*manifest["files"], *(shard["name"] for shard in manifest["shards"])}
    stale = [path for path in (folder / SHARDS).iterdir() if _OUR_SHARD.fullmatch(path.name)]
    stale += [path for path in folder.iterdir() if _OUR_FILE.fullmatch(path.name)]
    scraps = [path for path in work.iterdir() if path.stem not in (_LOCK, _COMMITTING)]
    for path in [*(path for path in stale if path.name not in current), *scraps, work / _COMMITTING]:
        remove(path)
