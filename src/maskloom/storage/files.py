"""Local files: memory maps, atomic writes and checksums."""

import ctypes
import mmap
import os
import re
import secrets
import shutil
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

from maskloom.errors import DataError, OptionError


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`. It is renamed to `path` if the block succeeds, and removed if not."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(6)}.tmp")
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def natural_key(path: object) -> list[tuple[int, str] | str]:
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


def output_path(output: str | os.PathLike[str]) -> Path:
    if not isinstance(output, str | os.PathLike) or not os.fspath(output) or "://" in os.fspath(output):
        raise OptionError(f"output={output!r} must be the path of a folder on a mounted file system.")
    return Path(os.path.abspath(os.path.expanduser(output)))


def checksum(data: bytes | bytearray | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


class Checksummed:
    """A file's parts, hashed as they go by, so that a file that must be checked too is read only once."""

    def __init__(self, parts: Iterable[bytes]) -> None:
        self._parts, self._state = iter(parts), xxhash.xxh3_128()

    def __iter__(self) -> Iterator[bytes]:
        for part in self._parts:
            self._state.update(part)
            yield part

    def checksum(self) -> str:
        """Of all the parts. It reads any that are left."""
        for part in self._parts:
            self._state.update(part)
        return self._state.hexdigest()


def parts_of(path: Path) -> Iterator[bytes]:
    """A file in parts of 256 KiB. Read through a map, all of it would stay in memory."""
    with open(path, "rb") as file:
        while part := file.read(1 << 18):
            yield part


def file_checksum(path: Path) -> str:
    return Checksummed(parts_of(path)).checksum()


def sync(path: Path) -> None:
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def write_file(path: Path, data: bytes) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(data)
        sync(temporary)


def remove(path: Path) -> None:
    if not path.is_dir():
        with suppress(OSError):
            path.unlink()
    for _ in range(3):  # a task of a killed build may still be adding its file
        shutil.rmtree(path, ignore_errors=True)
