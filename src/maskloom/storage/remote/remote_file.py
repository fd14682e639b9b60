"""A large remote file, read by ranges through the cache. Every range is checked against its checksum."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count, groupby
from weakref import WeakValueDictionary

import numpy as np
import xxhash

from maskloom.storage.files import checksum
from maskloom.storage.parallel import about_to_wait, in_parallel
from maskloom.storage.remote.range_cache import RANGE_BYTES, keys_of, range_checksum, range_checksums, split_ranges
from maskloom.storage.remote.remote_folder import REQUESTS, RemoteFolder

OFFSET_BITS = 44
"""Kernels refer to a remote byte by a negative address: `offset - (file number << OFFSET_BITS)`."""
KNOWN_HEAD = 2

_SEGMENT = 16
"""The most ranges in a request, and under one lock."""

_numbers = count(1)
_files: "WeakValueDictionary[int, RemoteFile]" = WeakValueDictionary()


def file_at(number: int) -> "RemoteFile":
    return _files[number]


class RemoteFile:
    """Thread-safe. If `checksums` is None, the whole file is first downloaded to compute its ranges' checksums."""

    def __init__(
        self, folder: RemoteFolder, name: str, size: int, whole: str, checksums: Callable[[], np.ndarray] | None
    ) -> None:
        self._folder, self._cache, self._name, self._size, self._whole = folder, folder.cache, name, size, whole
        self._identity = checksum(f"{name} {whole}".encode())
        self._checksums = cache(checksums or self._learn_checksums)
        _files[number := next(_numbers)] = self
        self.address = -number << OFFSET_BITS
        self.known = np.zeros(KNOWN_HEAD + -(-size // RANGE_BYTES), np.int64)
        """For kernels: the addresses of the cache's data and slots, and the stamp that each range was checked at."""
        self.known[:KNOWN_HEAD] = self._cache.data.ctypes.data, self._cache.slots.ctypes.data

    def read(self, start: int, end: int) -> np.ndarray:
        """uint8: a checked copy."""
        numbers = ranges_of(start, end)
        out = np.empty((len(numbers), RANGE_BYTES), np.uint8)
        places = dict(zip(numbers, out, strict=True))
        run_errands(self._errands(numbers, places))
        return out.reshape(-1)[start % RANGE_BYTES :][: end - start]

    def errands(self, numbers: Sequence[int]) -> list[Callable[[], None]]:
        """Functions that download whichever of these ranges the cache lacks. `numbers` must ascend."""
        return self._errands(numbers, {})

    def _errands(self, numbers: Sequence[int], places: dict[int, np.ndarray]) -> list[Callable[[], None]]:
        segments = groupby(self._not_cached(numbers, places), lambda number: number // _SEGMENT)
        return [partial(self._fetch, list(missing), places) for _, missing in segments]

    def _not_cached(self, numbers: Sequence[int], places: dict[int, np.ndarray]) -> list[int]:
        """The ranges that the cache lacks. Cached ones are checked, once per process, and copied into `places`."""
        missing, known = [], self.known[KNOWN_HEAD:]
        for number, stamp in zip(numbers, self._cache.find(keys_of(self._identity, numbers)).tolist(), strict=True):
            if stamp:
                data = self._cache.content(stamp)
                sound = known[number] == stamp or range_checksum(data.data) == self._checksums().item(number)
                if number in places:
                    places[number][: len(data)] = data
                if sound and self._cache.holds(stamp):
                    known[number] = stamp
                    continue
            missing.append(number)
        return missing

    def _fetch(self, numbers: list[int], places: dict[int, np.ndarray]) -> None:
        about_to_wait()
        self._checksums()
        with self._cache.lock(f"{self._identity}-{numbers[0] // _SEGMENT}"):
            neighbours = groupby(enumerate(self._not_cached(numbers, places)), lambda pair: pair[1] - pair[0])
            runs = [[number for _, number in run] for _, run in neighbours]
            in_parallel(partial(self._fetch_run, places=places), runs, REQUESTS)

    def _fetch_run(self, numbers: list[int], places: dict[int, np.ndarray]) -> None:
        def attempt() -> bytes | None:
            first, end = numbers[0], numbers[-1] + 1
            data = self._folder.download(self._name, first * RANGE_BYTES, min(end * RANGE_BYTES, self._size))
            return data if range_checksums(data) == self._checksums()[first:end].tolist() else None

        data = self._folder.checked(self._name, attempt)
        self.known[KNOWN_HEAD:][numbers] = self._cache.put(keys_of(self._identity, numbers), data)
        for number, part in zip(numbers, split_ranges(data), strict=True):
            if number in places:
                places[number][: len(part)] = part

    def _learn_checksums(self) -> np.ndarray:
        def attempt() -> bytes | None:
            state, found = xxhash.xxh3_128(), list[int]()
            for data in self._folder.stream(self._name, self._size):
                state.update(data)
                first, found = len(found), found + range_checksums(data)
                self._cache.put(keys_of(self._identity, range(first, len(found))), data)
            return np.array(found, "<u8").tobytes() if state.hexdigest() == self._whole else None

        make = partial(self._folder.checked, self._name, attempt)
        return np.frombuffer(self._folder.made_once(f"checksums of {self._identity}", make), "<u8")


def run_errands(errands: Sequence[Callable[[], None]]) -> None:
    in_parallel(lambda errand: errand(), errands, REQUESTS)


def ranges_of(start: int, end: int) -> range:
    return range(start // RANGE_BYTES, -(-end // RANGE_BYTES)) if end > start else range(0)
