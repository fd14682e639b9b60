"""Some of a corpus's text under one recipe: its blocks, their counts of rows, and the cutting of a window of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.shard import BLOCK_TOKENS, Block, block_scale
from maskloom.errors import DataError, OptionError
from maskloom.rows.cutter import BlockRows, Cutter
from maskloom.rows.cutting import CUT, SEPARATOR, DamagedTokens, count_tokens
from maskloom.rows.placing import stretches_of, table_of
from maskloom.rows.spans import Window
from maskloom.rows.token_account import TokenAccount
from maskloom.storage import cache
from maskloom.storage.files import usable_cores

STREAM_VERSION = 1
"""Names the rules of cutting, packing, ordering and masking. Saved states and cached counts carry it."""

MIN_CACHED_TOKENS = 32 * BLOCK_TOKENS
"""Less text is counted in milliseconds."""

ANY_SHARD = -1
"""Of a block whose text lies all over the corpus. Its plan knows what `first` and `end` mean."""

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
)
BLOCK_COUNTS = np.dtype([(name, "<i8") for name in _FIELDS])


_BLOCKS_TO_A_TASK = 64
_DONORS = 64


class RowPlan(ABC):
    """Numbers the blocks that have rows. A subclass says which text a block holds."""

    def __init__(self, corpus: Corpus, cutter: Cutter) -> None:
        self.corpus, self.cutter = corpus, cutter

    def adopt(self, counts: np.ndarray) -> None:
        """BLOCK_COUNTS for each block, in order."""
        rows, sequences, used = (int(counts[name].sum()) for name in ("rows", "sequences", "tokens_used"))
        framing = sequences * self.cutter.frame.size + int(counts["separators"].sum())
        padding = rows * self.cutter.shape.seq_len - used - framing
        self.account = TokenAccount(rows, sequences, used, int(counts["tokens"].sum()) - used, framing, padding)
        self._counts = counts[counts["rows"] > 0]

    @property
    def rows_per_block(self) -> np.ndarray:
        return self._counts["rows"]

    @abstractmethod
    def stretches(self, block: Block) -> np.ndarray: ...

    def count(self, blocks: Sequence[Block]) -> np.ndarray:
        def count_some(first: int) -> np.ndarray:
            return np.array(list(map(self._count, blocks[first : first + _BLOCKS_TO_A_TASK])), BLOCK_COUNTS)

        if len(blocks) <= _BLOCKS_TO_A_TASK:
            return count_some(0)
        with ThreadPoolExecutor(min(8, usable_cores())) as pool:
            return np.concatenate(list(pool.map(count_some, range(0, len(blocks), _BLOCKS_TO_A_TASK))))

    def cached(self, tokens: int, key: tuple[Any, ...], count: Callable[[], np.ndarray]) -> np.ndarray:
        """Counts that take a pass over the offsets of so many tokens."""
        if tokens < MIN_CACHED_TOKENS:
            return count()
        corpus, cutter = self.corpus, self.cutter
        data = corpus.digest, corpus.tokenizer.digest, [shard.num_documents for shard in corpus.shards]
        key = STREAM_VERSION, _FIELDS, data, cutter.rows, cutter.length, cutter.seed, *key
        return np.frombuffer(cache.cached("rows", key, lambda: count().tobytes()), BLOCK_COUNTS)

    def _cut(self, stretches: np.ndarray, shard: int) -> BlockRows:
        try:
            return self.cutter.cut(table_of(self.corpus).groups, stretches, shard)
        except DamagedTokens as damage:
            table_of(self.corpus).report_damage(damage.group)

    def _count(self, block: Block) -> tuple[int, ...]:
        cuts, row_firsts = self._cut(stretches := self.stretches(block), block.shard)
        rows, text = len(row_firsts) - 1, cuts[cuts["document"] != SEPARATOR] if self.cutter.across else cuts
        return (
            *block,
            rows,
            rows if self.cutter.across else len(cuts),
            len(stretches),
            len(text) - int(np.count_nonzero(text["ordinal"])),
            int(np.count_nonzero(stretches["sentences"] > 1)),
            count_tokens(stretches),
            text["length"].sum(),
            len(cuts) - len(text),
        )

    def window(self, numbers: list[int]) -> Window:
        """These blocks' rows, numbered through the blocks."""
        counts = self._counts[numbers]
        cut_counts = counts["sequences"]
        if self.cutter.across:
            cut_counts = counts["rows"] + counts["documents_used"] + counts["separators"]  # at most
        if cut_counts.sum() >= 1 << 31:
            raise OptionError(f"a window of {len(numbers):,} blocks has too many sequences. Lower shuffle_window.")
        all_cuts, all_firsts = np.empty(cut_counts.sum(), CUT), np.zeros(counts["rows"].sum() + 1, np.int32)
        row = cut = 0
        for index, (shard, first, end, rows) in enumerate(counts[[*Block._fields, "rows"]].tolist()):
            cuts, row_firsts = self._cut(self.stretches(Block(shard, first, end)), shard)
            if len(row_firsts) != rows + 1 or len(cuts) > cut_counts[index]:
                name = self.corpus.path if shard == ANY_SHARD else self.corpus.shards[shard].name
                raise DataError(f"{name} has changed since its rows were counted. Run `maskloom verify` on the data.")
            all_cuts[cut : cut + len(cuts)].view(np.int32)[:] = cuts.view(np.int32)
            all_firsts[row : row + rows + 1] = cut + row_firsts
            row, cut = row + rows, cut + len(cuts)
        all_cuts = all_cuts[:cut]
        if self.cutter.shape.pair_task == "nsp" and (all_cuts["document"] == all_cuts["document"][0]).all():
            all_cuts = np.concatenate([all_cuts, self.donors(all_cuts["document"][0])])
        return Window(table_of(self.corpus).groups, all_cuts, all_firsts)

    def donors(self, document: int) -> np.ndarray:
        """Cuts of other documents. A window of a single document draws its random Bs from them."""
        documents = np.unique(np.linspace(0, len(self.corpus) - 1, _DONORS).astype(np.int64))
        stretches = stretches_of(self.corpus, documents[documents != document])
        stretches["end"] = np.minimum(stretches["end"], stretches["start"] + np.int64(4 * self.cutter.limit))
        if not len(cuts := self._cut(stretches, ANY_SHARD).cuts):
            raise _one_document()
        return cuts


class EpochPlan(RowPlan):
    """All of a corpus's text. Counting is the only pass over all its offsets, so the counts are cached.

    A block is a range of one shard's documents, or of a selection's: that takes no look at the documents between them.
    """

    def __init__(self, corpus: Corpus, cutter: Cutter) -> None:
        super().__init__(corpus, cutter)
        self._first_documents: dict[tuple[int, int], int] | None = None
        counts = self.cached(corpus.stored.num_tokens, (), lambda: self.count(self._blocks()))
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

    def stretches(self, block: Block) -> np.ndarray:
        corpus = self.corpus
        if block.shard == ANY_SHARD:
            return stretches_of(corpus, np.arange(block.first, block.end))
        stored = corpus.stored.firsts[block.shard] + corpus.kept(*block)
        if self._first_documents is None:  # a side of a split is numbered once it is counted
            return table_of(corpus).stretches(stored, stored)
        return table_of(corpus).stretches(stored, self._first_documents[block[:2]] + np.arange(len(stored)))

    def window(self, numbers: list[int]) -> Window:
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
