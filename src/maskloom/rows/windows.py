"""A corpus's rows under one recipe.

`Cutter` cuts one block into rows. `RowPlan` counts every block's rows once, and then cuts a window of blocks at a time.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.shard import BLOCK_TOKENS, Block, BlockText, block_scale, damaged_sums
from maskloom.errors import DataError, OptionError
from maskloom.examples import RowShape
from maskloom.kernels.randomness import root_key
from maskloom.rows.checking import new_marks
from maskloom.rows.cutting import CUT, SEPARATOR, DamagedTokens, SentenceRule, cut_across, cut_chunks, cut_sentences
from maskloom.rows.framing import Frame
from maskloom.rows.packing import pack
from maskloom.rows.pairs import pair_spans
from maskloom.rows.row_kinds import Chunks, Pairs, Rows, Sentences
from maskloom.rows.separators import check_separators
from maskloom.rows.spans import PLACED_BLOCK, RowSpans, Window, single_spans
from maskloom.storage import cache
from maskloom.storage.files import usable_cores
from maskloom.tokenizer import Tokenizer

STREAM_VERSION = 1
"""Names the rules of cutting, packing, ordering and masking. Saved states and cached counts carry it."""


MIN_CACHED_TOKENS = 32 * BLOCK_TOKENS
"""A smaller corpus is counted in milliseconds."""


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


Memory = list[Any]
"""The arrays that some addresses point into. Holding it keeps them mapped."""


class BlockRows(NamedTuple):
    """Row r of a block is `cuts[row_firsts[r]:row_firsts[r + 1]]`."""

    cuts: np.ndarray
    row_firsts: np.ndarray


class Cutter:
    """Cuts blocks into rows, the same way in every epoch, and finds the spans of those rows."""

    def __init__(self, rows: Rows, tokenizer: Tokenizer, seq_len: int, seed: int) -> None:
        self.rows, self.tokenizer = rows, tokenizer
        self.seed = seed if isinstance(rows, Sentences | Pairs) and rows.short_prob else 0
        self.frame = _frame(rows, tokenizer)
        self.limit = seq_len - self.frame.size
        self.min_tokens = 2 if isinstance(rows, Pairs) else rows.min_tokens if isinstance(rows, Sentences) else 1
        if self.limit < self.min_tokens:
            raise OptionError(
                f"seq_len={seq_len} is too short: a sequence needs {self.frame.size} special tokens and at least "
                f"{self.min_tokens} of text. Raise seq_len to {self.frame.size + self.min_tokens} or more."
            )
        self.across = isinstance(rows, Chunks) and rows.across_documents
        self.separator = None
        if isinstance(rows, Chunks) and rows.across_documents and rows.add_separator:
            self.separator = np.array([_role_or_eos(tokenizer, "sep", "across_documents=True")], np.uint32)
        self.shape = RowShape(
            seq_len=seq_len,
            max_per_row=int(rows.max_per_row) if rows.pack else 1,
            packed=rows.pack,
            pair_task=rows.task if isinstance(rows, Pairs) else None,
            second_type=tokenizer.template.second_type,
            pad_id=_role_or_eos(tokenizer, "pad", "padding rows"),
        )

    def cut(self, text: BlockText, shard: int) -> BlockRows:
        rows = self.rows
        if isinstance(rows, Sentences | Pairs):
            key, min_sentences = root_key(self.seed, f"short/{shard}"), 2 if isinstance(rows, Pairs) else 1
            rule = SentenceRule(self.limit, int(self.min_tokens), min_sentences, float(rows.short_prob), key)
            cuts = cut_sentences(text, rule, self.tokenizer.token_flags)
        else:
            drop_tail = isinstance(rows, Chunks) and rows.tail == "drop"
            if self.across:  # these rows are full, so there is nothing to pack
                return BlockRows(*cut_across(text, self.limit, drop_tail, self.separator is not None))
            cuts = cut_chunks(text, self.limit, drop_tail)
        if not rows.pack:
            return BlockRows(cuts, np.arange(len(cuts) + 1))
        order, row_firsts = pack(cuts["length"] + self.frame.size, self.shape.seq_len, self.shape.max_per_row)
        return BlockRows(cuts.take(order), row_firsts)

    def spans(self, window: Window, rows: np.ndarray, keys: np.ndarray) -> RowSpans:
        """`keys` has one for each row, and decides how its pairs are made."""
        if isinstance(self.rows, Pairs):
            return pair_spans(window, rows, keys, self.rows.task == "sop", self.tokenizer.token_flags)
        return single_spans(window, rows, self.across, self.separator)


def _frame(rows: Rows, tokenizer: Tokenizer) -> Frame:
    template = tokenizer.template
    parts: tuple[tuple[int, ...], ...] = (template.prefix, (), template.suffix)
    if isinstance(rows, Chunks) and not rows.frame:
        parts = ((), (), ())
    elif isinstance(rows, Pairs):
        parts = (template.pair_prefix, template.pair_middle, template.pair_suffix)
        if not template.pair_middle:
            raise OptionError(
                "Pairs needs a special token between A and B, and this tokenizer's template has none. "
                "Give one with ml.Tokenizer(source, cls=..., sep=...)."
            )
    return Frame(*(np.array(part, np.int32) for part in parts))


def _role_or_eos(tokenizer: Tokenizer, role: str, purpose: str) -> int:
    if getattr(tokenizer, f"{role}_id") is None and tokenizer.eos_id is not None:
        return tokenizer.eos_id
    return tokenizer.require(role, purpose)


@dataclass(frozen=True)
class TokenAccount:
    """Where an epoch's tokens go: `used + dropped` is the corpus, and `used + framing + padding` fills the rows."""

    rows: int
    sequences: int
    used: int
    dropped: int
    framing: int
    padding: int


