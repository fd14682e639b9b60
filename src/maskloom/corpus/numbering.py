"""Numbering documents: through all of a corpus's shards, and within a view of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from maskloom.corpus.columns import Column, join_columns
from maskloom.corpus.shard import Shard
from maskloom.storage.parallel import MOST_THREADS, Answer, Item, in_parallel

if TYPE_CHECKING:
    from maskloom.corpus.placing import Placement

DOCUMENTS_AT_ONCE = 1 << 16


class StoredDocuments:
    """All the documents of some shards. A corpus and its views share one, and so read each column once."""

    def __init__(self, shards: Sequence[Shard], digest: str) -> None:
        self.shards, self.digest = list(shards), digest
        self.firsts = np.cumsum([0, *(shard.num_documents for shard in shards)])
        """The stored number of each shard's first document, with a closing entry."""
        self.num_tokens = sum(shard.num_tokens for shard in shards)
        self.is_remote = any(shard.is_remote for shard in shards)
        self._columns: dict[str, Column] = {}

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredDocuments, (self.shards, self.digest)

    def each(self, read: Callable[[Item], Answer], items: Sequence[Item], threads: int = 1) -> list[Answer]:
        """As `map` on so many threads, or on many where reading means waiting for a server."""
        return in_parallel(read, items, MOST_THREADS if self.is_remote else threads, lazily=self.is_remote)

    @property
    def placement(self) -> "Placement":
        """Made on first use, since it imports Numba. Kernels hold its addresses, so the first thread's wins."""
        if "_placement" not in self.__dict__:
            from maskloom.corpus.placing import Placement
            from maskloom.corpus.remote_placing import RemotePlacement

            kind = RemotePlacement if self.is_remote else Placement
            self.__dict__.setdefault("_placement", kind(self.shards, self.firsts, self.digest))
        return self.__dict__["_placement"]

    def ranges(self) -> Iterator[tuple[int, int, int]]:
        """All documents in chunks, each as (shard number, first document, end) within that shard."""
        for number, shard in enumerate(self.shards):
            for first in range(0, shard.num_documents, DOCUMENTS_AT_ONCE):
                yield number, first, min(first + DOCUMENTS_AT_ONCE, shard.num_documents)

    def by_shard(self, stored: np.ndarray) -> Iterator[tuple[Shard, np.ndarray, np.ndarray]]:
        """Each shard that holds some of these documents, their places in `stored`, and their numbers in the shard."""
        numbers = np.searchsorted(self.firsts, stored, "right") - 1
        for number in np.unique(numbers).tolist():
            places = np.flatnonzero(numbers == number)
            yield self.shards[number], places, stored[places] - self.firsts[number]

    @cached_property
    def lengths(self) -> np.ndarray:
        """int64: every document's length in tokens."""
        parts = self.each(lambda some: self.shards[some[0]].lengths(*some[1:]), list(self.ranges()))
        return np.concatenate([np.empty(0, np.int64), *parts])

    @cached_property
    def hashes(self) -> np.ndarray:
        parts = self.each(lambda shard: shard.read("hashes", 0, shard.num_documents), self.shards)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    @property
    def column_names(self) -> list[str]:
        everywhere = set.intersection(*(set(shard.column_kinds) for shard in self.shards))
        return [*sorted(everywhere), "tokens", "file"]

    def column(self, name: str) -> Column:
        """One of `column_names`."""
        if name == "tokens":
            return Column("number", self.lengths, [])
        if name not in self._columns:
            self._columns[name] = join_columns(name, self.each(lambda shard: shard.column(name), self.shards))
        return self._columns[name]


def slowest(corpora: Iterable[StoredDocuments]) -> StoredDocuments:
    """The one whose `placement` can serve rows from all of them."""
    return max(corpora, key=lambda stored: stored.is_remote)


class Members(NamedTuple):
    """The stored numbers of a view's documents. Where it has most of them, only the others are listed."""

    listed: np.ndarray
    size: int
    gaps: np.ndarray | None = None
    """Set if `listed` holds the documents outside the view: how many members come before each of those."""

    @classmethod
    def all_but(cls, others: np.ndarray, total: int) -> "Members":
        return cls(others, total - len(others), others - np.arange(len(others)))

    def at(self, indices: np.ndarray) -> np.ndarray:
        return self.listed[indices] if self.gaps is None else indices + np.searchsorted(self.gaps, indices, "right")
