"""Reading the rows that a stream has selected, from corpora or records. Data that is not a Mix counts as one part."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from maskloom.batch import IGNORE, Examples, RowShape
from maskloom.corpus.corpus import Corpus
from maskloom.corpus.numbering import slowest
from maskloom.corpus.shard import bad_token, block_scale, check_ids, damaged_sums
from maskloom.errors import OptionError, StateError
from maskloom.formats.records import Records
from maskloom.kernels.words import OrdinaryIds
from maskloom.recipe import Recipe
from maskloom.rows.cutter import Cutter
from maskloom.rows.cutting import SEPARATOR
from maskloom.rows.framing import Framing, frame_rows, start_framing, stored_word_starts
from maskloom.rows.spans import RowSpans
from maskloom.rows.text_checks import check_separators
from maskloom.storage.parallel import Answer
from maskloom.stream.order import Order
from maskloom.stream.schedule import FILLER
from maskloom.tokenizer import Tokenizer

_PARTS_CHECKED_FOR_SEPARATORS = 16


@dataclass(frozen=True, kw_only=True)
class Source:
    """Some of one document's tokens in a row: `data[document][start:end]`. For Records, a whole record."""

    document: int
    start: int
    end: int
    file: str | None
    line: int | None
    id: str | int | None
    part: str | None = None
    """The name of the Mix part that it is from."""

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
    memory: Any
    """What the spans point into, held for as long as these rows may be read."""

    def take(self, rows: slice | np.ndarray) -> "Selection":
        positions, keys, parts = self.positions[rows], self.keys[rows], self.parts[rows]
        return Selection(positions, keys, parts, self.rows[rows], self.spans, self.memory)


class Reader(ABC):
    shape: RowShape
    tokenizer: Tokenizer | None
    names: list[str]
    """The parts' names. Data that is not a Mix has one part, named ""."""
    length: int | str
    """The rows' length, as a saved state holds it."""

    @abstractmethod
    def read(self, selection: Selection) -> Examples:
        """The rows, without targets unless they were stored with them. Safe on any thread."""

    def fetched(self, selection: Selection) -> Selection:
        """The same rows, with their tokens in this process's memory."""
        return selection

    def start_reading(self, selection: Selection, wide: bool) -> tuple[Examples, Framing | None]:
        """As `read`, for a selection that is already `fetched`.

        If a Framing is returned, the rows are not yet written: the caller writes them, and holds `selection` till then.
        """
        return self.read(selection), None

    @abstractmethod
    def sources(self, selection: Selection) -> list[list[Source]]: ...

    def name_row(self, selection: Selection, row: int) -> str:
        """For an error message."""
        sources = self.sources(selection.take(slice(row, row + 1)))[0]
        return f"the row at position {selection.positions[row]}" + (f" ({sources[0]})" if sources else "")

    def use_user_ids(self, examples: Examples, selection: Selection) -> None:  # noqa: B027
        """Replace document numbers in `examples.origins` by the user's ids."""

    @abstractmethod
    def identity(self, part: int) -> dict[str, str]:
        """The entries of a saved state that identify a part's data."""

    @contextmanager
    def naming(self, part: int) -> Iterator[None]:
        """Add the part's name to any OptionError or StateError raised in this context."""
        try:
            yield
        except (OptionError, StateError) as error:
            if not self.names[part]:
                raise
            raise type(error)(f"the Mix part {self.names[part]!r}: {error}") from None


