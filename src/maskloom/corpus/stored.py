"""A corpus folder: opening it, which reads the manifest and no shard, and verifying it, which reads every byte."""

import os
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.manifest import REPAIR, SHARDS, WORK, has_manifest, read_manifest
from maskloom.corpus.shard import Origin, Shard
from maskloom.errors import DataError, OptionError
from maskloom.storage.files import checksum, file_checksum, map_file
from maskloom.tokenizer.tokenizer import Tokenizer, same_vocabulary

HEADER_BYTES = 128
FILE, LINE, NUMBER, LABEL = range(4)
"""The columns of `origins`. FILE and LABEL are offsets into `labels`; -1 means none."""

_LABEL = re.compile(rb"[^\n]*")


def npy_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    """Of a fixed length, so that it can be filled in after the data and checked without parsing."""
    fields = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {shape}, }}"
    return b"\x93NUMPY\x01\x00\x76\x00" + fields.ljust(HEADER_BYTES - 11).encode() + b"\n"


def array_types(entry: dict[str, Any], token_dtype: str) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
    """The dtype and shape of each array of the shard that a manifest's entry describes."""
    return {
        "tokens": (np.dtype(token_dtype), (entry["tokens"],)),
        "sentences": (np.dtype("<i8"), (entry["sentences"] + 1,)),
        "documents": (np.dtype("<i8"), (entry["documents"] + 1,)),
        "hashes": (np.dtype("<u8"), (entry["documents"],)),
        "origins": (np.dtype("<i8"), (entry["documents"], 4)),
        "labels": (np.dtype("u1"), (entry["label_bytes"],)),
    }


class StoredShard(Shard):
    """A folder of `.npy` files."""

    def __init__(self, folder: str, entry: dict[str, Any], token_dtype: str) -> None:
        super().__init__(folder, entry["documents"], entry["tokens"])
        self.entry = entry
        self.token_dtype = token_dtype

    @cached_property
    def types(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        return array_types(self.entry, self.token_dtype)

    def load(self, name: str) -> np.ndarray:
        path = Path(f"{self.name}/{name}.npy")
        dtype, shape = self.types[name]
        try:
            data = map_file(path)
        except DataError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                raise DataError(f"{path}: is missing. If the corpus was replaced, open it again. {REPAIR}") from None
            raise
        size = HEADER_BYTES + dtype.itemsize * shape[0] * (shape[1] if len(shape) > 1 else 1)
        if len(data) != size:
            raise DataError(f"{path}: has {len(data):,} bytes where the manifest says {size:,}. {REPAIR}")
        if data[:HEADER_BYTES].tobytes() != npy_header(dtype, shape):
            raise DataError(f"{path}: its header does not match the manifest, so it is damaged. {REPAIR}")
        return data[HEADER_BYTES:].view(dtype).reshape(shape)

    def origin(self, document: int) -> Origin:
        file, line, number, label = self.array("origins")[document].tolist()
        identity = self._label(label) if label >= 0 else number if number >= 0 else None
        return Origin(self._label(file) if file >= 0 else None, line if line >= 0 else None, identity)

    def integer_ids(self, documents: np.ndarray) -> np.ndarray:
        return np.asarray(self.array("origins")[documents, NUMBER], np.int64)

    def _label(self, offset: int) -> Any:
        found = _LABEL.match(self.array("labels").data, offset)
        try:
            return msgspec.json.decode(found[0] if found else b"", type=str | int)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise DataError(f"{self.name}: its origins or labels are damaged. {REPAIR}") from None


def is_corpus(path: str | os.PathLike[str]) -> bool:
    """Whether this is a corpus folder: whole, damaged or half built."""
    return has_manifest(Path(path)) or os.path.isdir(Path(path, WORK))


def open_corpus(path: str | os.PathLike[str], tokenizer: Tokenizer | None = None) -> Corpus:
    """The corpus in a folder. A given tokenizer may set other roles, but must have the corpus's vocabulary."""
    folder = Path(path).absolute()
    manifest = read_manifest(folder)
    stored = Tokenizer.restore(folder / "tokenizer.json", manifest["tokenizer"])
    # Read now, so that a later overwrite can't slip another tokenizer under this corpus.
    if checksum(stored.json.encode()) != manifest["files"]["tokenizer.json"]:
        raise _mismatch(folder / "tokenizer.json")
    if tokenizer is not None and not same_vocabulary(stored, tokenizer):
        raise OptionError(
            f"{path}: was built with another vocabulary than the given tokenizer's. Leave `tokenizer` out, "
            f"or give roles to the corpus's own: ml.Tokenizer({str(path)!r}, mask=...)."
        )
    prefix = f"{folder}/{SHARDS}/"
    shards = [StoredShard(prefix + entry["name"], entry, manifest["token_dtype"]) for entry in manifest["shards"]]
    chosen = stored if tokenizer is None else tokenizer
    return Corpus(shards, chosen, digest=manifest["digest"], path=folder, manifest=manifest)


def check_file(path: Path, expected: str) -> None:
    try:
        found = file_checksum(path)
    except OSError as error:
        raise DataError(f"{path}: can't be read ({error.strerror}). {REPAIR}") from error
    if found != expected:
        raise _mismatch(path)


def _mismatch(path: Path) -> DataError:
    return DataError(f"{path}: does not match its checksum, so it was damaged or edited. {REPAIR}")


_DOCUMENTS_AT_ONCE = 1 << 18


def verify_corpus(path: str | os.PathLike[str], progress: Callable[[int, int], None] | None = None) -> dict[str, int]:
    """Check checksums, sizes, offsets and id ranges; the first fault is a DataError.

    Returns how many files, bytes, shards, documents, sentences and tokens were checked.
    `progress(tokens done, tokens in all)` is called after each shard.
    """
    corpus = open_corpus(path)
    folder, manifest = Path(path), corpus.manifest
    files = [folder / "manifest.json"]
    for name, expected in manifest["files"].items():
        check_file(folder / name, expected)
        files.append(folder / name)
    done = 0
    for shard in cast(list[StoredShard], corpus.shards):
        for name, expected in shard.entry["files"].items():
            files.append(Path(shard.name, name))
            check_file(files[-1], expected)
        # A copy, whose maps end with it.
        _check_values(StoredShard(shard.name, shard.entry, shard.token_dtype), corpus.tokenizer.vocab_size)
        done += shard.num_tokens
        if progress:
            progress(done, corpus.num_tokens)
    size = sum(file.stat().st_size for file in files)
    return {"files": len(files), "bytes": size, "shards": len(corpus.shards), **manifest["counts"]}


def _check_values(shard: StoredShard, vocab_size: int) -> None:
    for name in shard.types:
        shard.array(name)
    for first in range(0, shard.num_documents, _DOCUMENTS_AT_ONCE):
        shard.offsets(first, min(first + _DOCUMENTS_AT_ONCE, shard.num_documents))
    highest = int(shard.tokens.max(initial=0))
    if highest >= vocab_size:
        raise DataError(f"{shard.name}: holds the id {highest:,}, but the vocabulary has {vocab_size:,}. {REPAIR}")
