"""Shards and blocks.

A shard is some documents as flat arrays, whichever files hold them. A block is about a million tokens of whole
documents in one shard: the unit of cutting, packing and counting.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash

from maskloom.corpus.columns import Column
from maskloom.errors import DataError


@dataclass(frozen=True)
class Origin:
    """Where a document came from."""

    file: str | None
    line: int | None
    """From 1; the record's number where the file has no lines."""
    id: str | int | None
    """The value of `id_field`."""


class Shard(ABC):
    """Arrays are loaded on first use. Take their values through `read`, which checks them.

    Besides those below, there is `hashes`, uint64 [D]: a hash of each document's content.
    """

    is_remote = False

    def __init__(self, name: str, num_documents: int, num_tokens: int) -> None:
        self.name = name
        self.num_documents = num_documents
        self.num_tokens = num_tokens
        self.column_kinds: dict[str, str | None] = {}
        """Kept field → "string", "number" or "boolean"; None if every value is missing."""
        self.has_words = False
        """Whether it stores which tokens start a word."""
        self._arrays: dict[str, np.ndarray] = {}

    @abstractmethod
    def load(self, name: str) -> np.ndarray:
        """The array of this name: aligned, contiguous and of the right length. Its values are checked by the reader."""

    @abstractmethod
    def origin(self, document: int) -> Origin: ...

    def integer_ids(self, documents: np.ndarray) -> np.ndarray:
        """int64: the user's id of each of these documents where it is a non-negative integer, else -1."""
        return np.full(len(documents), -1, np.int64)

    def column(self, name: str) -> Column:
        """A kept field, or `file`."""
        return Column("string", np.zeros(self.num_documents), [self.name])

    def array(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            self._arrays.setdefault(name, self.load(name))  # the first thread's array wins
        return self._arrays[name]

    def read(self, name: str, first: int, end: int) -> np.ndarray:
        """`array(name)[first:end]`, checked against whatever checksums the shard has for parts of it."""
        return self.array(name)[first:end]

    def length(self, name: str) -> int:
        return len(self.array(name))

    def glance(self, start: int, end: int) -> np.ndarray:
        """Tokens that may be unchecked, if that is quicker. Use them only to decide on a warning."""
        return self.tokens[start:end]

    def word_bits(self, start: int, end: int) -> np.ndarray:
        """uint8: the bytes that hold the bits of these tokens, checked."""
        return self.read("words", int(start) // 8, -(-int(end) // 8))

    def word_starts(self, start: int, end: int) -> np.ndarray:
        """uint8: 1 for each of these tokens that starts a word. Empty where words are not stored."""
        if not self.has_words:
            return np.empty(0, np.uint8)
        return np.unpackbits(self.word_bits(start, end), bitorder="little")[start % 8 :][: end - start]

    def sums_address(self) -> int:
        """The `address_of_sums` of its tokens, or 0 where it has no such sums."""
        return 0

    @property
    def tokens(self) -> np.ndarray:
        """uint16 or uint32 [T]: every document's ids, back to back."""
        return self.array("tokens")

    @property
    def sentences(self) -> np.ndarray:
        """int64 [S + 1]: sentence s is `tokens[sentences[s]:sentences[s + 1]]`."""
        return self.array("sentences")

    @property
    def documents(self) -> np.ndarray:
        """int64 [D + 1]: document d is sentences `documents[d]` up to `documents[d + 1]`."""
        return self.array("documents")

    def offsets(self, first: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """Checked views of `documents[first:end + 1]` and of the `sentences` that they span."""
        documents = self.read("documents", first, end + 1)
        self._check("document", documents, self.length("sentences") - 1, first == 0, end == self.num_documents)
        sentences = self.read("sentences", int(documents[0]), int(documents[-1]) + 1)
        self._check("sentence", sentences, self.length("tokens"), first == 0, end == self.num_documents)
        return documents, sentences

    def lengths(self, first: int, end: int) -> np.ndarray:
        """int64: the length in tokens of each of these documents."""
        documents, sentences = self.offsets(first, end)
        return np.diff(sentences[documents - documents[0]])

    def _check(self, kind: str, offsets: np.ndarray, total: int, at_start: bool, at_end: bool) -> None:
        inside = offsets[0] >= 0 and offsets[-1] <= total and not (offsets[1:] < offsets[:-1]).any()
        if not inside or (at_start and offsets[0] != 0) or (at_end and offsets[-1] != total):
            raise damaged_offsets(self.name, kind)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_arrays": {}}


def token_dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 1 << 16 else "<u4"


def counting_from(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of these starts and lengths, end to end."""
    return np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def hash_documents(tokens: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """uint64 [D]: XXH3 of each document's ids as they are stored."""
    view, digest = tokens.data, xxhash.xxh3_64_intdigest
    return np.array([digest(view[start:end]) for start, end in pairwise(starts.tolist())], np.uint64)


BLOCK_TOKENS = 1 << 20
MAX_BLOCK_TOKENS = (1 << 31) - 1


class Block(NamedTuple):
    shard: int
    first: int
    end: int
    """The shard's documents `first` up to `end`, before any view."""


class BlockText(NamedTuple):
    """A block's arrays, checked, so that kernels may trust them."""

    tokens: np.ndarray
    offsets: np.ndarray
    """int64: sentence s starts at `tokens[offsets[s] - offsets[0]]`."""
    firsts: np.ndarray
    ends: np.ndarray
    """int64: the block's d-th document of this view is sentences `firsts[d]` up to `ends[d]`."""
    word_starts: np.ndarray


def block_scale(seq_len: int) -> int:
    """How many times longer blocks are for long rows. A block's last row is half empty, so it needs many rows."""
    return max(1, seq_len // 2048)


def too_long_for_a_block(shard: Shard, document: int) -> DataError:
    return DataError(f"{shard.name}: a document near number {document} has some 2^31 tokens or more. Split it.")


def bad_token(where: str, token: int, vocab_size: int) -> DataError:
    return DataError(
        f"{where}: token id {token} is outside the vocabulary of {vocab_size:,}. Either the tokenizer is not the one "
        "that made this data, or a file is damaged: run `maskloom verify` on it."
    )


def check_ids(where: str, tokens: np.ndarray, vocab_size: int) -> None:
    highest = int(tokens.max(initial=0))
    if highest >= vocab_size:
        raise bad_token(where, highest, vocab_size)


def damaged_offsets(where: str, kind: str) -> DataError:
    return DataError(
        f"{where}: its {kind} offsets are out of order or out of range, so the file is damaged. "
        "Run `maskloom verify` on the data, then copy or build it again."
    )


def damaged_sums(where: str) -> DataError:
    return DataError(
        f"{where}: the tokens do not match their sums. Run `maskloom verify --add-checksums` on the corpus: it names a "
        "damaged file of data, and mends the sums if it is they that are damaged."
    )
