"""Writing shards and the manifest."""

import json
import os
import secrets
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import maskloom
from maskloom.corpus.corpus import Corpus
from maskloom.corpus.manifest import FORMAT, MANIFEST, SHARDS, VERSION, checksum, file_checksum, seal
from maskloom.corpus.parts import Part, hash_documents, make_origins, token_dtype
from maskloom.corpus.stored import FILE, HEADER_BYTES, LABEL, array_types, npy_header, open_corpus
from maskloom.files import atomic_path
from maskloom.tokenizer import Tokenizer

Entry = dict[str, Any]
"""A shard as the manifest lists it."""


class ShardWriter(ExitStack):
    """Streams parts into one shard. Its bytes do not depend on how the documents were divided into parts."""

    def __init__(self, folder: Path, scratch: Path, dtype: str) -> None:
        super().__init__()
        self._folder, self._dtype = folder, dtype
        self._temporary = scratch / f"{secrets.token_hex(6)}.tmp"
        self._temporary.mkdir()
        self.callback(shutil.rmtree, self._temporary, ignore_errors=True)
        self.counts = {"documents": 0, "sentences": 0, "tokens": 0, "label_bytes": 0}
        self._last_file = (b"", -1)
        self._files = {}
        for name in array_types(self.counts, dtype):
            self._files[name] = self.enter_context(open(self._temporary / f"{name}.npy", "wb"))  # noqa: SIM115
            self._files[name].write(bytes(HEADER_BYTES + (8 if name in ("sentences", "documents") else 0)))

    def add(self, part: Part) -> None:
        origins, labels = self._place_labels(part)
        arrays = {
            "tokens": part.tokens.astype(self._dtype, copy=False),
            "sentences": part.sentences[1:] + self.counts["tokens"],
            "documents": part.documents[1:] + self.counts["sentences"],
            "hashes": part.hashes,
            "origins": origins,
            "labels": np.frombuffer(labels, np.uint8),
        }
        for name, array in arrays.items():
            self._files[name].write(np.ascontiguousarray(array).data)
        for count, name in zip(self.counts, ("documents", "sentences", "tokens", "labels"), strict=True):
            self.counts[count] += len(arrays[name])

    def _place_labels(self, part: Part) -> tuple[np.ndarray, bytes]:
        """In the order of first use; a file's name is written once for each run of its documents."""
        origins, labels = part.origins.copy(), bytearray()
        runs = np.flatnonzero(np.diff(origins[:, FILE], prepend=-2)).tolist()
        for first, end in zip(runs, [*runs[1:], len(origins)], strict=False):
            run = origins[first:end]
            if run[0, FILE] >= 0:
                name = part.labels[run[0, FILE]]
                if name != self._last_file[0]:
                    self._last_file = name, self.counts["label_bytes"] + len(labels)
                    labels += name + b"\n"
                run[:, FILE] = self._last_file[1]
            spelled = run[:, LABEL] >= 0
            if ids := [part.labels[index] + b"\n" for index in run[spelled, LABEL].tolist()]:
                run[spelled, LABEL] = np.cumsum([self.counts["label_bytes"] + len(labels), *map(len, ids[:-1])])
                labels += b"".join(ids)
        return origins, bytes(labels)

    def finish(self, number: int, *, sync: bool = True) -> Entry:
        for name, (dtype, shape) in array_types(self.counts, self._dtype).items():
            file = self._files[name]
            file.seek(0)
            file.write(npy_header(dtype, shape))
            file.flush()
            if sync:
                os.fsync(file.fileno())
            file.close()
        files = {f"{name}.npy": file_checksum(self._temporary / f"{name}.npy") for name in self._files}
        entry: Entry = {"name": shard_name(number, files), **self.counts, "files": files}
        place_shard(self._temporary, self._folder / SHARDS / entry["name"])
        return entry


def shard_name(number: int, files: dict[str, str]) -> str:
    # Named by content, so that a new corpus can be written beside the one that it will replace.
    return f"{number:05d}-{checksum(''.join(files.values()).encode())[:12]}"


def place_shard(temporary: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for file in list(temporary.iterdir()):
        os.replace(file, target / file.name)
        file.unlink(missing_ok=True)  # renaming one hard link onto another of the same file leaves both
    temporary.rmdir()


def write_file(path: Path, data: bytes) -> None:
    with atomic_path(path) as temporary, open(temporary, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    config = json.dumps(tokenizer.config(), indent=1, sort_keys=True) + "\n"
    return {"tokenizer.json": tokenizer.json.encode(), "tokenizer_config.json": config.encode()}


@cache
def library_versions() -> dict[str, str]:
    return {"maskloom": maskloom.__version__, "tokenizers": metadata.version("tokenizers")}


def make_manifest(
    tokenizer: Tokenizer, shards: Sequence[Entry], files: dict[str, str], builds: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    content = [shard["files"][f"{name}.npy"] for shard in shards for name in ("tokens", "sentences", "documents")]
    return {
        "format": FORMAT,
        "version": VERSION,
        "required_features": [],
        "digest": checksum(" ".join([tokenizer.digest, *content]).encode()),
        "counts": {name: sum(shard[name] for shard in shards) for name in ("documents", "sentences", "tokens")},
        "token_dtype": token_dtype(tokenizer.vocab_size),
        "tokenizer": tokenizer.describe(),
        "builds": list(builds),
        "files": files,
        "shards": list(shards),
    }


def write_manifest(folder: Path, tokenizer: Tokenizer, shards: Sequence[Entry]) -> None:
    """Make a corpus of shards that are already in the folder."""
    files = tokenizer_files(tokenizer)
    for name, data in files.items():
        write_file(folder / name, data)
    checksums = {name: checksum(data) for name, data in files.items()}
    write_file(folder / MANIFEST, seal(make_manifest(tokenizer, shards, checksums, [])))


def write_corpus(path: str | os.PathLike[str], tokenizer: Any, shards: Iterable[Sequence[Any]]) -> Corpus:
    """Store arrays as they are, in a new folder. Each shard is `(tokens, sentences, documents)`, as in `Shard`."""
    folder, tokenizer = Path(path), Tokenizer(tokenizer)
    folder.mkdir(parents=True, exist_ok=True)
    dtype = token_dtype(tokenizer.vocab_size)
    entries = []
    for number, (tokens, *offsets) in enumerate(shards):
        tokens = np.ascontiguousarray(tokens, dtype)
        sentences, documents = (np.asarray(array, np.int64) for array in offsets)
        hashes = hash_documents(tokens, sentences[documents])
        with ShardWriter(folder, folder, dtype) as writer:
            writer.add(Part(tokens, sentences, documents, hashes, *make_origins([], [-1] * len(hashes), [])))
            entries.append(writer.finish(number, sync=False))
    write_manifest(folder, tokenizer, entries)
    return open_corpus(folder)
