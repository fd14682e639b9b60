"""Documents in memory, on their way into a shard."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from maskloom.corpus.stored import FILE, LABEL, LINE, NUMBER
from maskloom.tokenizer.encoded import offsets_of


class Part(NamedTuple):
    """Arrays as in a shard, except that the FILE and LABEL columns of `origins` index `labels`."""

    tokens: np.ndarray
    sentences: np.ndarray
    documents: np.ndarray
    hashes: np.ndarray
    origins: np.ndarray
    labels: list[bytes]
    """JSON values."""

    @property
    def starts(self) -> np.ndarray:
        """int64 [D + 1]: where each document starts in `tokens`."""
        return self.sentences[self.documents]

    def cut(self, first: int, end: int) -> "Part":
        documents = self.documents[first : end + 1]
        sentences = self.sentences[documents[0] : documents[-1] + 1]
        tokens, rows = self.tokens[sentences[0] : sentences[-1]], slice(first, end)
        sentences, documents = sentences - sentences[0], documents - documents[0]
        return Part(tokens, sentences, documents, self.hashes[rows], self.origins[rows], self.labels)

    def select(self, keep: np.ndarray) -> "Part":
        """The documents where the bool array `keep` is true."""
        if keep.all():
            return self
        counts, lengths = np.diff(self.documents), np.diff(self.sentences)
        kept_sentences = np.repeat(keep, counts)
        tokens = self.tokens[np.repeat(kept_sentences, lengths)]
        sentences, documents = offsets_of(lengths[kept_sentences]), offsets_of(counts[keep])
        return Part(tokens, sentences, documents, self.hashes[keep], self.origins[keep], self.labels)


def token_dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 1 << 16 else "<u4"


def hash_documents(tokens: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """uint64 [D]: XXH3 of each document's ids as they are stored."""
    view, digest = tokens.data, xxhash.xxh3_64_intdigest
    return np.array([digest(view[start:end]) for start, end in pairwise(starts.tolist())], np.uint64)


def make_origins(
    files: Sequence[tuple[str | None, int]], lines: Sequence[int], ids: Sequence[str | int | None]
) -> tuple[np.ndarray, list[bytes]]:
    """A part's `origins` and `labels`, from runs of (file, number of documents). `ids` may be empty."""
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
