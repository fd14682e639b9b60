"""Ranges of remote files on the local disk, shared by a machine's processes.

One file of a fixed size is divided into slots, so the cache can't pass its limit. A full cache reuses the slots that
were read longest ago. Writers take a lock, and readers take none: a slot's stamp changes before its content does, so a
reader copies what it needs, and then sees whether the stamp is still the same. A killed writer leaves one empty slot.
"""

import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

from maskloom.errors import DataError, OptionError, check_count
from maskloom.storage import cache as small_files
from maskloom.storage.files import atomic_path, checksum, map_file
from maskloom.storage.locks import locked

RANGE_SHIFT = 16
RANGE_BYTES = 1 << RANGE_SHIFT
DEFAULT_LIMIT = "20GB"
SLOT = np.dtype([("key", "u8"), ("stamp", "i8"), ("used", "i8"), ("size", "i8")])
SLOT_BITS = 30
SLOT_MASK = (1 << SLOT_BITS) - 1
"""A stamp's lower bits are its slot's number. Slot 0 is never used, so 0 stands for none."""

_BUCKET = 16
"""The index is a hash table with a bucket of this many entries for every four slots, so hardly any overflows."""
_TABLE_BYTES = SLOT.itemsize + _BUCKET


def checked_limit(limit: int | str) -> int:
    count = str(limit).upper().removesuffix("B")
    with suppress(ValueError):
        size = check_count("cache_limit", count.removesuffix("I"))
        if count.endswith("I"):  # as in GiB
            power = "KMGT".index(count[-2]) + 1
            size = size * 1024**power // 1000**power
        if 10**6 <= size <= 64 * 10**12:
            return size
    raise OptionError(f'cache_limit={limit!r} must be a size from "1MB" to "64TB", such as "20GB".')


