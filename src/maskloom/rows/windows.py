"""Divides a corpus's text into blocks, counts each block's rows under one recipe, and cuts windows of blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.placing import GROUP, Placed, spread_of, table_of
from maskloom.corpus.saved_counts import counted_once, is_saving
from maskloom.corpus.shard import BLOCK_TOKENS, Block, block_scale
from maskloom.errors import DataError, OptionError
from maskloom.rows.cutter import BlockRows, Cutter
from maskloom.rows.cutting import CUT, SEPARATOR, DamagedTokens, count_tokens, edge_tokens
from maskloom.rows.row_kinds import Chunks
from maskloom.rows.spans import Window
from maskloom.rows.text_checks import has_special_edges
from maskloom.rows.token_account import TokenAccount
from maskloom.storage.files import usable_cores
from maskloom.storage.parallel import in_parallel
from maskloom.storage.remote.range_cache import RANGE_BYTES

STREAM_VERSION = 1
"""Names the rules of cutting, packing, ordering and masking. Saved states and cached counts carry it."""

MIN_CACHED_TOKENS = 32 * BLOCK_TOKENS
"""Less text is counted in milliseconds."""

ANY_SHARD = -1
"""The shard number of a block whose text may be in any shard. Its plan defines what `first` and `end` mean."""

_FIELDS = (
    *Block._fields,
    "rows",
    "sequences",
    "documents",
    "documents_used",
    "documents_with_sentences",
    "tokens",
    "tokens_used",
    "separators",
    "cuts",
    "groups",
    "spread",
)
BLOCK_COUNTS = np.dtype([(name, "<i8") for name in _FIELDS])


_BLOCKS_TO_A_TASK = 64
_DONORS = 64
_FEW_DOCUMENTS = 4096
_PARTS_OF_A_WINDOW = ("rows", "cuts", "groups")


def place(corpus: Corpus, stored: np.ndarray, documents: np.ndarray) -> Placed:
    """Whole documents, given by their stored numbers and by their numbers in a view."""
    if corpus.stored.is_remote:
        from maskloom.corpus.remote_placing import fetch_stretches

        return fetch_stretches(corpus, stored, documents)
    return Placed(table_of(corpus).stretches(stored, documents), table_of(corpus).groups)


def stretches_of(corpus: Corpus, documents: np.ndarray) -> Placed:
    return place(corpus, corpus.members.at(documents), documents)


def _edges(placed: Placed) -> np.ndarray:
    if placed.fetched is None:
        return edge_tokens(placed.groups, placed.stretches)
    from maskloom.corpus.remote_placing import fetch_edges

    return fetch_edges(placed.fetched, placed.stretches)


class RowPlan(ABC):
    """Numbers the blocks that have rows. A subclass says which text a block holds."""

    def __init__(self, corpus: Corpus, cutter: Cutter) -> None:
        self.corpus, self.cutter = corpus, cutter
        self._reads_edges = cutter.may_repeat_edges and has_special_edges(corpus)

    def adopt(self, counts: np.ndarray) -> None:
        """Take the counts (BLOCK_COUNTS for each block, in order), total them, and keep the blocks that have rows."""
        rows, sequences, used = (int(counts[name].sum()) for name in ("rows", "sequences", "tokens_used"))
        framing = sequences * self.cutter.frame.size + int(counts["separators"].sum())
        padding = rows * self.cutter.shape.seq_len - used - framing
        self.account = TokenAccount(rows, sequences, used, int(counts["tokens"].sum()) - used, framing, padding)
        self._counts = counts[counts["rows"] > 0]

    @property
    def rows_per_block(self) -> np.ndarray:
        return self._counts["rows"]

    @abstractmethod
    def stretches(self, block: Block) -> Placed: ...

    def count(self, blocks: Sequence[Block]) -> np.ndarray:
        def count_some(first: int) -> np.ndarray:
            return np.array(list(map(self._count, blocks[first : first + _BLOCKS_TO_A_TASK])), BLOCK_COUNTS)

        if self.corpus.stored.is_remote:
            return np.array(self.corpus.stored.each(self._count, blocks), BLOCK_COUNTS)
        firsts = range(0, max(1, len(blocks)), _BLOCKS_TO_A_TASK)
        return np.concatenate(in_parallel(count_some, firsts, min(8, usable_cores())))

    def cached(self, tokens: int, key: tuple[Any, ...], count: Callable[[], np.ndarray]) -> np.ndarray:
        """`count()`, from the cache if possible. Counts of fewer than MIN_CACHED_TOKENS `tokens` are not cached."""
        if tokens < MIN_CACHED_TOKENS:
            return count()
        corpus, cutter = self.corpus, self.cutter
        data = corpus.digest, corpus.tokenizer.digest, [shard.num_documents for shard in corpus.shards]
        key = STREAM_VERSION, _FIELDS, data, cutter.key(self._reads_edges), cutter.length, cutter.seed, *key
        return np.frombuffer(counted_once(corpus, key, lambda: count().tobytes()), BLOCK_COUNTS)

    def cut(self, placed: Placed, shard: int, to_use: bool = False) -> BlockRows:
        """Cut placed text into rows. `to_use` means that the rows will be made, and not just counted.

        Remote text first needs its word starts: in over-long sentences, or in all if pairs are `to_use`.
        """
        cutter = self.cutter
        if placed.fetched is not None and not isinstance(cutter.rows, Chunks):
            from maskloom.corpus.remote_placing import mark_word_starts

            longer_than = 0 if to_use and cutter.shape.pair_task else cutter.limit
            mark_word_starts(placed.fetched, cutter.tokenizer.token_flags, longer_than)
        try:
            return cutter.cut(placed.groups, placed.stretches, shard, _edges(placed) if self._reads_edges else None)
        except DamagedTokens as damage:
            table_of(self.corpus).report_damage(damage.group)

    def _count(self, block: Block) -> tuple[int, ...]:
        placed = self.stretches(block)
        stretches, (cuts, row_firsts, stored_ends) = placed.stretches, self.cut(placed, block.shard)
        rows = len(row_firsts) - 1
        text = cuts if self.cutter.separator is None else cuts[cuts["document"] != SEPARATOR]
        return (
            *block,
            rows,
            rows if self.cutter.across else len(text),
            len(stretches),
            len(text) - int(np.count_nonzero(text["ordinal"])),
            int(np.count_nonzero(stretches["sentences"] > 1)),
            count_tokens(stretches),
            text["length"].sum() + stored_ends,
            len(cuts) - len(text) - stored_ends,
            len(cuts),
            *spread_of(stretches),
        )

    def window(self, numbers: list[int]) -> "BlockWindow":
        return BlockWindow(self, self._counts[numbers])

    def donors(self, document: int) -> tuple[Placed, np.ndarray]:
        """Cuts of other documents. A window of a single document draws its random Bs from them."""
        documents = np.unique(np.linspace(0, len(self.corpus) - 1, _DONORS).astype(np.int64))
        placed = stretches_of(self.corpus, documents[documents != document])
        stretches = placed.stretches
        stretches["end"] = np.minimum(stretches["end"], stretches["start"] + np.int64(4 * self.cutter.limit))
        if not len(cuts := self.cut(placed, ANY_SHARD, to_use=True).cuts):
            raise _one_document()
        return placed, cuts

    def bytes_to_hold(self, blocks: int) -> int:
        """About how much of a remote corpus two windows of so many blocks read."""
        shards: Any = self.corpus.shards
        per_token = sum(shard.bytes_for_rows for shard in shards) / self.corpus.stored.num_tokens
        sizes = self._counts["spread"] * per_token + self._counts["groups"] * RANGE_BYTES
        return int(min(sizes.sum(), 2 * blocks * sizes.mean()))


class BlockWindow:
    """The rows of some blocks, numbered consecutively. Any thread may cut any block; cutting one twice is harmless."""

    def __init__(self, plan: RowPlan, counts: np.ndarray) -> None:
        if counts["cuts"].sum() >= 1 << 31:
            raise OptionError(f"a window of {len(counts):,} blocks has too many sequences. Lower shuffle_window.")
        self._plan, self._blocks = plan, [Block(*block) for block in counts[list(Block._fields)].tolist()]
        self._rows, self._cuts, self._groups = (np.append(0, np.cumsum(counts[name])) for name in _PARTS_OF_A_WINDOW)
        self.is_remote, self._is_paired = plan.corpus.stored.is_remote, plan.cutter.shape.pair_task is not None
        groups = np.zeros(self._groups[-1], GROUP) if self.is_remote else table_of(plan.corpus).groups
        self.arrays = Window(groups, np.empty(self._cuts[-1], CUT), np.zeros(self._rows[-1] + 1, np.int32))
        self._uncut = np.ones(len(counts), bool)
        self._memory: list[Any] = []

    def begin(self) -> None:
        """Cut the blocks before the first row is drawn. Remote blocks are cut on demand, unless pairs need them all."""
        if self.is_remote and not self._is_paired:
            return
        self._plan.corpus.stored.each(self._cut, np.flatnonzero(self._uncut).tolist())
        groups, cuts, row_firsts = self.arrays
        if self._plan.cutter.shape.pair_task == "nsp" and (cuts["document"] == cuts["document"][0]).all():
            placed, donors = self._plan.donors(cuts["document"][0])
            if placed.fetched is not None:
                donors["group"] += len(groups)
                groups = np.concatenate([groups, placed.groups])
            self._memory.append(placed.fetched)
            self.arrays = Window(groups, np.concatenate([cuts, donors]), row_firsts)

    @property
    def is_whole(self) -> bool:
        return not self._uncut.any()

    def errands(self, rows: np.ndarray) -> list[Callable[[], None]]:
        """Functions that cut the still uncut blocks of these rows."""
        indices = np.unique(np.searchsorted(self._rows, rows, "right") - 1)
        return [partial(self._cut, index) for index in indices[self._uncut[indices]].tolist()]

    def chores(self) -> list[Callable[[], None]]:
        """Functions that cut every block, and download it if it is remote, so that no row has to wait."""
        return [partial(self._prepare, index) for index in range(len(self._blocks))]

    def _prepare(self, index: int) -> None:
        self._cut(index)
        if self.is_remote:
            from maskloom.corpus.remote_placing import fetch_cuts

            fetch_cuts(self.arrays.groups, self.arrays.cuts[self._cuts[index] : self._cuts[index + 1]])

    def _cut(self, index: int) -> None:
        if not self._uncut[index]:
            return
        block, corpus = self._blocks[index], self._plan.corpus
        placed = self._plan.stretches(block)
        cuts, row_firsts, _ = self._plan.cut(placed, block.shard, to_use=True)
        (row, row_end), (cut, cut_end), (group, group_end) = (
            firsts[index : index + 2].tolist() for firsts in (self._rows, self._cuts, self._groups)
        )
        if (len(row_firsts), len(cuts)) != (row_end - row + 1, cut_end - cut):
            name = corpus.location if block.shard == ANY_SHARD else corpus.shards[block.shard].name
            raise DataError(f"{name} has changed since its rows were counted. Run `maskloom verify` on the data.")
        if placed.fetched is not None:
            first = placed.stretches["group"][0]
            self.arrays.groups[group:group_end] = placed.groups[first : first + group_end - group]
            cuts["group"] += group - first
            if self._is_paired or corpus.has_words:
                self._memory.append(placed.fetched if self._is_paired else [each.bits for each in placed.fetched])
        self.arrays.cuts[cut:cut_end].view(np.int32)[:] = cuts.view(np.int32)
        self.arrays.row_firsts[row : row_end + 1] = cut + row_firsts
        self._uncut[index] = False


class EpochPlan(RowPlan):
    """All of a corpus's text. Counting is the only pass over all its offsets, so the counts are cached.

    A block is a range of one shard's documents. In a selection it is a range of the selected documents, so that the
    others are never read.
    """

    def __init__(self, corpus: Corpus, cutter: Cutter) -> None:
        super().__init__(corpus, cutter)
        self._first_documents: dict[tuple[int, int], int] | None = None
        # A small view is counted sooner than a cache entry is written, unless its offsets must be downloaded.
        is_small = corpus.selected is not None and len(corpus) <= _FEW_DOCUMENTS and corpus.num_tokens < BLOCK_TOKENS
        is_quick = is_small and not (corpus.stored.is_remote or is_saving())
        counts = self.cached(0 if is_quick else corpus.stored.num_tokens, (), lambda: self.count(self._blocks()))
        _check_rows_exist(counts, cutter)
        self.adopt(counts)
        if corpus.splits and corpus.selected is None:
            firsts = (np.cumsum(counts["documents"]) - counts["documents"]).tolist()
            self._first_documents = dict(zip(counts[["shard", "first"]].tolist(), firsts, strict=True))

    def _blocks(self) -> list[Block]:
        corpus, scale = self.corpus, block_scale(self.cutter.shape.seq_len)
        if corpus.selected is None:
            return list(corpus.blocks(scale))
        if (count := round(corpus.num_tokens / (BLOCK_TOKENS * scale))) < 2:
            return [Block(ANY_SHARD, 0, len(corpus))]
        ends = np.cumsum(corpus.stored.lengths[corpus.selected])
        edges = sorted(
            {0, len(corpus), *np.searchsorted(ends, corpus.num_tokens // count * np.arange(1, count)).tolist()}
        )
        return [Block(ANY_SHARD, first, end) for first, end in pairwise(edges)]

    def stretches(self, block: Block) -> Placed:
        corpus = self.corpus
        if block.shard == ANY_SHARD:
            return stretches_of(corpus, np.arange(block.first, block.end))
        stored = corpus.stored.firsts[block.shard] + corpus.kept(*block)
        if self._first_documents is None:  # a side of a split is numbered once it is counted
            return place(corpus, stored, stored)
        return place(corpus, stored, self._first_documents[block[:2]] + np.arange(len(stored)))

    def window(self, numbers: list[int]) -> BlockWindow:
        if self.cutter.shape.pair_task == "nsp" and self._counts["documents_used"][numbers].sum() < 2:
            numbers = [*numbers, (numbers[0] + 1) % len(self._counts)]  # only to draw random Bs from
        return super().window(numbers)


def _one_document() -> OptionError:
    return OptionError(
        'Pairs(task="nsp") takes random Bs from other documents, but there is only one document. '
        'Use task="sop", or build the corpus so that its text is several documents.'
    )


def _check_rows_exist(counts: np.ndarray, cutter: Cutter) -> None:
    documents, tokens = int(counts["documents"].sum()), int(counts["tokens"].sum())
    if not tokens:
        raise OptionError("the corpus has no text. If it is one side of a split, give that side a larger share.")
    if cutter.shape.pair_task and not counts["documents_with_sentences"].any():
        raise OptionError(
            f"Pairs needs a sentence that follows another, but each of the {documents:,} documents is one sentence. "
            'Build the corpus with split="sentence" or "line", from documents of several sentences.'
        )
    if not counts["rows"].any():
        raise OptionError(
            f"{cutter.rows} at seq_len={cutter.length} drops all {tokens:,} tokens of the corpus. "
            'Lower seq_len or min_tokens, or use tail="pad".'
        )
    if cutter.shape.pair_task == "nsp" and counts["documents_used"].sum() < 2:
        raise _one_document()
