"""Divides a corpus's text into blocks, counts each block's rows under one recipe, and cuts windows of blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.placing import GroupCopy, Placed, Placement, WindowReads
from maskloom.corpus.saved_counts import counted_once, keeps_all_counts
from maskloom.corpus.shard import BLOCK_TOKENS, Block, block_scale
from maskloom.errors import DataError, OptionError
from maskloom.rows.cutter import BlockRows, Cutter
from maskloom.rows.cutting import CUT, SEPARATOR, DamagedTokens, count_tokens
from maskloom.rows.row_kinds import Chunks
from maskloom.rows.spans import Window
from maskloom.rows.text_checks import has_special_edges
from maskloom.rows.token_account import TokenAccount
from maskloom.storage.files import usable_cores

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


_BLOCKS_TO_A_THREAD = 64
_BLOCKS_FETCHED_TOGETHER = 64
_DONORS = 64
_FEW_DOCUMENTS = 4096
_PARTS_OF_A_WINDOW = ("rows", "cuts", "groups")


def slices_of(corpus: Corpus, documents: np.ndarray) -> Placed:
    return corpus.stored.placement.place(corpus.members.at(documents), documents)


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
        self.rows_per_block = self._counts["rows"]

    @property
    def placement(self) -> Placement:
        return self.corpus.stored.placement

    @abstractmethod
    def slices(self, block: Block) -> Placed: ...

    @abstractmethod
    def fetch_offsets(self, blocks: Sequence[Block]) -> None:
        """Where blocks lie beside or among each other, their offsets take far fewer requests together than apart."""

    def count(self, blocks: Sequence[Block]) -> np.ndarray:
        """BLOCK_COUNTS for each block."""
        counts = np.zeros(len(blocks), BLOCK_COUNTS)
        threads = min(8, usable_cores(), -(-len(blocks) // _BLOCKS_TO_A_THREAD))
        self.corpus.stored.each(lambda number: self._count(blocks[number], counts[number]), range(len(blocks)), threads)
        return counts

    def cached(self, tokens: int, key: tuple[Any, ...], count: Callable[[], np.ndarray]) -> np.ndarray:
        """`count()`, from the cache if possible. Counts of fewer than MIN_CACHED_TOKENS `tokens` are not cached."""
        if tokens < MIN_CACHED_TOKENS:
            return count()
        corpus, cutter = self.corpus, self.cutter
        data = corpus.digest, corpus.tokenizer.digest, [shard.num_documents for shard in corpus.shards]
        key = STREAM_VERSION, _FIELDS, data, cutter.key(self._reads_edges), cutter.length, cutter.seed, *key
        return np.frombuffer(counted_once(corpus, key, lambda: count().tobytes()), BLOCK_COUNTS)

    def cut(self, placed: Placed, shard: int, to_use: bool = False) -> BlockRows:
        """Cut placed text into rows. `to_use` means that the rows will be made, and not just counted."""
        cutter = self.cutter
        if not isinstance(cutter.rows, Chunks):  # an over-long sentence is cut between words, and so may any pair be
            longer_than = 0 if to_use and cutter.shape.pair_task else cutter.limit
            self.placement.find_word_starts(placed, cutter.tokenizer.token_flags, longer_than)
        edges = self.placement.edge_tokens(placed) if self._reads_edges else None
        try:
            return cutter.cut(placed.groups, placed.slices, shard, edges)
        except DamagedTokens as damage:
            self.placement.report_damage(damage.args[0])

    def _count(self, block: Block, out: np.void) -> None:
        placed = self.slices(block)
        slices, (cuts, row_firsts, stored_ends) = placed.slices, self.cut(placed, block.shard)
        text = cuts if self.cutter.separator is None else cuts[cuts["document"] != SEPARATOR]
        out["shard"], out["first"], out["end"] = block
        out["rows"], out["cuts"] = len(row_firsts) - 1, len(cuts)
        out["sequences"] = out["rows"] if self.cutter.across else len(text)
        out["documents"], out["documents_used"] = len(slices), len(text) - np.count_nonzero(text["ordinal"])
        out["documents_with_sentences"] = np.count_nonzero(slices["sentences"] > 1)
        out["tokens"], out["tokens_used"] = count_tokens(slices), text["length"].sum() + stored_ends
        out["separators"] = len(cuts) - len(text) - stored_ends
        if len(slices):  # how often the group changes, and how many stored tokens the slices span in each
            firsts = np.append(0, np.flatnonzero(slices["group"][1:] != slices["group"][:-1]) + 1)
            spans = np.maximum.reduceat(slices["end"], firsts) - np.minimum.reduceat(slices["start"], firsts)
            out["groups"], out["spread"] = len(firsts), spans.sum()

    def window(self, numbers: list[int]) -> "BlockWindow":
        first_rows = np.cumsum(self.rows_per_block) - self.rows_per_block
        return BlockWindow(self, self._counts[numbers], first_rows[numbers])

    def donors(self, document: int) -> tuple[Placed, np.ndarray]:
        """Cuts of other documents. A window of a single document draws its random Bs from them."""
        documents = np.unique(np.linspace(0, len(self.corpus) - 1, _DONORS).astype(np.int64))
        placed = slices_of(self.corpus, documents[documents != document])
        slices = placed.slices
        slices["end"] = np.minimum(slices["end"], slices["start"] + np.int64(4 * self.cutter.limit))
        cuts = self.cut(placed, ANY_SHARD, to_use=True).cuts
        if not len(cuts):
            raise _one_document()
        return placed, cuts

    def reads(self, window_blocks: int) -> WindowReads:
        return WindowReads(self.placement, self._counts["spread"], self._counts["groups"], window_blocks)


class BlockWindow:
    """The rows of some blocks, numbered consecutively. Any thread may cut any block; cutting one twice is harmless."""

    def __init__(self, plan: RowPlan, counts: np.ndarray, first_rows: np.ndarray) -> None:
        if counts["cuts"].sum() >= 1 << 31:
            raise OptionError(f"a window of {len(counts):,} blocks has too many sequences. Lower shuffle_window.")
        self._plan, self._blocks = plan, [Block(*block) for block in counts[list(Block._fields)].tolist()]
        self._rows, self._cuts, self._groups = (np.append(0, np.cumsum(counts[name])) for name in _PARTS_OF_A_WINDOW)
        self.first_rows = np.stack([self._rows[:-1], first_rows])
        """Each block's first row in the window, and then in the plan."""
        self.is_slow, self._is_paired = plan.placement.is_slow, plan.cutter.shape.pair_task is not None
        groups = plan.placement.window_groups(self._groups[-1])
        self.arrays = Window(groups, np.empty(self._cuts[-1], CUT), np.zeros(self._rows[-1] + 1, np.int32))
        self._uncut = np.ones(len(counts), bool)
        self._memory: list[GroupCopy | np.ndarray | None] = []

    def begin(self) -> None:
        """Cut the blocks before the first row is drawn. Slow blocks are cut on demand, unless pairs need them all."""
        if self.is_slow and not self._is_paired:
            return
        self._plan.corpus.stored.each(self._cut, np.flatnonzero(self._uncut).tolist())
        groups, cuts, row_firsts = self.arrays
        if self._plan.cutter.shape.pair_task == "nsp" and (cuts["document"] == cuts["document"][0]).all():
            placed, donors = self._plan.donors(cuts["document"][0])
            donors["group"] += len(groups)
            self._memory.append(placed.copy)
            self.arrays = Window(np.concatenate([groups, placed.groups]), np.concatenate([cuts, donors]), row_firsts)

    @property
    def is_whole(self) -> bool:
        return not self._uncut.any()

    def cut_jobs(self, rows: np.ndarray) -> list[Callable[[], None]]:
        """Functions that cut the still uncut blocks of these rows."""
        return self._cutters(np.unique(np.searchsorted(self._rows, rows, "right") - 1))

    def cutters(self) -> list[Callable[[], None]]:
        """Functions that cut every block."""
        return self._cutters(np.arange(len(self._blocks)))

    def _cutters(self, indices: np.ndarray) -> list[Callable[[], None]]:
        uncut, step = indices[self._uncut[indices]].tolist(), _BLOCKS_FETCHED_TOGETHER if self.is_slow else 1
        return [partial(self._cut_together, uncut[first : first + step]) for first in range(0, len(uncut), step)]

    def _cut_together(self, indices: list[int]) -> None:
        if len(indices) > 1:
            self._plan.fetch_offsets([self._blocks[index] for index in indices])
        self._plan.corpus.stored.each(self._cut, indices)

    def preparers(self) -> list[Callable[[], None]]:
        """Functions that get all tokens ready, so that no row has to wait. Empty until every block is cut."""
        blocks = (self.arrays.cuts[first:end] for first, end in pairwise(self._cuts.tolist()))
        return self._plan.placement.preparers(self.arrays.groups, blocks) if self.is_whole else []

    def _cut(self, index: int) -> None:
        if not self._uncut[index]:
            return
        block, corpus = self._blocks[index], self._plan.corpus
        placed = self._plan.slices(block)
        cuts, row_firsts, _ = self._plan.cut(placed, block.shard, to_use=True)
        (row, row_end), (cut, cut_end), (group, group_end) = (
            firsts[index : index + 2].tolist() for firsts in (self._rows, self._cuts, self._groups)
        )
        if (len(row_firsts), len(cuts)) != (row_end - row + 1, cut_end - cut):
            name = corpus.location if block.shard == ANY_SHARD else corpus.shards[block.shard].name
            raise DataError(f"{name} has changed since its rows were counted. Run `maskloom verify` on the data.")
        if placed.copy:
            first = placed.slices["group"][0]
            self.arrays.groups[group:group_end] = placed.groups[first : first + group_end - group]
            cuts["group"] += group - first
            if self._is_paired or corpus.has_words:
                self._memory.append(placed.copy if self._is_paired else placed.copy.bits)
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
        # A small view is counted sooner than a cache entry is written.
        is_small = corpus.selected is not None and len(corpus) <= _FEW_DOCUMENTS and corpus.num_tokens < BLOCK_TOKENS
        is_quick = is_small and not keeps_all_counts(corpus)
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
        count = round(corpus.num_tokens / (BLOCK_TOKENS * scale))
        if count < 2:
            return [Block(ANY_SHARD, 0, len(corpus))]
        ends = np.cumsum(corpus.stored.lengths[corpus.selected])
        edges = np.searchsorted(ends, corpus.num_tokens // count * np.arange(1, count)).tolist()
        return [Block(ANY_SHARD, first, end) for first, end in pairwise(sorted({0, *edges, len(corpus)}))]

    def slices(self, block: Block) -> Placed:
        stored = self._stored(block)
        if block.shard == ANY_SHARD:
            return self.placement.place(stored, np.arange(block.first, block.end))
        if self._first_documents is None:  # a side of a split is numbered once it is counted
            return self.placement.place(stored, stored)
        return self.placement.place(stored, self._first_documents[block[:2]] + np.arange(len(stored)))

    def fetch_offsets(self, blocks: Sequence[Block]) -> None:
        stored = np.concatenate([self._stored(block) for block in blocks])
        self.placement.place(stored, stored)

    def _stored(self, block: Block) -> np.ndarray:
        """The block's documents, as the stored corpus numbers them."""
        if block.shard == ANY_SHARD:
            return self.corpus.members.at(np.arange(block.first, block.end))
        return self.corpus.stored.firsts[block.shard] + self.corpus.kept(*block)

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
