"""Documents as kernels see them: stretches of text, in groups that have been checked and placed in memory."""

from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from maskloom.corpus.checking import new_marks
from maskloom.corpus.corpus import Corpus
from maskloom.corpus.numbering import StoredDocuments
from maskloom.corpus.shard import BLOCK_TOKENS, MAX_BLOCK_TOKENS, Block, damaged_sums, too_long_for_a_block
from maskloom.kernels.jit import array_at, kernel

GROUP = np.dtype(
    [
        ("tokens", "i8"),  # an address, as are `offsets` and `documents`; below 0 if it is remote
        ("num_tokens", "i8"),
        ("width", "i8"),  # bytes per token
        ("offsets", "i8"),  # sentence s starts at token `offsets[s] - offsets[0]`
        ("num_offsets", "i8"),
        ("documents", "i8"),
        ("sums", "i8"),  # for `check_once`; 0 where there is nothing to check
        ("marks", "i8"),
        ("words", "i8"),  # for `bit_at`: the address of its first token's bit; 0 where words are not stored
        ("starts", "i8"),  # likewise, for cutting, which can't tell words from remote tokens
    ]
)
STRETCH = np.dtype(
    [
        ("document", "i8"),  # its number in the corpus or view
        ("group", "i4"),
        ("start", "i4"),  # among the group's tokens, as are the two ends
        ("end", "i4"),
        ("document_end", "i4"),
        ("sentence", "i4"),  # the document's first, among the group's
        ("sentences", "i4"),
    ]
)
"""A document, or a part of one."""


class Placed(NamedTuple):
    stretches: np.ndarray
    groups: np.ndarray
    fetched: list[Any] | None = None
    """Where the corpus is remote: for each group, the copies that it points into."""


class DocumentTable:
    """Groups of neighbouring stored documents. Each is checked when it is first needed, once in each process.

    Its addresses stay valid for as long as it lives. Two threads may place the same group, which does no harm.
    """

    def __init__(self, stored: StoredDocuments) -> None:
        self._shards, self._firsts = stored.shards, stored.firsts
        counts = np.diff(stored.firsts)
        tokens = np.array([max(1, shard.num_tokens) for shard in stored.shards])
        self._sizes = np.maximum(1, BLOCK_TOKENS * counts // tokens)
        self._first_groups = np.concatenate([[0], np.cumsum(-(-counts // self._sizes))])
        self.groups = np.zeros(self._first_groups[-1], GROUP)
        self._placed = np.zeros(len(self.groups), bool)
        self._marks: dict[int, tuple[np.ndarray, int]] = {}

    def stretches(self, stored: np.ndarray, documents: np.ndarray) -> np.ndarray:
        """Whole documents, given by their stored numbers and by their numbers in a view."""
        out = np.empty(len(stored), STRETCH)
        done = 0
        while (
            done := _fill(
                self._firsts, self._sizes, self._first_groups, self._placed, self.groups, stored, documents, done, out
            )
        ) < len(stored):
            self._place(int(out["group"][done]))
        return out

    def groups_of(self, stored: np.ndarray) -> np.ndarray:
        shards = np.searchsorted(self._firsts, stored, "right") - 1
        return self._first_groups[shards] + (stored - self._firsts[shards]) // self._sizes[shards]

    def _block(self, group: int) -> Block:
        number = int(np.searchsorted(self._first_groups, group, "right")) - 1
        first = (group - int(self._first_groups[number])) * (size := int(self._sizes[number]))
        return Block(number, first, min(first + size, self._shards[number].num_documents))

    def report_damage(self, group: int) -> NoReturn:
        number, first, end = self._block(group)
        shard = self._shards[number]
        shard.read("tokens", *shard.offsets(first, end)[1][[0, -1]].tolist())  # names the place, if tokens are damaged
        raise damaged_sums(shard.name)

    def _place(self, group: int) -> None:
        number, first, end = self._block(group)
        shard = self._shards[number]
        documents, offsets = shard.offsets(first, end)
        tokens = shard.tokens[offsets[0] : offsets[-1]]
        if max(len(tokens), len(offsets)) > MAX_BLOCK_TOKENS:
            raise too_long_for_a_block(shard, first)
        if number not in self._marks:
            self._marks.setdefault(number, new_marks(shard.tokens.ctypes.data, shard.tokens.nbytes))
        text = tokens.ctypes.data, len(tokens), tokens.itemsize, offsets.ctypes.data, len(offsets)
        words = 8 * shard.word_bits(*offsets[[0, -1]]).ctypes.data + offsets[0] % 8 if shard.has_words else 0
        self.groups[group] = (*text, documents.ctypes.data, shard.sums_address(), self._marks[number][1], words, words)
        self._placed[group] = True


_tables: "WeakKeyDictionary[StoredDocuments, DocumentTable]" = WeakKeyDictionary()


def table_of(corpus: Corpus) -> DocumentTable:
    """One for a corpus and all its views. It lives as long as they do."""
    return _tables.get(corpus.stored) or _tables.setdefault(corpus.stored, DocumentTable(corpus.stored))


def spread_of(stretches: np.ndarray) -> tuple[int, int]:
    """How many runs of stretches share a group, and how many stored tokens those runs span."""
    if not len(stretches):
        return 0, 0
    groups = stretches["group"]
    firsts = np.append(0, np.flatnonzero(groups[1:] != groups[:-1]) + 1)
    spans = np.maximum.reduceat(stretches["end"], firsts) - np.minimum.reduceat(stretches["start"], firsts)
    return len(firsts), int(spans.sum())


@kernel
def _fill(
    firsts: np.ndarray,
    sizes: np.ndarray,
    first_groups: np.ndarray,
    placed: np.ndarray,
    groups: np.ndarray,
    stored: np.ndarray,
    documents: np.ndarray,
    done: int,
    out: np.ndarray,
) -> int:
    """Stops at the first document whose group is not placed, and notes that group."""
    group = low = high = 0
    for index in range(done, len(stored)):
        number, stretch = stored[index], out[index]
        if not low <= number < high:
            shard, after = 0, len(sizes)
            while after - shard > 1:
                middle = (shard + after) // 2
                shard, after = (middle, after) if firsts[middle] <= number else (shard, middle)
            place = (number - firsts[shard]) // sizes[shard]
            group, low = first_groups[shard] + place, firsts[shard] + place * sizes[shard]
            high = min(low + sizes[shard], firsts[shard + 1])
        stretch["group"] = group
        if not placed[group]:
            return index
        starts = array_at(groups[group]["documents"], high - low + 1, np.int64)
        offsets = array_at(groups[group]["offsets"], groups[group]["num_offsets"], np.int64)
        first, end = starts[number - low] - starts[0], starts[number - low + 1] - starts[0]
        stretch["document"], stretch["sentence"], stretch["sentences"] = documents[index], first, end - first
        stretch["start"], stretch["end"] = offsets[first] - offsets[0], offsets[end] - offsets[0]
        stretch["document_end"] = stretch["end"]
    return len(stored)
