"""What every store needs from the file system: a cache folder, atomic writes and memory maps."""

import ctypes
import mmap
import os
import re
import secrets
import stat
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from maskloom.errors import DataError


def cache_folder(name: str) -> Path | None:
    """A writable folder for files that can be made again, or None where there is none."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    with suppress(OSError):
        return _writable(Path(os.environ.get("MASKLOOM_CACHE") or Path(home, "maskloom"), name))
    with suppress(OSError, AttributeError):
        # Compiled kernels are loaded from here, so nobody else may be able to write to it.
        fallback = Path(tempfile.gettempdir(), f"maskloom-{os.getuid()}")
        fallback.mkdir(mode=0o700, exist_ok=True)
        status = fallback.lstat()
        if status.st_uid == os.getuid() and stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o022:
            return _writable(fallback / name)
    return None


def _writable(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(folder)
    return folder


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A temporary name beside `path` that becomes `path` if the block ends well, and vanishes if not."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(6)}.tmp")
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def natural_key(path: object) -> list[Any]:
    """Sorts `part-2` before `part-10`."""
    parts = re.split(r"([0-9]+)", str(path))
    return [(int(part), part) if index % 2 else part for index, part in enumerate(parts)]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


class _Mapping:
    """Unmaps its pages when the last array that views them is gone."""

    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, True), "version": 3}
        # Not at exit: a prefetch thread may still be reading.
        weakref.finalize(self, _libc().munmap, address, size).atexit = False


def map_file(path: Path) -> np.ndarray:
    """A file's bytes as a read-only uint8 array. Unlike `np.memmap`, it keeps no descriptor open."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size == 0:
                return np.frombuffer(b"", np.uint8)
            if sys.platform == "win32":
                return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
            return np.asarray(_Mapping(file.fileno(), size))
    except OSError as error:
        raise DataError(f"{path}: can't be read ({error.strerror}). Check the path and its permissions.") from error
