"""A corpus's text in each epoch's order, which stages use up in turn.

The text is divided into sections of neighbouring documents. Each epoch lays the sections end to end in a new order. A
stage takes the next length of that text, and cuts it into rows in its own way. So no token comes twice in an epoch,
whatever the stages' rows are, and a short stage gets text from all over the corpus.
"""

import copy
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.numbering import DOCUMENTS_AT_ONCE
from maskloom.corpus.placing import Placed
from maskloom.corpus.saved_counts import counted_once
from maskloom.corpus.shard import BLOCK_TOKENS, Block, block_scale, counting_from
from maskloom.kernels.randomness import permute, root_key
from maskloom.rows import windows
from maskloom.rows.cutter import Cutter
from maskloom.rows.windows import ANY_SHARD, BLOCK_COUNTS, STREAM_VERSION, RowPlan, slices_of

LONG_DOCUMENT = 1 << 17
"""A document of more tokens, and of more than two sections, is divided too, in parts of at least half this."""
_REACH = 512
"""How far such a division moves to meet a sentence's end."""

SECTION = np.dtype([("document", "<i8"), ("skip", "<i8"), ("token", "<i8")])
"""Where a section starts: in which document, how far into it, and after how many of the corpus's tokens."""


class EpochText:
    def __init__(self, corpus: Corpus, name: str, seed: int, shuffle: bool) -> None:
        self.corpus, self.key = corpus, (name, seed) if shuffle else None
        self._latest: tuple[int, np.ndarray, np.ndarray] | None = None
        self._found: np.ndarray | None = None

    @property
    def _sections(self) -> np.ndarray:
        """A SECTION for each section, and one more for the end of the corpus."""
        if self._found is None:  # before Python 3.12, a cached_property would have all parts wait for one
            self._found = self._saved_or_new_sections()
        return self._found

    def _saved_or_new_sections(self) -> np.ndarray:
        if self.corpus.stored.num_tokens < windows.MIN_CACHED_TOKENS:
            return _find_sections(self.corpus)
        key = STREAM_VERSION, "runs", self.corpus.digest  # saved counts are found by this word
        return np.frombuffer(counted_once(self.corpus, key, lambda: _find_sections(self.corpus).tobytes()), SECTION)

    @property
    def length(self) -> int:
        return int(self._sections["token"][-1])

    def order(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The sections in an epoch's order, and where in the text each starts, with a closing entry."""
        latest = self._latest
        if latest is None or latest[0] != epoch:
            sections = np.arange(len(self._sections) - 1)
            if self.key:  # the seed's text decides the rows, so it never changes
                sections = permute(root_key(self.key[1], f"{self.key[0]}/tape/{epoch}"), sections, len(sections))
            lengths = np.diff(self._sections["token"])[sections]
            latest = self._latest = epoch, sections, np.concatenate([[0], np.cumsum(lengths)])
        return latest[1:]

    def documents(self, epoch: int, start: int, end: int) -> np.ndarray:
        return _documents_of(*self._sections_at(epoch, start, end)[:2])[0]

    def _sections_at(self, epoch: int, start: int, end: int) -> tuple[np.ndarray, np.ndarray, int]:
        """The sections that hold this text, the one that follows each in the corpus, and the first one's place."""
        order, places = self.order(epoch)
        first, after = np.searchsorted(places, start, "right") - 1, np.searchsorted(places, end)
        return self._sections[order[first:after]], self._sections[order[first:after] + 1], int(places[first])

    def slices(self, epoch: int, start: int, end: int) -> Placed:
        opening, closing, place = self._sections_at(epoch, start, end)
        documents, counts = _documents_of(opening, closing)
        placed, firsts = slices_of(self.corpus, documents), np.cumsum(counts) - counts
        slices = placed.slices
        lasts = (firsts + counts - 1)[closing["skip"] > 0]
        slices["end"][lasts] = slices["start"][lasts] + closing["skip"][closing["skip"] > 0]
        slices["start"][firsts] += opening["skip"]
        lengths = slices["end"] - slices["start"]
        ends = place + np.cumsum(lengths)
        slices["start"] += np.clip(start - (ends - lengths), 0, lengths)
        slices["end"] -= np.clip(ends - end, 0, lengths)
        return placed._replace(slices=slices[slices["end"] > slices["start"]])

    def sentence_ends_near(self, epoch: int, place: int) -> list[int]:
        """The places of the sentence boundaries on either side of `place`, the nearer first."""
        (part,) = self.slices(epoch, place - 1, place).slices
        ends = _sentence_ends(self.corpus, part["document"])
        within = ends[-1] - (part["document_end"] - part["end"])
        return [place + shift for shift in _shifts(ends, within)]


def _documents_of(opening: np.ndarray, closing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The documents of some sections, and how many each has."""
    counts = closing["document"] + (closing["skip"] > 0) - opening["document"]
    return counting_from(opening["document"], counts), counts


def _sentence_ends(corpus: Corpus, document: int) -> np.ndarray:
    shard, number = corpus.locate(document)
    offsets = shard.offsets(number, number + 1)[1]
    return offsets - offsets[0]


def _shifts(ends: np.ndarray, place: int) -> list[int]:
    after = int(np.searchsorted(ends, place))
    return sorted((int(ends[after] - place), int(ends[max(0, after - 1)] - place)), key=abs)


def _find_sections(corpus: Corpus) -> np.ndarray:
    """There are about as many sections as each has tokens, which keeps both the table and the reads small."""
    size = math.isqrt(corpus.num_tokens) + 1
    long, found, total = max(LONG_DOCUMENT, 2 * size), [], 0
    for first in range(0, len(corpus), DOCUMENTS_AT_ONCE):
        slices = slices_of(corpus, np.arange(first, min(first + DOCUMENTS_AT_ONCE, len(corpus)))).slices
        lengths = slices["end"].astype(np.int64) - slices["start"]
        starts = total + np.cumsum(lengths) - lengths
        opens = np.flatnonzero(np.diff(starts // size, prepend=-1))
        found.append(np.stack([first + opens, np.zeros_like(opens), starts[opens]], axis=1))
        for index in np.flatnonzero(lengths > long).tolist():
            ends, parts = _sentence_ends(corpus, first + index), lengths[index] // (long // 2)
            for skip in (lengths[index] * np.arange(1, parts) // parts).tolist():
                shift = _shifts(ends, skip)[0]
                skip += shift if abs(shift) <= _REACH else 0
                found.append(np.array([[first + index, skip, starts[index] + skip]]))
        total += int(lengths.sum())
    sections = np.concatenate([*found, [[len(corpus), 0, total]]]).astype("<i8")
    return sections[np.lexsort((sections[:, 1], sections[:, 0]))].view(SECTION).reshape(-1)


class TextPlan(RowPlan):
    """A length of one epoch's text. A block is a range of places in it."""

    end: int

    def __init__(self, text: EpochText, cutter: Cutter, epoch: int, start: int) -> None:
        super().__init__(text.corpus, cutter)
        self._text, self.epoch, self._start = text, epoch, start
        self._known: dict[Block, np.void] = {}

    def slices(self, block: Block) -> Placed:
        return self._text.slices(self.epoch, block.first, block.end)

    def fetch_offsets(self, blocks: Sequence[Block]) -> None:
        documents = [self._text.documents(self.epoch, block.first, block.end) for block in blocks]
        slices_of(self.corpus, np.concatenate(documents))

    def count(self, blocks: Sequence[Block]) -> np.ndarray:
        new = [block for block in blocks if block not in self._known]
        self._known.update(zip(new, super().count(new), strict=True))
        return np.array([self._known[block] for block in blocks], BLOCK_COUNTS)

    def taking(self, amount: int, measure: str) -> "TextPlan":
        """A plan of `amount` "rows", or "tokens_used" to within a row. It stops early if the epoch ends first."""
        key = self._text.key, self.epoch, self._start, amount, measure
        tokens = amount * (self.cutter.limit if measure == "rows" else 1)
        counts = self.cached(tokens, key, lambda: self._count_until(amount, measure))
        plan = copy.copy(self)
        plan.adopt(counts)
        plan.end, plan._known = int(counts["end"][-1]), {}
        if self.cutter.shape.pair_task == "nsp" and len(self.corpus) < 2:
            self.donors(0)  # refuses now, and not in the middle of the run
        return plan

    def _count_until(self, amount: int, measure: str) -> np.ndarray:
        size, places = BLOCK_TOKENS * block_scale(self.cutter.shape.seq_len), self._text.order(self.epoch)[1]
        ends = np.unique(places[np.searchsorted(places, np.arange(self._start + size, places[-1], size))]).tolist()
        blocks = [Block(ANY_SHARD, *edges) for edges in pairwise(sorted({self._start, *ends, self._text.length}))]
        counts, at_most = self.count([]), 2 * size // (self.cutter.limit if measure == "rows" else 1)
        while len(counts) < len(blocks) and (left := amount - int(counts[measure].sum())) > 0:
            # Blocks that should all fit are counted together, on threads.
            more = self.count(blocks[len(counts) : len(counts) + left // at_most])
            more = more[: np.searchsorted(np.cumsum(more[measure]), left, "right")]
            if not len(more):
                if last := self._shortened(blocks[len(counts)], left, measure):
                    return np.concatenate([counts, self.count([last])])
                more = self.count([blocks[len(counts)]])
            counts = np.concatenate([counts, more])
        return counts

    def _shortened(self, block: Block, amount: int, measure: str) -> Block | None:
        """The first part of `block` that holds `amount`. None if the whole block holds no more than that."""

        def amount_until(end: int) -> int:
            return int(self.count([block._replace(end=end)])[measure][0])

        end, slack = block.first + amount, 0 if measure == "rows" else self.cutter.limit // 2
        if measure == "rows":  # the last row is as full as it can be
            end = max(block.first + 1, _first_where(lambda end: amount_until(end) > amount, end, block.end) - 1)
        elif end >= block.end or amount_until(end) < amount:  # some text is dropped
            end = _first_where(lambda end: amount_until(end) >= amount, end, block.end)
        if end >= block.end:
            return None
        for near in self._text.sentence_ends_near(self.epoch, end):
            if block.first < near <= block.end and abs(near - end) <= self.cutter.limit:
                found = amount_until(near)
                if found and abs(found - amount) <= slack:
                    return block._replace(end=near)
        return block._replace(end=end)


def _first_where(holds: Callable[[int], bool], low: int, high: int) -> int:
    """The first number from `low` to `high` at which a rising condition holds; `high` + 1 if there is none.

    Its first steps are short, so that it costs little where the answer is near.
    """
    step = 1
    while low + step < high and not holds(low + step):
        low, step = low + step, 4 * step
    numbers = range(min(low, high + 1), min(low + step, high) + 1)
    return numbers.start + bisect_left(numbers, True, key=holds)
