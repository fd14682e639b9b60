"""A large remote file, read by ranges through the cache. Every range is checked against its checksum."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count, groupby
from weakref import WeakValueDictionary

import numpy as np

from maskloom.storage.files import checksum
from maskloom.storage.parallel import about_to_wait, call_all
from maskloom.storage.remote.range_cache import RANGE_BYTES, keys_of, range_checksums, range_in
from maskloom.storage.remote.remote_folder import RemoteFolder
from maskloom.storage.remote.retries import Garbled

OFFSET_BITS = 44
"""Kernels refer to a remote byte by a negative address: `offset - (file number << OFFSET_BITS)`."""
KNOWN_HEAD = 2
KNOWN_ADDRESSES = np.zeros(1 << 63 - OFFSET_BITS, np.int64)
"""For kernels: the address of each file's `known`, by the file's number."""

_SEGMENT = 64
"""The most ranges in a request, and under one lock."""
_DENSE = 0.85
"""A request may bring ranges that are not wanted, if at least this share of it is."""

_numbers = count(1)
FILES: "WeakValueDictionary[int, RemoteFile]" = WeakValueDictionary()


class RemoteFile:
    """Thread-safe. `whole` is the checksum of all of it, and `checksums` gives those of its ranges, on first use."""

    def __init__(
        self, folder: RemoteFolder, name: str, size: int, whole: str, checksums: Callable[["RemoteFile"], np.ndarray]
    ) -> None:
        self.folder, self._cache, self.name, self.size, self.whole = folder, folder.cache, name, size, whole
        self.identity = checksum(f"{name} {whole}".encode())
        self._checksums = cache(partial(checksums, self))
        self.known = np.zeros(KNOWN_HEAD + -(-size // RANGE_BYTES), np.int64)
        """For kernels: the addresses of the cache's data and slots, and the stamp that each range was checked at."""
        self.known[:KNOWN_HEAD] = self._cache.data.ctypes.data, self._cache.slots.ctypes.data
        number = next(_numbers)
        FILES[number], KNOWN_ADDRESSES[number] = self, self.known.ctypes.data
        self.address = -number << OFFSET_BITS

    def read(self, start: int, end: int) -> np.ndarray:
        """uint8: a checked copy."""
        numbers = ranges_of(start, end)
        out = np.empty((len(numbers), RANGE_BYTES), np.uint8)
        call_all(self.downloads(numbers, dict(zip(numbers, out, strict=True))))
        return out.reshape(-1)[start % RANGE_BYTES :][: end - start]

    def downloads(self, numbers: Sequence[int], places: dict[int, np.ndarray]) -> list[Callable[[], None]]:
        """Functions that fetch whichever of these ascending ranges the cache lacks. Some are copied to `places`."""
        segments = groupby(self._not_cached(numbers, places), lambda number: number // _SEGMENT)
        return [partial(self._fetch, list(missing), places) for _, missing in segments]

    def _not_cached(self, numbers: Sequence[int], places: dict[int, np.ndarray]) -> list[int]:
        """The ranges that the cache lacks. Cached ones are checked, once per process, and copied into `places`."""
        missing, known = [], self.known[KNOWN_HEAD:]
        for number, stamp in zip(numbers, self._cache.find(keys_of(self.identity, numbers)).tolist(), strict=True):
            if stamp:
                data = self._cache.content(stamp)
                sound = known[number] == stamp or range_checksums(data.data) == [self._checksums().item(number)]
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
        with self._cache.lock(f"{self.identity}-{numbers[0] // _SEGMENT}"):
            requests = _as_requests(self._not_cached(numbers, places))
            call_all([partial(self._fetch_neighbours, some, places) for some in requests])

    def _fetch_neighbours(self, numbers: list[int], places: dict[int, np.ndarray]) -> None:
        first, end = numbers[0], numbers[-1] + 1

        def attempt() -> bytes:
            data = self.folder.download(self.name, first * RANGE_BYTES, min(end * RANGE_BYTES, self.size))
            if range_checksums(data) != self._checksums()[first:end].tolist():
                raise Garbled
            return data

        data = self.folder.checked(self.name, attempt)
        parts = {number: range_in(data, number - first) for number in numbers}
        self.known[KNOWN_HEAD:][numbers] = self._cache.put(keys_of(self.identity, numbers), list(parts.values()))
        for number in places.keys() & numbers:
            places[number][: len(parts[number])] = parts[number]


def _as_requests(numbers: list[int]) -> list[list[int]]:
    """Ascending ranges, in groups. The first rows leave holes in what a window lacks, and one request spans those."""
    if numbers and len(numbers) >= _DENSE * (numbers[-1] + 1 - numbers[0]):
        return [numbers]
    return [[number for _, number in group] for _, group in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]


def ranges_of(start: int, end: int) -> range:
    return range(start // RANGE_BYTES, -(-end // RANGE_BYTES)) if end > start else range(0)
