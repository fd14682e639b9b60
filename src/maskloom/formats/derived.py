"""A cache of data computed from files, such as record offsets; and digests that sample large files."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from maskloom.errors import DataError, log
from maskloom.storage import cache
from maskloom.storage.files import atomic_path, map_file
from maskloom.storage.locks import locked

MIN_CACHED_BYTES = 1 << 22
"""A smaller file is scanned in milliseconds, so its results are not cached."""
WHOLE_DIGEST_BYTES = 1 << 26
WINDOW = 1 << 12
_VERSION = 1
_LOCK = "lock"

MakeBytes = Callable[[], Iterable[Any]]
"""Makes bytes or contiguous arrays, a few at a time."""


def content_digest(contents: Sequence[np.ndarray], salt: str = "") -> str:
    """A digest of every byte, up to 64 MiB in all. Beyond that, of each file's size and evenly spaced samples."""
    state = xxhash.xxh3_128(repr((salt, [len(data) for data in contents])).encode())
    whole, windows = sum(map(len, contents)) <= WHOLE_DIGEST_BYTES, max(8, 1024 // len(contents))
    for data in contents:
        if whole or len(data) <= windows * WINDOW:
            state.update(data.data)
            continue
        for window in range(windows):
            start = (len(data) - WINDOW) * window // (windows - 1)
            state.update(data[start : start + WINDOW].data)
    return state.hexdigest()


def stamp(path: Path) -> str:
    """A string that changes when the file does. Timestamps can be too coarse, so its first and last bytes count too."""
    data = map_file(path)
    ends = xxhash.xxh3_128_digest(data[:WINDOW].tobytes() + data[-WINDOW:].tobytes() + str(len(data)).encode())
    status = path.stat()
    return xxhash.xxh3_64_hexdigest(repr((_VERSION, status.st_mtime_ns, status.st_ctime_ns, ends)).encode())


def derived(path: Path, kind: str, make: MakeBytes, *, large: bool = False, depends: str = "") -> np.ndarray:
    """The bytes that `make` derives from a file and from what `depends` names, as a read-only uint8 array.

    Unless they are `large`, they stay in memory where the file is small or the cache can't be written.
    """
    folder = _folder(path) if large or path.stat().st_size >= MIN_CACHED_BYTES else None
    reason = "no cache folder can be written"
    if folder is not None:
        entry = folder / f"{kind}-{xxhash.xxh3_64_hexdigest((stamp(path) + depends).encode())}"
        try:
            with suppress(DataError):
                return _load(entry)
            with locked(folder / _LOCK):  # of eight ranks, one works and seven wait
                with suppress(DataError):
                    return _load(entry)
                log.info("%s: reading it once, to cache its %s", path, kind)
                return _store(entry, kind, make)
        except OSError as error:
            reason = f"{folder} can't be written ({error.strerror})"
    if large:
        raise DataError(f"{path}: must be decoded into a cache, but {reason}. Set MASKLOOM_CACHE to a roomy folder.")
    return np.frombuffer(b"".join(make()), np.uint8)


def forget(path: Path) -> None:
    """Drop all that was derived from a file. Processes that have it mapped are not disturbed."""
    folder = _folder(path)
    if folder is not None and folder.is_dir():
        with suppress(OSError), locked(folder / _LOCK):
            for entry in folder.glob("*-*"):
                entry.unlink()


def check_room(path: Path, size: int) -> None:
    folder = cache.cache_folder("records")
    if folder is not None and size > shutil.disk_usage(folder).free:
        raise DataError(f"{path}: decodes to {size:,} bytes, more than {folder} has room for. Set MASKLOOM_CACHE.")


def _folder(path: Path) -> Path | None:
    """A folder for each file, so that what was derived from an earlier version of it can be dropped."""
    return cache.entry_path("records", os.path.realpath(path))


def _seal(entry: Path, content: np.ndarray) -> bytes:
    """An entry's checksum. It uses `content_digest`, since entries can be too large to read whole at every start."""
    return cache.seal(entry, content_digest([content]).encode())


def _load(entry: Path) -> np.ndarray:
    data = map_file(entry)
    content = data[: -cache.SEAL_BYTES]
    if data[-cache.SEAL_BYTES :].tobytes() != _seal(entry, content):
        raise DataError(f"{entry}: is damaged.")
    return content


def _store(entry: Path, kind: str, make: MakeBytes) -> np.ndarray:
    for stale in [*entry.parent.glob(f"{kind}-*"), *entry.parent.glob(f".{kind}-*")]:
        with suppress(FileNotFoundError):
            # Where locks don't work, a temporary file that is under a minute old may still be in use.
            if not stale.name.startswith(f".{entry.name}") or time.time() - stale.stat().st_mtime > 60:
                stale.unlink()
    with atomic_path(entry) as temporary, open(temporary, "wb") as file:
        file.writelines(make())
        file.flush()
        data = map_file(temporary)
        file.write(_seal(entry, data))
        file.flush()
        os.fsync(file.fileno())
    return data
