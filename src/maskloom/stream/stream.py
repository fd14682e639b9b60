"""The endless stream of rows that data and settings define. Threads, ranks and batches only cut it up."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.shard import bad_token, block_scale, damaged_sums
from maskloom.errors import OptionError, StateError
from maskloom.examples import IGNORE, Examples, RowShape
from maskloom.formats.records import Records
from maskloom.kernels.words import OrdinaryIds
from maskloom.recipe import Recipe
from maskloom.rows.cutting import SEPARATOR
from maskloom.rows.framing import Framing, frame_rows, start_framing
from maskloom.rows.spans import SPAN, RowSpans, join_spans
from maskloom.rows.windows import Cutter, Memory, RowPlan, TokenAccount
from maskloom.stream.order import FILLER, Order
from maskloom.tokenizer import Tokenizer

MAX_POSITION = 2**62


@dataclass(frozen=True, kw_only=True)
class Source:
    """A run of one document's tokens in a row: `data[document][start:end]`. For Records, a whole record."""

    document: int
    start: int
    end: int
    file: str | None
    line: int | None
    id: str | int | None
    part: str | None = None
    """Its name in a Mix."""

    def __str__(self) -> str:
        place = self.file if self.line is None or self.file is None else f"{self.file}:{self.line}"
        words = (self.part, place, f"document {self.document}", None if self.id is None else f"id {self.id!r}")
        return ", ".join([*filter(None, words), f"tokens {self.start}:{self.end}"])


class Selection(NamedTuple):
    """Rows that have been found but not read. Finding many at once is cheap; reading goes a few at a time."""

    positions: np.ndarray
    keys: np.ndarray
    parts: np.ndarray
    """Which part of a Mix each row is from."""
    rows: np.ndarray
    """Each row's record number, or the extent of its spans."""
    spans: np.ndarray
    memory: Memory
    """What the spans point into, held for as long as these rows may be read."""

    def take(self, rows: slice | np.ndarray) -> "Selection":
        return Selection(
            self.positions[rows], self.keys[rows], self.parts[rows], self.rows[rows], self.spans, self.memory
        )


class Stream(ABC):
    shape: RowShape
    tokenizer: Tokenizer | None
    num_rows: int | None
    """In an epoch; None where there are no epochs."""
    account: TokenAccount | None = None

    @abstractmethod
    def select(self, positions: np.ndarray) -> Selection:
        """`positions` ascend, but for any FILLER at the end."""

    @abstractmethod
    def read(self, selection: Selection) -> Examples:
        """The rows, without targets unless they were stored with them. Safe on any thread."""

    def start_reading(self, selection: Selection, wide: bool) -> tuple[Examples, Framing | None]:
        """As `read`, but the writing of the rows may be left to the caller."""
        return self.read(selection), None

    @abstractmethod
    def sources(self, selection: Selection) -> list[list[Source]]: ...

    def use_user_ids(self, examples: Examples, selection: Selection) -> None:  # noqa: B027
        """Replace document numbers in `examples.origins` by the user's ids."""

    @abstractmethod
    def identity(self, position: int) -> dict[str, Any]:
        """The data's share of a saved state."""

    @abstractmethod
    def resumed(self, state: dict[str, Any]) -> "Stream":
        """The stream that goes on from a saved state. If that is of other data, a StateError."""


