"""A shard at a URL."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from maskloom.corpus.manifest import SHARDS
from maskloom.corpus.stored_shard import HEADER_BYTES, NUMBER, StoredShard, file_size
from maskloom.corpus.upgrade_corpus import learn_checksums
from maskloom.storage.parallel import in_parallel
from maskloom.storage.remote.range_cache import RANGE_BYTES
from maskloom.storage.remote.remote_file import RemoteFile, ranges_of
from maskloom.storage.remote.remote_folder import RemoteFolder


class RemoteShard(StoredShard):
    """Its arrays are never in memory: each read gives a checked copy."""

    is_remote = True

    def __init__(self, folder: RemoteFolder, entry: dict[str, Any], token_dtype: str) -> None:
        self.folder, self._prefix = folder, f"{SHARDS}/{entry['name']}/"
        super().__init__(f"{folder.name}/{self._prefix[:-1]}", entry, token_dtype)
        self._remote_files: dict[str, RemoteFile] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_remote_files": {}}

    def file(self, name: str) -> RemoteFile:
        if name not in self._remote_files:
            place = self._prefix + f"{name}.npy", file_size(*self.types[name]), self.entry["files"][f"{name}.npy"]
            checksums = partial(self._checksums_of, name) if self.has_checksums else learn_checksums
            self._remote_files.setdefault(name, RemoteFile(self.folder, *place, checksums))
        return self._remote_files[name]

    def _checksums_of(self, name: str, file: RemoteFile) -> np.ndarray:
        return self.whole_file("checksums.npy")[HEADER_BYTES:].view("<u8")[self.first_ranges[name] :]

    @cached_property
    def bytes_for_rows(self) -> int:
        """The cache space that the files a loader reads would take."""
        names = {"tokens", "sentences", "documents", "words"} & self.types.keys()
        return sum(len(ranges_of(0, file_size(*self.types[name]))) for name in names) * RANGE_BYTES

    def length(self, name: str) -> int:
        return self.types[name][1][0]

    def _bytes(self, name: str, first: int, end: int) -> tuple[int, int]:
        dtype, shape = self.types[name]
        start, stop = (file_size(dtype, (min(int(index), shape[0]), *shape[1:])) for index in (first, end))
        return start, max(start, stop)

    def read(self, name: str, first: int, end: int) -> np.ndarray:
        dtype, shape = self.types[name]
        values = self.file(name).read(*self._bytes(name, first, end)).view(dtype).reshape(-1, *shape[1:])
        values.flags.writeable = False
        return values

    def array(self, name: str) -> np.ndarray:
        return self.read(name, 0, self.length(name))

    def glance(self, start: int, end: int) -> np.ndarray:
        return self.read("tokens", start, end)

    def whole_file(self, name: str) -> np.ndarray:
        return np.frombuffer(self.folder.whole(self._prefix + name, self.entry["files"][name]), np.uint8)

    def integer_ids(self, documents: np.ndarray) -> np.ndarray:
        ids, step = np.empty(len(documents), np.int64), RANGE_BYTES // 32

        def read_some(first: int) -> None:
            places = np.flatnonzero(documents // step * step == first)
            ids[places] = self.read("origins", first, first + step)[documents[places] - first, NUMBER]

        in_parallel(read_some, np.unique(documents // step * step).tolist(), 16, lazily=True)
        return ids

    def verify(self, vocab_size: int) -> list[int]:
        return in_parallel(self._size_if_sound, list(self.entry["files"]), 8)

    def _size_if_sound(self, name: str) -> int:
        kind = self.types.get(name.removesuffix(".npy"))
        return self.folder.size_if_sound(self._prefix + name, self.entry["files"][name], kind and file_size(*kind))
