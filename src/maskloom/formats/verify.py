"""Checking all of a dataset, whatever its format."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from maskloom.batch import IGNORE
from maskloom.corpus.corpus import Corpus
from maskloom.corpus.remote_shard import RemoteShard
from maskloom.corpus.stored import Progress, verify_corpus
from maskloom.corpus.stored_shard import StoredShard
from maskloom.errors import DataError
from maskloom.formats import opening
from maskloom.formats.derived import forget
from maskloom.formats.finding import find_data
from maskloom.formats.megatron import MegatronShard
from maskloom.formats.records import REMEDY, Records
from maskloom.storage.files import file_checksum

_TOKENS_AT_ONCE = 1 << 18


def verify(
    path: opening.Paths,
    tokenizer: Any = None,
    format: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Read everything afresh; the first fault is a DataError. Returns counts, and what went `unchecked`."""
    if opening.urls_in(path):
        counts, corpus = Counter[str](), opening.open(path, tokenizer, format, **options)
        assert isinstance(corpus, Corpus)
        for folder in dict.fromkeys(shard.folder for shard in corpus.shards if isinstance(shard, RemoteShard)):
            counts.update(verify_corpus(folder, progress))
        return {"format": "corpus", **counts, "unchecked": []}
    found = find_data(path, format)
    files = [file for file, kind in found.items() if kind != "corpus"]
    files += [file.with_suffix(".bin") for file, kind in found.items() if kind == "megatron"]
    for file in files:
        forget(file)
    data = opening.open(path, tokenizer, format, **options)
    exports, counts = opening.find_exports(files), Counter[str]()
    counts.update(files=len(files), bytes=sum(file.stat().st_size for file in files))
    if isinstance(data, Corpus):
        counts.update(_verify_documents(data, [file for file, kind in found.items() if kind == "corpus"], progress))
    else:
        counts.update(_verify_records(data, progress))
    _verify_checksums(exports, files)
    unchecked = []
    if data.tokenizer is None:
        unchecked.append("ids were not tested against a vocabulary: give --tokenizer")
    has_crcs = "tfrecord" in found.values() and options.get("check_crc", True)
    if len(exports) < len(files) and not has_crcs:
        unchecked.append("not every byte has a checksum, so an id that changed into another valid one would pass")
    shards = data.shards if isinstance(data, Corpus) else []
    if any(isinstance(shard, StoredShard) and not shard.has_checksums for shard in shards):
        unchecked.append("loaders can't check this corpus as they read it: run this again with --add-checksums")
    return {"format": " and ".join(sorted(set(found.values()))), **counts, "unchecked": unchecked}


def check_whole_files(data: Corpus | Records) -> None:
    """Verify files whose checksums may not be tested as they are read: those of older corpora, and of exports."""
    files = list(data.paths) if isinstance(data, Records) else []
    for shard in data.shards if isinstance(data, Corpus) else ():
        if isinstance(shard, MegatronShard):
            files += Path(shard.name), Path(shard.name).with_suffix(".idx")
        elif isinstance(shard, StoredShard) and not (shard.has_checksums or shard.is_remote):
            shard.check_files(shard.data_files)
    _verify_checksums(opening.find_exports(files), files)


def _verify_documents(corpus: Corpus, folders: list[Path], progress: Progress | None) -> Counter[str]:
    counts = Counter[str]()
    for folder in folders:
        counts.update(verify_corpus(folder, progress))
    for shard in corpus.shards:
        if isinstance(shard, MegatronShard):
            shard.check_ids()
            counts.update(documents=shard.num_documents, sentences=len(shard.sentences) - 1, tokens=shard.num_tokens)
            if progress:
                progress(counts["tokens"], corpus.num_tokens)
    return counts


def _verify_records(records: Records, progress: Progress | None) -> Counter[str]:
    counts, step = Counter(records=len(records)), max(1, _TOKENS_AT_ONCE // records.shape.seq_len)
    for first in range(0, len(records), step):
        examples = records.read(np.arange(first, min(first + step, len(records))))
        highest = np.maximum(examples.inputs, examples.labels).max(axis=1)
        if records.tokenizer is not None and highest.max() >= records.tokenizer.vocab_size:
            wrong = highest >= records.tokenizer.vocab_size
            raise records.error(
                first + int(wrong.argmax()),
                f"the id {highest[wrong][0]} is outside the vocabulary of {records.tokenizer.vocab_size:,}. "
                "Either the tokenizer is not the one that made this data, or the file is damaged.",
            )
        counts.update(tokens=int(examples.lengths.sum()), targets=int((examples.labels != IGNORE).sum()))
        if progress:
            progress(first + len(examples), len(records))
    return counts


def _verify_checksums(exports: opening.Exports, files: list[Path]) -> None:
    """Verify the given files' checksums. If they are all of an export's data, verify its other files too."""
    given = set(files)
    for folder, manifest in {file.parent: manifest for file, manifest in exports.items()}.items():
        whole = all(folder / name in given for name in manifest["data"])
        for name, entry in manifest["files"].items():
            path = folder / name
            if (whole or path in given) and not (path.is_file() and file_checksum(path) == entry["checksum"]):
                raise DataError(f"{path}: is missing, or does not match the checksum from its export. {REMEDY}")
