"""Documents in memory, and writing them as shards under a manifest."""

import json
import secrets
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from maskloom.__about__ import __version__
from maskloom.building.kept_fields import ColumnWriter, Kinds
from maskloom.corpus.checksums import TABLES
from maskloom.corpus.manifest import FORMAT, SHARDS, VERSION
from maskloom.corpus.shard import token_dtype
from maskloom.corpus.stored_shard import FILE, HEADER_BYTES, LABEL, LINE, NUMBER, StoredShard, array_types, npy_header
from maskloom.storage.files import checksum, file_checksum, write_file
from maskloom.storage.folders import move_files, synced
from maskloom.tokenizer import Tokenizer
from maskloom.tokenizer.engines.engine import offsets_of


class DocumentArrays(NamedTuple):
    """Arrays as in a shard, except that the FILE and LABEL columns of `origins` index `labels`."""

    tokens: np.ndarray
    sentences: np.ndarray
    documents: np.ndarray
    hashes: np.ndarray
    origins: np.ndarray
    labels: list[bytes]
    """JSON values."""
    kept: np.ndarray | None = None
    """object [D, kept fields], where there are any."""
    word_starts: np.ndarray | None = None
    """bool [T], where words are stored."""

    @property
    def starts(self) -> np.ndarray:
        """int64 [D + 1]: where each document starts in `tokens`."""
        return self.sentences[self.documents]

    def select(self, keep: np.ndarray) -> "DocumentArrays":
        """The documents where the bool array `keep` is true."""
        if keep.all():
            return self
        counts, lengths = np.diff(self.documents), np.diff(self.sentences)
        kept_sentences = np.repeat(keep, counts)
        kept_tokens = np.repeat(kept_sentences, lengths)
        return self._replace(
            tokens=self.tokens[kept_tokens],
            sentences=offsets_of(lengths[kept_sentences]),
            documents=offsets_of(counts[keep]),
            hashes=self.hashes[keep],
            origins=self.origins[keep],
            kept=None if self.kept is None else self.kept[keep],
            word_starts=None if self.word_starts is None else self.word_starts[kept_tokens],
        )


def make_origins(
    files: Sequence[tuple[str | None, int]], lines: Sequence[int], ids: Sequence[str | int | None]
) -> tuple[np.ndarray, list[bytes]]:
    """`origins` and `labels`, from pairs of (file, number of documents). `ids` may be empty."""
    origins = np.full((len(lines), 4), -1, np.int64)
    labels = [msgspec.json.encode(name) for name, _ in files]
    numbers = [-1 if name is None else number for number, (name, _) in enumerate(files)]
    origins[:, FILE] = np.repeat(numbers, [count for _, count in files]) if files else -1
    origins[:, LINE] = lines
    if ids:
        origins[:, NUMBER] = integers = [_integer(value) for value in ids]
        spelled = [
            row for row, value in enumerate(ids) if value is not None and (value != integers[row] or value == -1)
        ]
        origins[spelled, LABEL] = np.arange(len(labels), len(labels) + len(spelled))
        labels += [msgspec.json.encode(ids[row]) for row in spelled]
    return origins, labels


def _integer(value: str | int | None) -> int:
    # CSV and WikiExtractor can only spell a number as text. "007" is a name, not a number.
    if isinstance(value, str) and len(value) < 20 and value.isdecimal() and str(int(value)) == value:
        value = int(value)
    return value if isinstance(value, int) and 0 <= value < 1 << 63 else -1


Entry = dict[str, Any]
"""A shard as the manifest lists it."""


