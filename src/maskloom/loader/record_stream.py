"""The stream of rows that are stored as records."""

from typing import Any

import numpy as np

from maskloom.corpus.shard import bad_token
from maskloom.errors import OptionError
from maskloom.examples import IGNORE, Examples
from maskloom.formats.records import Records
from maskloom.loader.order import Order
from maskloom.loader.state import check_digest
from maskloom.loader.stream import FILLER, Selection, Settings, Source, Stream
from maskloom.rows.spans import SPAN


class RecordStream(Stream):
    """With `unmask`, rows come with their original tokens and no targets, for an objective to mask anew."""

    def __init__(self, records: Records, settings: Settings, unmask: bool, name: str = "") -> None:
        if settings.rows is not None:
            raise OptionError(f"records are rows already, so rows={settings.rows} can't apply. Leave rows out.")
        if settings.seq_len not in (None, records.shape.seq_len):
            raise OptionError(
                f"seq_len={settings.seq_len}, but these records have {records.shape.seq_len} tokens. Leave seq_len out."
            )
        if not len(records):
            raise OptionError("there are no records in these files.")
        self.records, self._unmask = records, unmask
        self.shape, self.tokenizer, self.num_rows = records.shape, records.tokenizer, len(records)
        self._order = Order(np.array([len(records)]), settings.seed, name, settings.shuffle, 1)

    def select(self, positions: np.ndarray) -> Selection:
        keys, parts = np.zeros((2, len(positions)), np.int64)
        rows = np.full(len(positions), FILLER, np.int64)
        for window in self._order.by_window(positions[positions != FILLER]):
            rows[window.places], keys[window.places] = window.rows, window.keys
        return Selection(positions, keys, parts, rows, np.empty(0, SPAN))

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

    def restore(self, state: dict[str, Any]) -> None:
        check_digest(state.get("data"), self.records.digest)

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