def count_blocks(corpus: Corpus, cutter: Cutter) -> np.ndarray:
    """BLOCK_COUNTS for each block, in order. This is the only pass over all of a corpus's offsets, so it is cached."""

    def count() -> bytes:
        blocks = list(corpus.blocks(block_scale(cutter.shape.seq_len)))
        with ThreadPoolExecutor(min(8, usable_cores())) as pool:
            runs = [blocks[first : first + 64] for first in range(0, len(blocks), 64)]
            counted = pool.map(lambda run: [_count(corpus, cutter, block) for block in run], runs)
            return b"".join(np.array(run, BLOCK_COUNTS).tobytes() for run in counted)

    if sum(shard.num_tokens for shard in corpus.shards) < MIN_CACHED_TOKENS:
        return np.frombuffer(count(), BLOCK_COUNTS)
    data = corpus.digest, corpus.tokenizer.digest, [shard.num_documents for shard in corpus.shards]
    key = STREAM_VERSION, _FIELDS, data, cutter.rows, cutter.shape.seq_len, cutter.seed
    return np.frombuffer(cache.cached("rows", key, count), BLOCK_COUNTS)


def account(counts: np.ndarray, cutter: Cutter) -> TokenAccount:
    rows, sequences, used = (int(counts[name].sum()) for name in ("rows", "sequences", "tokens_used"))
    framing = sequences * cutter.frame.size + int(counts["separators"].sum())
    padding = rows * cutter.shape.seq_len - used - framing
    return TokenAccount(rows, sequences, used, int(counts["tokens"].sum()) - used, framing, padding)


def _read_and_cut(corpus: Corpus, cutter: Cutter, block: Block) -> tuple[BlockText, BlockRows]:
    text = corpus.read_block(block, check_tokens=False)
    try:
        return text, cutter.cut(text, block.shard)
    except DamagedTokens:
        corpus.read_block(block)  # names the place, unless it is the sums that are damaged
        raise damaged_sums(corpus.shards[block.shard].name) from None


def _count(corpus: Corpus, cutter: Cutter, block: Block) -> tuple[int, ...]:
    text, (cuts, row_firsts) = _read_and_cut(corpus, cutter, block)
    rows, is_text = len(row_firsts) - 1, cuts["document"] != SEPARATOR
    return (
        *block,
        rows,
        rows if cutter.across else len(cuts),
        len(text.firsts),
        int((is_text & (cuts["ordinal"] == 0)).sum()),
        int((text.ends - text.firsts > 1).sum()),
        int((text.offsets[text.ends] - text.offsets[text.firsts]).sum()),
        int(cuts["length"][is_text].sum()),
        int((~is_text).sum()),
    )


