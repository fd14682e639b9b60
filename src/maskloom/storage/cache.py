"""The cache: bytes that are slow to make and can be made again. A full, damaged or missing cache costs only time.

An entry is one file, `<kind>/<hash of the key>`. It appears whole or not at all, and ends in a checksum of its key and
content, so one that is damaged or misplaced is never used.
"""

import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs
import xxhash

from maskloom.storage.files import atomic_path, checksum

SEAL_BYTES = 16


def cache_folder(kind: str) -> Path | None:
    """A writable folder for files that can be made again, or None where there is none."""
    with suppress(OSError):
        return _writable(Path(os.environ.get("MASKLOOM_CACHE") or platformdirs.user_cache_dir("maskloom"), kind))
    with suppress(OSError, AttributeError):
        # Compiled kernels are loaded from here, so nobody else may be able to write to it.
        fallback = Path(tempfile.gettempdir(), f"maskloom-{os.getuid()}")
        fallback.mkdir(mode=0o700, exist_ok=True)
        status = fallback.lstat()
        if status.st_uid == os.getuid() and stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o022:
            return _writable(fallback / kind)
    return None


def _writable(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(folder)
    return folder


def entry_name(key: object) -> str:
    """The file name for `key`, which must be plain values that cover everything the content depends on."""
    return checksum(ascii(key).encode())


def entry_path(kind: str, key: object) -> Path | None:
    folder = cache_folder(kind)
    return folder and folder / entry_name(key)


def load(kind: str, key: object) -> bytes | None:
    if (path := entry_path(kind, key)) is not None:
        with suppress(OSError):
            return unsealed(path, path.read_bytes())
    return None


def store(kind: str, key: object, content: bytes) -> None:
    if (path := entry_path(kind, key)) is not None:
        with suppress(OSError), atomic_path(path) as temporary:
            temporary.write_bytes(content + seal(path, content))


def cached(kind: str, key: object, make: Callable[[], bytes]) -> bytes:
    content = load(kind, key)
    if content is None:
        content = make()
        store(kind, key, content)
    return content


def seal(path: Path, content: bytes) -> bytes:
    """The checksum at the end of an entry. It covers the content and the file's name."""
    return xxhash.xxh3_128_digest(content, xxhash.xxh3_64_intdigest(os.fsencode(path.name)))


def unsealed(path: Path, stored: bytes) -> bytes | None:
    content = stored[:-SEAL_BYTES]
    return content if stored[-SEAL_BYTES:] == seal(path, content) else None


def source_digest() -> str:
    """A hash of all the package's source, for cache keys: a change to any file may change what is cached."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return checksum(b"\0".join(path.read_bytes() for path in paths))


SOURCE_DIGEST = source_digest()
