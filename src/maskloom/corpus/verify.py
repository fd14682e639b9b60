"""Checking every byte of a corpus."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import cast

from maskloom.corpus.manifest import REPAIR
from maskloom.corpus.stored import StoredShard, check_file, open_corpus
from maskloom.errors import DataError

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