class ShardWriter(ExitStack):
    """Streams documents into one shard. Its bytes do not depend on how many are added at a time."""

    def __init__(
        self, folder: Path, scratch: Path, dtype: str, kinds: Kinds | None = None, words: bool = False
    ) -> None:
        super().__init__()
        self._kinds = kinds or {}
        self._columns = [ColumnWriter(kind) for kind in self._kinds.values()]
        self._folder, self._dtype = folder, dtype
        self._temporary = scratch / f"{secrets.token_hex(6)}.tmp"
        self._temporary.mkdir()
        self.callback(shutil.rmtree, self._temporary, ignore_errors=True)
        self.counts = {"documents": 0, "sentences": 0, "tokens": 0, "label_bytes": 0}
        self._last_file = (b"", -1)
        self._features = {"words": True} if words else {}
        self._odd_bits = np.empty(0, bool)
        """Word starts that don't fill a byte yet."""
        self._files = {}
        for name in array_types(self.counts | self._features, dtype):
            self._files[name] = self.enter_context(open(self._temporary / f"{name}.npy", "wb"))  # noqa: SIM115
            self._files[name].write(bytes(HEADER_BYTES + (8 if name in ("sentences", "documents") else 0)))

    def add(self, added: DocumentArrays) -> None:
        origins, labels = self._place_labels(added)
        arrays = {
            "tokens": added.tokens.astype(self._dtype, copy=False),
            "sentences": added.sentences[1:] + self.counts["tokens"],
            "documents": added.documents[1:] + self.counts["sentences"],
            "hashes": added.hashes,
            "origins": origins,
            "labels": np.frombuffer(labels, np.uint8),
        }
        if added.word_starts is not None:
            bits = np.concatenate([self._odd_bits, added.word_starts])
            whole, self._odd_bits = np.split(bits, [len(bits) // 8 * 8])
            arrays["words"] = np.packbits(whole, bitorder="little")
        for column, values in zip(self._columns, () if added.kept is None else added.kept.T, strict=True):
            column.add(values)
        for name, array in arrays.items():
            self._files[name].write(np.ascontiguousarray(array).data)
        for count, name in zip(self.counts, ("documents", "sentences", "tokens", "labels"), strict=True):
            self.counts[count] += len(arrays[name])

    def _place_labels(self, added: DocumentArrays) -> tuple[np.ndarray, bytes]:
        """The origins with offsets into the shard's labels, and the label bytes to append.

        Labels are in order of first use. A file's name is written once for consecutive documents from it.
        """
        origins, labels = added.origins.copy(), bytearray()
        firsts = np.flatnonzero(np.diff(origins[:, FILE], prepend=-2)).tolist()
        for first, end in zip(firsts, [*firsts[1:], len(origins)], strict=False):
            same_file = origins[first:end]
            if same_file[0, FILE] >= 0:
                name = added.labels[same_file[0, FILE]]
                if name != self._last_file[0]:
                    self._last_file = name, self.counts["label_bytes"] + len(labels)
                    labels += name + b"\n"
                same_file[:, FILE] = self._last_file[1]
            spelled = same_file[:, LABEL] >= 0
            ids = [added.labels[index] + b"\n" for index in same_file[spelled, LABEL].tolist()]
            if ids:
                same_file[spelled, LABEL] = np.cumsum([self.counts["label_bytes"] + len(labels), *map(len, ids[:-1])])
                labels += b"".join(ids)
        return origins, bytes(labels)

    def finish(self, number: int) -> Entry:
        if len(self._odd_bits):
            self._files["words"].write(np.packbits(self._odd_bits, bitorder="little").data)
        for name, (dtype, shape) in array_types(self.counts | self._features, self._dtype).items():
            with self._files[name] as file:
                file.seek(0)
                file.write(npy_header(dtype, shape))
        names = [f"{name}.npy" for name in self._files]
        names += [name for place, column in enumerate(self._columns) for name in column.write(self._temporary, place)]
        files = {name: file_checksum(self._temporary / name) for name in names}
        columns = {"columns": self._kinds} if self._kinds else {}
        entry: Entry = {**self.counts, **self._features, **columns, "files": files}
        entry = {"name": shard_name(number, files), **with_tables(self._temporary, entry, self._dtype)}
        move_files(self._temporary, self._folder / SHARDS / entry["name"], synced(self._temporary))
        return entry


def with_tables(folder: Path, entry: Entry, dtype: str, *, to: Path | None = None) -> Entry:
    """Write the range checksums of the shard in `folder`, there or `to` another folder, and list them in its entry."""
    tables = StoredShard(str(folder), entry, dtype).make_tables()
    for name, table in tables.items():
        write_file((to or folder) / name, table)
    return {**entry, "files": entry["files"] | {name: checksum(table) for name, table in tables.items()}}


def shard_name(number: int, files: dict[str, str]) -> str:
    """Named by content, so a new corpus can be written beside the one it replaces. Checksum tables don't count."""
    content = "".join(digest for name, digest in files.items() if name.removesuffix(".npy") not in TABLES)
    return f"{number:05d}-{checksum(content.encode())[:12]}"


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    config = json.dumps(tokenizer.config(), indent=1, sort_keys=True) + "\n"
    return {"tokenizer.json": tokenizer.json.encode(), "tokenizer_config.json": config.encode()}


@cache
def library_versions() -> dict[str, str]:
    return {"maskloom": __version__, "tokenizers": metadata.version("tokenizers")}


def make_manifest(
    tokenizer: Tokenizer, shards: Sequence[Entry], files: dict[str, str], builds: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    features = ["words"] if any(shard.get("words") for shard in shards) else []
    names = "tokens", "sentences", "documents", *features
    content = [shard["files"][f"{name}.npy"] for shard in shards for name in names]
    return {
        "format": FORMAT,
        "version": VERSION,
        "required_features": features,
        "digest": checksum(" ".join([tokenizer.digest, *content]).encode()),
        "counts": {name: sum(shard[name] for shard in shards) for name in ("documents", "sentences", "tokens")},
        "token_dtype": token_dtype(tokenizer.vocab_size),
        "tokenizer": tokenizer.describe(),
        "builds": list(builds),
        "files": files,
        "shards": list(shards),
    }
