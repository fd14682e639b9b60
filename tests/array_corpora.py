"""Corpora from arrays, which tests and benchmarks need and a build does not."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import ArrayLike

from maskloom.building.shard_writer import (
    DocumentArrays,
    Entry,
    ShardWriter,
    make_manifest,
    make_origins,
    tokenizer_files,
)
from maskloom.corpus.corpus import Corpus
from maskloom.corpus.manifest import MANIFEST, seal
from maskloom.corpus.shard import hash_documents, token_dtype
from maskloom.corpus.stored import open_corpus
from maskloom.storage.files import checksum, write_file
from maskloom.tokenizer import Tokenizer


def write_manifest(folder: Path, tokenizer: Tokenizer, shards: Sequence[Entry]) -> None:
    """Make a corpus of shards that are already in the folder."""
    files = tokenizer_files(tokenizer)
    for name, data in files.items():
        write_file(folder / name, data)
    checksums = {name: checksum(data) for name, data in files.items()}
    write_file(folder / MANIFEST, seal(make_manifest(tokenizer, shards, checksums, [])))


def write_corpus(path: str | os.PathLike[str], tokenizer: Any, shards: Iterable[Sequence[ArrayLike]]) -> Corpus:
    """Store arrays as they are, in a new folder. Each shard is `(tokens, sentences, documents)`, as in `Shard`."""
    folder, tokenizer = Path(path), Tokenizer(tokenizer)
    folder.mkdir(parents=True, exist_ok=True)
    dtype = token_dtype(tokenizer.vocab_size)
    entries = []
    for number, (tokens, *offsets) in enumerate(shards):
        tokens = np.ascontiguousarray(tokens, dtype)
        sentences, documents = (np.asarray(array, np.int64) for array in offsets)
        hashes = hash_documents(tokens, sentences[documents])
        with ShardWriter(folder, folder, dtype) as writer, mock.patch("os.fsync"):  # which is slow on some disks
            writer.add(DocumentArrays(tokens, sentences, documents, hashes, *make_origins([], [-1] * len(hashes), [])))
            entries.append(writer.finish(number))
        if np.isin(tokens, list(tokenizer.special_ids)).any():  # which a build's settings would otherwise tell
            entries[-1]["special_tokens"] = True
    write_manifest(folder, tokenizer, entries)
    return open_corpus(folder)
