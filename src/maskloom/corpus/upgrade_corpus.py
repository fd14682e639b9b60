"""Reading the corpora of release 1, whose files have one checksum each, and none for their ranges."""

from collections.abc import Iterable

import numpy as np

from maskloom.storage.remote.range_cache import keys_of, range_checksums, range_in
from maskloom.storage.remote.remote_file import RemoteFile


def learn_checksums(file: RemoteFile) -> np.ndarray:
    """uint64: the checksums of a remote file's ranges. It is downloaded whole into the cache, once on each machine."""
    cache = file.folder.cache

    def learn(parts: Iterable[bytes]) -> bytes:
        found: list[int] = []
        for part in parts:
            first, found = len(found), found + range_checksums(part)
            ranges = [range_in(part, number) for number in range(len(found) - first)]
            cache.put(keys_of(file.identity, range(first, len(found))), ranges)
        return np.array(found, "<u8").tobytes()

    def download() -> bytes:
        return file.folder.stream(file.name, file.whole, learn, file.size)

    return np.frombuffer(cache.made_once(f"checksums of {file.identity}", download), "<u8")
