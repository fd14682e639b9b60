"""A corpus at a URL: opening it, which reads its manifest and its tokenizer, and verifying it."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.manifest import MANIFEST, SHARDS, is_ours, is_sealed, parse_manifest
from maskloom.corpus.stored import HEADER_BYTES, NUMBER, StoredShard, chosen_tokenizer, file_size
from maskloom.errors import DataError
from maskloom.storage.parallel import in_parallel
from maskloom.storage.remote.range_cache import RANGE_BYTES
from maskloom.storage.remote.remote_file import RemoteFile, ranges_of
from maskloom.storage.remote.remote_folder import RemoteFolder
from maskloom.tokenizer import Tokenizer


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
            checksums = partial(self._checksums_of, name) if self.has_checksums else None
            self._remote_files.setdefault(name, RemoteFile(self.folder, *place, checksums))
        return self._remote_files[name]

    def _checksums_of(self, name: str) -> np.ndarray:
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

    def errands(self, name: str, first: int, end: int) -> list[Callable[[], None]]:
        """Functions that download into the cache what `read` needs for the same arguments."""
        return self.file(name).errands(ranges_of(*self._bytes(name, first, end)))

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

    def check_files(self, names: Iterable[str]) -> None:
        for name in names:
            self.size_if_sound(name)

    def size_if_sound(self, name: str) -> int:
        """Download the file, bypassing the cache, check it against the manifest, and return its size."""
        kind = self.types.get(name.removesuffix(".npy"))
        return _size_if_sound(self.folder, self._prefix + name, self.entry["files"][name], kind and file_size(*kind))


def _size_if_sound(folder: RemoteFolder, name: str, expected: str, size: int | None = None) -> int:
    def attempt() -> int | None:
        state, found = xxhash.xxh3_128(), 0
        for part in folder.stream(name, size) if size else [folder.download(name)]:
            state.update(part)
            found += len(part)
        return found if state.hexdigest() == expected else None

    return folder.checked(name, attempt)


def remote_manifest(folder: RemoteFolder) -> dict[str, Any] | None:
    """None where there is no corpus."""
    for _ in range(4):  # retry, since the download may have damaged it
        if (text := folder.optional(MANIFEST)) is None or is_sealed(text):
            break
    return parse_manifest(text, folder.name) if text is not None and is_ours(text) else None


def open_remote(folder: RemoteFolder, tokenizer: Tokenizer | None = None) -> Corpus:
    if (manifest := remote_manifest(folder)) is None:
        raise DataError(
            f"{folder.name}: is not a corpus, as it has no {MANIFEST} of maskloom's. Check the URL, and that its "
            "upload has ended. Text and other tools' ids are read by `maskloom build`, and records must be on a "
            "mounted file system."
        )
    json = folder.whole("tokenizer.json", manifest["files"]["tokenizer.json"]).decode()
    stored = Tokenizer.restore(f"{folder.name}/tokenizer.json", manifest["tokenizer"], json)
    shards = [RemoteShard(folder, entry, manifest["token_dtype"]) for entry in manifest["shards"]]
    chosen = chosen_tokenizer(stored, tokenizer, folder.name)
    return Corpus(shards, chosen, digest=manifest["digest"], manifest=manifest, url=folder.name)


def verify_remote(folder: RemoteFolder, progress: Callable[[int, int], None] | None) -> dict[str, int]:
    """Download every file, and check it against the manifest."""
    corpus = open_remote(folder)
    sizes, done = [_size_if_sound(folder, *file) for file in corpus.manifest["files"].items()], 0
    for shard in corpus.shards:
        assert isinstance(shard, RemoteShard)
        sizes += in_parallel(shard.size_if_sound, list(shard.entry["files"]), 8)
        done += shard.num_tokens
        if progress:
            progress(done, corpus.num_tokens)
    return {"files": 1 + len(sizes), "bytes": sum(sizes), "shards": len(corpus.shards), **corpus.manifest["counts"]}