class CorpusStream(Stream):
    """Rows that are cut from documents."""

    def __init__(self, corpus: Corpus, recipe: Recipe, name: str = "") -> None:
        assert recipe.seq_len is not None and recipe.rows is not None
        self.corpus, self.tokenizer = corpus, corpus.tokenizer
        self._cutter = Cutter(recipe.rows, corpus.tokenizer, recipe.seq_len, recipe.seed)
        self._ids = OrdinaryIds.of(corpus.tokenizer.token_flags)
        self._plan = RowPlan(corpus, self._cutter)
        window = max(1, recipe.shuffle_window // block_scale(recipe.seq_len))
        self._order = Order(self._plan.rows_per_block, recipe.seed, name, recipe.shuffle, window)
        self.shape, self.num_rows, self.account = self._cutter.shape, self._order.num_rows, self._plan.account

    def select(self, positions: np.ndarray) -> Selection:
        keys, real = np.zeros(len(positions), np.int64), positions[positions != FILLER]
        found, memory = [], []
        for window in self._order.by_window(real) if len(real) else ():
            spans, held = self._plan.spans(window.blocks, window.rows, window.keys)
            keys[window.places] = window.keys
            found.append((window.places, spans))
            memory.append(held)
        whole = len(found) == 1 and len(real) == len(positions)
        spans = found[0][1] if whole else join_spans(found, len(positions))
        return Selection(positions, keys, np.zeros(len(positions), np.int64), *spans, memory)

    def read(self, selection: Selection) -> Examples:
        return finish_reading(self, selection)

    def start_reading(self, selection: Selection, wide: bool) -> tuple[Examples, Framing]:
        """Spans are addresses, so they may be of any corpus with this tokenizer."""
        return start_framing(RowSpans(selection.rows, selection.spans), self._cutter.frame, self.shape, self._ids, wide)

    def sources(self, selection: Selection) -> list[list[Source]]:
        rows = [selection.spans[first:end] for first, end in selection.rows]
        return [[self._source(span) for span in spans if span["document"] != SEPARATOR] for spans in rows]

    def use_user_ids(self, examples: Examples, selection: Selection) -> None:
        real = examples.origins[:, 0] >= 0
        examples.origins[real, 0] = self.corpus.integer_ids(examples.origins[real, 0])

    def identity(self, position: int) -> dict[str, Any]:
        return {"data": self.corpus.digest, "tokenizer": self.corpus.tokenizer.digest}

    def resumed(self, state: dict[str, Any]) -> Stream:
        _check_digest(state.get("data"), self.corpus.digest)
        if state.get("tokenizer") != self.corpus.tokenizer.digest:  # special tokens decide where rows are cut
            raise StateError("this state was saved with another tokenizer or other special tokens. Give the same ones.")
        return self

    def _source(self, span: np.ndarray) -> Source:
        document = int(span["document"])
        start, origin = len(self.corpus[document]) - int(span["room"]), self.corpus.origin(document)
        end = start + int(span["length"])
        return Source(document=document, start=start, end=end, file=origin.file, line=origin.line, id=origin.id)


def finish_reading(stream: Stream, selection: Selection) -> Examples:
    examples, framing = stream.start_reading(selection, wide=False)
    if framing is not None and (row := frame_rows(framing)) < len(examples):
        # This reads the row's documents in Python, which names a damaged file.
        source = stream.sources(selection.take(slice(row, row + 1)))[0][0]
        where = f"the row at position {selection.positions[row]}, which starts in {source}"
        if (highest := int(examples.inputs[row].view(np.uint32).max())) >= len(framing.ids.flags):
            raise bad_token(where, highest, len(framing.ids.flags))
        raise damaged_sums(where)
    return examples


class RecordStream(Stream):
    """Rows that are stored. Where the recipe has an objective, they come with their original tokens and no targets."""

    def __init__(self, records: Records, recipe: Recipe, name: str = "") -> None:
        if recipe.rows is not None:
            raise OptionError(f"records are rows already, so rows={recipe.rows} can't apply. Leave rows out.")
        if recipe.seq_len not in (None, records.shape.seq_len):
            raise OptionError(
                f"seq_len={recipe.seq_len}, but these records have {records.shape.seq_len} tokens. Leave seq_len out."
            )
        if not len(records):
            raise OptionError("there are no records in these files.")
        self.records, self._unmask = records, recipe.objective is not None
        self.shape, self.tokenizer, self.num_rows = records.shape, records.tokenizer, len(records)
        self._order = Order(np.array([len(records)]), recipe.seed, name, recipe.shuffle, 1)

    def select(self, positions: np.ndarray) -> Selection:
        keys, parts = np.zeros((2, len(positions)), np.int64)
        rows = np.full(len(positions), FILLER, np.int64)
        for window in self._order.by_window(positions[positions != FILLER]):
            rows[window.places], keys[window.places] = window.rows, window.keys
        return Selection(positions, keys, parts, rows, np.empty(0, SPAN), [])

    def read(self, selection: Selection) -> Examples:
        real = selection.rows[selection.rows != FILLER]
        if len(real) == len(selection.rows):
            examples = self.records.read(real)
        else:
            examples = Examples.filler(self.shape, len(selection.rows))
            if len(real):
                examples[: len(real)] = self.records.read(real)
        if self._unmask:
            examples.inputs = examples.tokens
            examples.labels.fill(IGNORE)
            self._check_ids(examples, selection)
        return examples

    def sources(self, selection: Selection) -> list[list[Source]]:
        lengths = self.read(selection).lengths.tolist()
        return [self._source(index, length) for index, length in zip(selection.rows.tolist(), lengths, strict=True)]

    def identity(self, position: int) -> dict[str, Any]:
        return {"data": self.records.digest}

    def resumed(self, state: dict[str, Any]) -> Stream:
        _check_digest(state.get("data"), self.records.digest)
        return self

    def _source(self, index: int, length: int) -> list[Source]:
        if index == FILLER:
            return []
        origin = self.records.origin(index)
        return [Source(document=index, start=0, end=length, file=origin.file, line=origin.line, id=origin.id)]

    def _check_ids(self, examples: Examples, selection: Selection) -> None:
        """Masking kernels look every id up in a table."""
        highest = examples.inputs.view(np.uint32).max(axis=1)
        if self.tokenizer is not None and highest.max() >= self.tokenizer.vocab_size:
            origin = self.records.origin(int(selection.rows[highest.argmax()]))
            raise bad_token(f"{origin.file}, record {origin.line}", int(highest.max()), self.tokenizer.vocab_size)


def _check_digest(saved: object, current: str) -> None:
    if saved != current:
        raise StateError(
            f"this state is for other data: its digest is {saved or 'of a Mix'}, and this data's is {current}. "
            "Open the same data, with the same tokenizer and split, or start without loading the state."
        )