class DocumentReader(Reader):
    """Reads rows cut from documents. Spans are memory addresses, so more parts or shards cost nothing extra."""

    tokenizer: Tokenizer

    def __init__(self, parts: Mapping[str, Corpus], recipe: Recipe) -> None:
        assert recipe.seq_len is not None and recipe.rows is not None
        self.names, self.corpora = list(parts), list(parts.values())
        self.tokenizer = self.corpora[0].tokenizer
        text = recipe.objective.row_text(recipe.rows, self.tokenizer, recipe.seq_len) if recipe.objective else None
        self.cutter = Cutter(recipe.rows, self.tokenizer, recipe.seq_len, recipe.seed, text)
        self.shape, self.length = replace(self.cutter.shape, seq_len=recipe.seq_len), self.cutter.length
        self._ids = OrdinaryIds.of(self.tokenizer.token_flags)
        self._has_words = any(corpus.has_words for corpus in self.corpora)
        self._slowest = slowest(corpus.stored for corpus in self.corpora)
        self.window_blocks = max(1, recipe.shuffle_window // block_scale(recipe.seq_len))
        if self.cutter.across and self.cutter.separator is None:
            distinct = {corpus.stored.digest: corpus for corpus in self.corpora}
            for corpus in list(distinct.values())[:_PARTS_CHECKED_FOR_SEPARATORS]:
                check_separators(corpus)

    def for_parts(self, work: Callable[[int], Answer], parts: Sequence[int]) -> list[Answer]:
        """As `map`. Remote parts are worked on together, so that their requests overlap."""

        def named(part: int) -> Answer:
            with self.naming(part):
                return work(part)

        return self._slowest.each(named, parts)

    def fetched(self, selection: Selection) -> Selection:
        rows, spans, copy = self._slowest.placement.in_memory(selection.rows, selection.spans)
        return Selection(selection.positions, selection.keys, selection.parts, rows, spans, (selection.memory, copy))

    def read(self, selection: Selection) -> Examples:
        selection = self.fetched(selection)
        examples, framing = self.start_reading(selection, wide=False)
        row = frame_rows(framing)
        if row < len(examples):
            where = self.name_row(selection, row)  # this reads its documents in Python, which names a damaged file
            check_ids(where, examples.inputs[row].view(np.uint32), len(framing.ids.flags))
            raise damaged_sums(where)
        return examples

    def start_reading(self, selection: Selection, wide: bool) -> tuple[Examples, Framing]:
        spans, cutter = RowSpans(selection.rows, selection.spans), self.cutter
        examples, framing = start_framing(spans, cutter.frame, cutter.shape, self._ids, wide)
        if self._has_words:
            examples.word_starts = stored_word_starts(spans, cutter.frame, cutter.shape.seq_len)
        return examples, framing

    def sources(self, selection: Selection) -> list[list[Source]]:
        return [
            [self._source(part, span) for span in selection.spans[first:end] if span["document"] != SEPARATOR]
            for part, (first, end) in zip(selection.parts.tolist(), selection.rows, strict=True)
        ]

    def _source(self, part: int, span: np.ndarray) -> Source:
        corpus, document = self.corpora[part], int(span["document"])
        start, origin = len(corpus[document]) - int(span["room"]), corpus.origin(document)
        end, name = start + int(span["length"]), self.names[part] or None
        return Source(document=document, start=start, end=end, part=name, **vars(origin))

    def use_user_ids(self, examples: Examples, selection: Selection) -> None:
        for part, rows in _grouped(selection.parts):
            real = rows[examples.origins[rows, 0] >= 0]
            examples.origins[real, 0] = self.corpora[part].integer_ids(examples.origins[real, 0])

    def identity(self, part: int) -> dict[str, str]:
        return {"data": self.corpora[part].digest, "tokenizer": self.tokenizer.digest}


class RecordReader(Reader):
    """Reads stored rows. If the recipe has an objective, they come with their original tokens and no targets."""

    def __init__(self, parts: Mapping[str, Records], recipe: Recipe) -> None:
        self.names, self.records = list(parts), list(parts.values())
        self.shape, self._unmask = self.records[0].shape, recipe.objective is not None
        self.tokenizer = next((records.tokenizer for records in self.records if records.tokenizer), None)
        self.length, objective = self.shape.seq_len, recipe.objective
        if objective and self.tokenizer and objective.row_text(objective.default_rows, self.tokenizer, self.length):
            raise OptionError(f"{objective} cuts rows of its own, and records are rows already. Build a corpus.")
        if recipe.rows is not None:
            raise OptionError(f"records are rows already, so rows={recipe.rows} can't apply. Leave rows out.")
        for name, records in parts.items():
            if recipe.seq_len not in (None, records.shape.seq_len):
                raise OptionError(
                    f"seq_len={recipe.seq_len}, but these records have {records.shape.seq_len} tokens. "
                    "Leave seq_len out."
                )
            if records.shape != self.shape or (records.tokenizer is None) != (self.tokenizer is None):
                raise OptionError(
                    f"the Mix parts {self.names[0]!r} and {name!r} must have rows of one shape and one tokenizer: "
                    f"they are {self.shape} and {records.shape}."
                )
        self._orders = [Order(np.array([len(parts[name])]), recipe.seed, name, recipe.shuffle, 1) for name in parts]

    def find(self, parts: np.ndarray, own: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The random keys and the numbers of `count` records: those at each part's `own` positions, and then filler."""
        numbers, keys = np.full(count, FILLER, np.int64), np.zeros(count, np.int64)
        for part, rows in _grouped(parts):
            numbers[rows], keys[rows] = self._orders[part].of_one_block(own[rows])
        return keys, numbers

    def read(self, selection: Selection) -> Examples:
        numbers, count = selection.rows, np.count_nonzero(selection.rows != FILLER)
        if count == len(numbers) and len(self.records) == 1:
            examples = self.records[0].read(numbers)
        else:
            examples = Examples.filler(self.shape, len(numbers))
            for part, rows in _grouped(selection.parts[:count]):
                examples[rows] = self.records[part].read(numbers[rows])
        if self._unmask:
            examples.inputs = examples.tokens
            examples.labels.fill(IGNORE)
            highest = examples.inputs.view(np.uint32).max(axis=1)  # masking kernels use ids as unchecked indices
            row = highest.argmax()
            if self.tokenizer is not None and highest[row] >= self.tokenizer.vocab_size:
                origin = self.records[selection.parts[row]].origin(int(selection.rows[row]))
                raise bad_token(f"{origin.file}, record {origin.line}", int(highest[row]), self.tokenizer.vocab_size)
        return examples

    def sources(self, selection: Selection) -> list[list[Source]]:
        lengths = self.read(selection).lengths.tolist()
        rows = zip(selection.parts.tolist(), selection.rows.tolist(), lengths, strict=True)
        return [[] if index == FILLER else [self._source(part, index, length)] for part, index, length in rows]

    def _source(self, part: int, index: int, length: int) -> Source:
        origin, name = self.records[part].origin(index), self.names[part] or None
        return Source(document=index, start=0, end=length, part=name, **vars(origin))

    def identity(self, part: int) -> dict[str, str]:
        return {"data": self.records[part].digest}


def _grouped(parts: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    return ((part, np.flatnonzero(parts == part)) for part in np.flatnonzero(np.bincount(parts)).tolist())