class RowPlan:
    """Numbers the blocks that have rows. Only the latest window is kept in memory."""

    def __init__(self, corpus: Corpus, cutter: Cutter) -> None:
        self.corpus, self.cutter = corpus, cutter
        counts = count_blocks(corpus, cutter)
        self.account = account(counts, cutter)
        _check_rows_exist(counts, cutter)
        has_rows = counts["rows"] > 0
        self._counts = counts[has_rows]
        if cutter.across:
            check_separators(corpus, self._counts[list(Block._fields)], cutter.separator)
        self._first_documents = (np.cumsum(counts["documents"]) - counts["documents"])[has_rows]
        self._latest: tuple[bytes, Window, Memory] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_latest": None}  # a window holds addresses

    @property
    def rows_per_block(self) -> np.ndarray:
        return self._counts["rows"]

    def spans(self, blocks: np.ndarray, rows: np.ndarray, keys: np.ndarray) -> tuple[RowSpans, Memory]:
        """These rows of a window, numbered through its blocks. The spans are valid as long as the memory is held."""
        latest = self._latest
        if latest is None or latest[0] != blocks.tobytes():
            latest = self._latest = None  # freed before the next one is made
            latest = self._latest = (blocks.tobytes(), *self._cut(self._with_donor(blocks.tolist())))
        return self.cutter.spans(latest[1], rows, keys), latest[2]

    def _with_donor(self, numbers: list[int]) -> list[int]:
        """A window of a single document gets one more block, only to draw its random Bs from."""
        if self.cutter.shape.pair_task == "nsp" and self._counts["documents_used"][numbers].sum() < 2:
            return [*numbers, (numbers[0] + 1) % len(self._counts)]
        return numbers

    def _cut(self, numbers: list[int]) -> tuple[Window, Memory]:
        counts = self._counts[numbers]
        cut_counts = counts["sequences"]
        if self.cutter.across:
            cut_counts = counts["rows"] + counts["documents_used"] + counts["separators"]  # at most
        if cut_counts.sum() >= 1 << 31:
            raise OptionError(f"a window of {len(numbers):,} blocks has too many sequences. Lower shuffle_window.")
        window = Window(
            blocks=np.empty(len(numbers), PLACED_BLOCK),
            cuts=np.empty(cut_counts.sum(), CUT),
            row_firsts=np.zeros(counts["rows"].sum() + 1, np.int32),
        )
        row = cut = 0
        memory: Memory = [self.cutter.separator]
        for index, (shard, first, end, rows) in enumerate(counts[[*Block._fields, "rows"]].tolist()):
            text, (cuts, row_firsts) = _read_and_cut(self.corpus, self.cutter, Block(shard, first, end))
            if len(row_firsts) != rows + 1 or len(cuts) > cut_counts[index]:
                raise DataError(
                    f"{self.corpus.shards[shard].name} has changed since its rows were counted. "
                    "Run `maskloom verify` on the data."
                )
            marks, marks_address = new_marks(address := text.tokens.ctypes.data, text.tokens.nbytes)
            memory += text.tokens, text.offsets, marks, text.sums and self.corpus.shards[shard].array("token_sums")
            tokens = (address, len(text.tokens), text.tokens.itemsize)
            offsets = (text.offsets.ctypes.data, len(text.offsets))
            window.blocks[index] = (
                cut,
                self._first_documents[numbers[index]],
                *tokens,
                *offsets,
                text.sums,
                marks_address,
            )
            window.cuts[cut : cut + len(cuts)].view(np.int32)[:] = cuts.view(np.int32)
            window.row_firsts[row : row + rows + 1] = cut + row_firsts
            row, cut = row + rows, cut + len(cuts)
        return window._replace(cuts=window.cuts[:cut]), memory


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
            f"{cutter.rows} at seq_len={cutter.shape.seq_len} drops all {tokens:,} tokens of the corpus. "
            'Lower seq_len or min_tokens, or use tail="pad".'
        )
    if cutter.shape.pair_task == "nsp" and counts["documents_used"].sum() < 2:
        raise OptionError(
            'Pairs(task="nsp") takes random Bs from other documents, but there is only one document. '
            'Use task="sop", or build the corpus so that its text is several documents.'
        )
