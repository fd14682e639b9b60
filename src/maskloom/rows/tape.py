"""A corpus's text as a tape that stages use up in turn.

The text is divided into runs of neighbouring documents. Each epoch lays the runs end to end in a new order. A stage
takes the next length of that tape, and cuts it into rows in its own way. So no token comes twice in an epoch, whatever
the stages' rows are, and a short stage gets text from all over the corpus.
"""

import copy
import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.numbering import DOCUMENTS_AT_ONCE
from maskloom.corpus.placing import Placed
from maskloom.corpus.saved_counts import counted_once
from maskloom.corpus.shard import BLOCK_TOKENS, Block, block_scale
from maskloom.kernels.randomness import permute, root_key
from maskloom.rows import windows
from maskloom.rows.cutter import Cutter
from maskloom.rows.windows import ANY_SHARD, STREAM_VERSION, RowPlan, stretches_of

LONG_DOCUMENT = 1 << 17
"""A document of more tokens, and of more than two runs, is divided among runs too, in parts of at least half this."""
_REACH = 512
"""How far such a division moves to meet a sentence's end."""

RUN = np.dtype([("document", "<i8"), ("skip", "<i8"), ("token", "<i8")])
"""Where a run starts: in which document, how far into it, and after how many of the corpus's tokens."""