def limit_for(size: int) -> int:
    """The least limit under which a cache holds so many bytes."""
    return (size // RANGE_BYTES + 7) * (RANGE_BYTES + _TABLE_BYTES)


def keys_of(file: str, numbers: Sequence[int] | np.ndarray) -> np.ndarray:
    """uint64: the cache keys of the ranges with these `numbers`. `file` is any text that identifies the file."""
    first = np.uint64(int(checksum(file.encode())[:16], 16))
    return first + np.asarray(numbers, np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def now() -> int:
    """The time in roughly milliseconds, for a slot's `used` field."""
    return time.time_ns() >> 20


class RangeCache:
    def __init__(self, folder: Path, count: int) -> None:
        # Maps are coherent only within a machine, and the folder may be on a shared file system.
        self._path = folder / f"{checksum(socket.gethostname().encode())[:8]}-{count}.ranges"
        self._start = -(-count * _TABLE_BYTES // RANGE_BYTES) * RANGE_BYTES
        with self.lock("setup"):
            self._descriptor = self._open(self._start + count * RANGE_BYTES)
        tables = np.memmap(self._path, np.uint8, "r+", shape=count * _TABLE_BYTES).view(np.ndarray)
        self.slots = tables[: count * SLOT.itemsize].view(SLOT)
        self._index = tables[count * SLOT.itemsize :].view(np.uint32).reshape(-1, _BUCKET)
        self._keys, self._stamps, self._used, self._sizes = (self.slots[name] for name in SLOT.names or ())
        self.data = map_file(self._path)[self._start :].reshape(count, RANGE_BYTES)
        self._oldest: list[tuple[int, int]] = []

    def _open(self, size: int) -> int:
        """Open this cache file under a shared lock, after removing the caches of other sizes that no process uses."""
        import fcntl

        for other in {*self._path.parent.glob("*.ranges"), *self._path.parent.glob(".*.tmp")}:
            if other != self._path or other.stat().st_size != size:
                with suppress(OSError), open(other, "r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    other.unlink()
        if not self._path.exists():
            with atomic_path(self._path) as temporary, open(temporary, "wb") as new:
                new.write(bytes(self._start))  # writing through a map to a full disk would end the process
                new.truncate(size)
        descriptor = os.open(self._path, os.O_RDWR)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor

    def lock(self, name: str) -> AbstractContextManager[None]:
        """Whoever fetches something holds its lock, so that the others wait and then find it here."""
        return locked(self._path.with_name(f"{name}.lock"), quietly=True)

    def _buckets(self, keys: np.ndarray) -> np.ndarray:
        return (keys >> np.uint64(20)) % np.uint64(len(self._index))

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The stamp of the slot that holds each key, or 0."""
        entries = np.minimum(self._index[self._buckets(keys)], len(self.slots) - 1)
        slots = (entries * (self._keys[entries] == keys[:, None])).max(axis=1, initial=0)
        stamps = self._stamps[slots]
        self._used[slots] = now()
        # Check the key again: a writer may have taken the slot, and it clears the key before it changes the stamp.
        return np.where((self._keys[slots] == keys) & (stamps & SLOT_MASK == slots), stamps, 0)

    def content(self, stamp: int) -> np.ndarray:
        """A view, which is good only if the stamp still `holds` after it has been read."""
        return self.data[stamp & SLOT_MASK, : self._sizes[stamp & SLOT_MASK]]

    def holds(self, stamp: int) -> bool:
        return bool(self._stamps[stamp & SLOT_MASK] == stamp)

    def put(self, keys: np.ndarray, parts: Sequence[memoryview]) -> list[int]:
        """Store a range under each key. Returns their stamps."""
        stamps = []
        with self.lock(self._path.stem):
            found = self.find(keys).tolist()
            for number, (key, bucket) in enumerate(zip(keys.tolist(), self._buckets(keys).tolist(), strict=True)):
                slot = found[number] & SLOT_MASK or self._least_used()
                entries = self._index[self._buckets(self._keys[slot])]
                entries[entries == slot], self._keys[slot] = 0, 0
                stamps.append((self._stamps.item(slot) >> SLOT_BITS) % (1 << 32) + 1 << SLOT_BITS | slot)
                self._stamps[slot] = stamps[-1]
                self._write(slot, parts[number])
                self._sizes[slot], self._used[slot], self._keys[slot] = len(parts[number]), now(), key
                self._index[bucket, self._index[bucket].argmin()] = slot
        return stamps

    def _write(self, slot: int, data: memoryview) -> None:
        place = self._start + slot * RANGE_BYTES
        try:
            while data:
                written = os.pwrite(self._descriptor, data, place)
                data, place = data[written:], place + written
        except OSError as error:
            raise _unwritable(self._path.parent, error.strerror) from error

    def _least_used(self) -> int:
        while True:
            if not self._oldest:
                slots = 1 + np.argsort(self._used[1:], kind="stable")[: len(self.slots) // 64 + 1][::-1]
                self._oldest = list(zip(slots.tolist(), self._used[slots].tolist(), strict=True))
            slot, used = self._oldest.pop()
            if self._used[slot] == used:
                return slot

    def made_once(self, identity: str, make: Callable[[], bytes]) -> bytes:
        """The result of `make`, cached under `identity`. The first process to ask makes it, while others wait."""
        key = checksum(identity.encode())
        content = self._whole(key)
        if content is None:
            with self.lock(key):
                content = self._whole(key)
                if content is None:
                    content = make()
                    data = checksum(key.encode() + content).encode() + content
                    count = len(data) // RANGE_BYTES + 1  # a short range marks the end, so it may be empty
                    self.put(keys_of(key, range(count)), [range_in(data, number) for number in range(count)])
        return content

    def _whole(self, key: str) -> bytes | None:
        """What `made_once` stored, unless a part of it was evicted or damaged."""
        parts: list[bytes] = []
        while True:
            for stamp in self.find(keys_of(key, range(len(parts), len(parts) + 64))).tolist():
                parts.append(self.content(stamp).tobytes() if stamp else b"")
                if len(parts[-1]) < RANGE_BYTES:
                    data = b"".join(parts)
                    return data[32:] if data[:32] == checksum(key.encode() + data[32:]).encode() else None


def range_cache(limit: int) -> RangeCache:
    folder = small_files.cache_folder("remote")
    if folder is None:
        raise _unwritable("the cache", "no folder for it can be made")
    try:
        return _range_cache(folder, (limit - RANGE_BYTES) // (RANGE_BYTES + _TABLE_BYTES) // 4 * 4)
    except OSError as error:
        raise _unwritable(folder, error.strerror) from error


_range_cache = cache(RangeCache)


def _unwritable(folder: object, reason: str | None) -> DataError:
    return DataError(
        f"{folder}: can't be written ({reason}). Set MASKLOOM_CACHE to a folder on a local disk with room, or lower "
        "cache_limit."
    )


def range_in(data: bytes, number: int) -> memoryview:
    return memoryview(data)[number * RANGE_BYTES : (number + 1) * RANGE_BYTES]


def range_checksums(data: bytes | memoryview) -> list[int]:
    """One for each range, as a shard's `checksums.npy` holds them."""
    view = memoryview(data)
    return [xxhash.xxh3_64_intdigest(view[start : start + RANGE_BYTES]) for start in range(0, len(data), RANGE_BYTES)]
