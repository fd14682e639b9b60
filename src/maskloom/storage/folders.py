"""Writing a folder. New files are made in a `staging` folder, `synced` to disk, and only then moved into place."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from maskloom.errors import DataError
from maskloom.storage.files import remove, sync
from maskloom.storage.locks import LEASE


def names_in(folder: Path) -> set[str]:
    """The names in a folder, except a lock's lease and those that the operating system puts in an empty one."""
    return {name for name in os.listdir(folder) if not name.endswith(f"lock{LEASE}")} - {"lost+found", ".DS_Store"}


def not_ours(folder: object, names: set[str], kind: str) -> DataError:
    return DataError(
        f"{folder}: holds files that are not {kind}, such as {min(names)!r}, and those are never overwritten. "
        "Choose a new or empty folder."
    )


@contextmanager
def staging(work: Path) -> Iterator[Path]:
    """An empty folder to write in. It is removed afterwards, since it may be what filled the disk."""
    remove(work)
    work.mkdir(parents=True)
    try:
        yield work
    finally:
        remove(work)


def synced(work: Path) -> list[str]:
    """The names of all files under a folder, once they are safely on disk."""
    paths = sorted(path for path in work.rglob("*") if path.is_file())
    for path in paths:
        sync(path)
    return [path.relative_to(work).as_posix() for path in paths]


def move_files(work: Path, folder: Path, names: Iterable[str]) -> None:
    """In this order, and each by one rename, so that a reader or a kill meets only whole files."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(work / name, folder / name)