class Tape:
    def __init__(self, corpus: Corpus, name: str, seed: int, shuffle: bool) -> None:
        self.corpus, self.key = corpus, (name, seed) if shuffle else None
        self._latest: tuple[int, np.ndarray, np.ndarray] | None = None

    @cached_property
    def _runs(self) -> np.ndarray:
        """A RUN for each run, and one more for the end of the corpus."""
        if self.corpus.stored.num_tokens < windows.MIN_CACHED_TOKENS:
            return _find_runs(self.corpus)
        key = STREAM_VERSION, "runs", self.corpus.digest
        return np.frombuffer(counted_once(self.corpus, key, lambda: _find_runs(self.corpus).tobytes()), RUN)

    @property
    def length(self) -> int:
        return int(self._runs["token"][-1])

    def order(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The runs in an epoch's order, and where on the tape each starts, with a closing entry."""
        latest = self._latest
        if latest is None or latest[0] != epoch:
            runs = np.arange(len(self._runs) - 1)
            if self.key:
                runs = permute(root_key(self.key[1], f"{self.key[0]}/tape/{epoch}"), runs, len(runs))
            latest = self._latest = epoch, runs, np.concatenate([[0], np.cumsum(np.diff(self._runs["token"])[runs])])
        return latest[1:]

    def stretches(self, epoch: int, start: int, end: int) -> Placed:
        order, places = self.order(epoch)
        first, after = np.searchsorted(places, start, "right") - 1, np.searchsorted(places, end)
        opening, closing = self._runs[order[first:after]], self._runs[order[first:after] + 1]
        counts = closing["document"] + (closing["skip"] > 0) - opening["document"]
        firsts = np.cumsum(counts) - counts
        documents = np.repeat(opening["document"] - firsts, counts) + np.arange(counts.sum())
        stretches = (placed := stretches_of(self.corpus, documents)).stretches
        lasts = (firsts + counts - 1)[closing["skip"] > 0]
        stretches["end"][lasts] = stretches["start"][lasts] + closing["skip"][closing["skip"] > 0]
        stretches["start"][firsts] += opening["skip"]
        lengths = stretches["end"] - stretches["start"]
        ends = places[first] + np.cumsum(lengths)
        stretches["start"] += np.clip(start - (ends - lengths), 0, lengths)
        stretches["end"] -= np.clip(ends - end, 0, lengths)
        return placed._replace(stretches=stretches[stretches["end"] > stretches["start"]])

    def sentence_ends_near(self, epoch: int, place: int) -> list[int]:
        """The tape places of the sentence boundaries on either side of `place`, the nearer first."""
        (stretch,) = self.stretches(epoch, place - 1, place).stretches
        ends = _sentence_ends(self.corpus, stretch["document"])
        within = ends[-1] - (stretch["document_end"] - stretch["end"])
        return [place + shift for shift in _shifts(ends, within)]


def _sentence_ends(corpus: Corpus, document: int) -> np.ndarray:
    shard, number = corpus.locate(document)
    offsets = shard.offsets(number, number + 1)[1]
    return offsets - offsets[0]


def _shifts(ends: np.ndarray, place: int) -> list[int]:
    after = int(np.searchsorted(ends, place))
    return sorted((int(ends[after] - place), int(ends[max(0, after - 1)] - place)), key=abs)


def _find_runs(corpus: Corpus) -> np.ndarray:
    """There are about as many runs as a run has tokens, which keeps both the table and the reads small."""
    size = math.isqrt(corpus.num_tokens) + 1
    long, found, total = max(LONG_DOCUMENT, 2 * size), [], 0
    for first in range(0, len(corpus), DOCUMENTS_AT_ONCE):
        stretches = stretches_of(corpus, np.arange(first, min(first + DOCUMENTS_AT_ONCE, len(corpus)))).stretches
        lengths = stretches["end"].astype(np.int64) - stretches["start"]
        starts = total + np.cumsum(lengths) - lengths
        opens = np.flatnonzero(np.diff(starts // size, prepend=-1))
        found.append(np.stack([first + opens, np.zeros_like(opens), starts[opens]], axis=1))
        for index in np.flatnonzero(lengths > long).tolist():
            ends, parts = _sentence_ends(corpus, first + index), lengths[index] // (long // 2)
            for skip in (lengths[index] * np.arange(1, parts) // parts).tolist():
                skip += shift if abs(shift := _shifts(ends, skip)[0]) <= _REACH else 0
                found.append(np.array([[first + index, skip, starts[index] + skip]]))
        total += int(lengths.sum())
    runs = np.concatenate([*found, [[len(corpus), 0, total]]]).astype("<i8")
    return runs[np.lexsort((runs[:, 1], runs[:, 0]))].view(RUN).reshape(-1)


class TapePlan(RowPlan):
    """A length of one epoch's tape. A block is a range of places on the tape."""

    end: int

    def __init__(self, tape: Tape, cutter: Cutter, epoch: int, start: int) -> None:
        super().__init__(tape.corpus, cutter)
        self._tape, self.epoch, self._start = tape, epoch, start
        self._known: dict[Block, tuple[int, ...]] = {}

    def stretches(self, block: Block) -> Placed:
        return self._tape.stretches(self.epoch, block.first, block.end)

    def _count(self, block: Block) -> tuple[int, ...]:
        if block not in self._known:
            self._known[block] = super()._count(block)
        return self._known[block]

    def taking(self, amount: int, measure: str) -> "TapePlan":
        """A plan of `amount` "rows", or "tokens_used" to within a row. It stops early if the epoch ends first."""
        key = self._tape.key, self.epoch, self._start, amount, measure
        tokens = amount * (self.cutter.limit if measure == "rows" else 1)
        counts = self.cached(tokens, key, lambda: self._count_until(amount, measure))
        plan = copy.copy(self)
        plan.adopt(counts)
        plan.end, plan._known = int(counts["end"][-1]), {}
        if self.cutter.shape.pair_task == "nsp" and len(self.corpus) < 2:
            self.donors(0)  # refuses now, and not in the middle of the run
        return plan

    def _count_until(self, amount: int, measure: str) -> np.ndarray:
        size, places = BLOCK_TOKENS * block_scale(self.cutter.shape.seq_len), self._tape.order(self.epoch)[1]
        ends = np.unique(places[np.searchsorted(places, np.arange(self._start + size, places[-1], size))]).tolist()
        blocks = [Block(ANY_SHARD, *edges) for edges in pairwise(sorted({self._start, *ends, self._tape.length}))]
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
        for near in self._tape.sentence_ends_near(self.epoch, end):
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
