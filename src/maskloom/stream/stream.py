"""The stream of rows that data and settings define. Threads, ranks and batches only cut it up."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.formats.records import Records
from maskloom.recipe import Recipe
from maskloom.rows.token_account import TokenAccount
from maskloom.rows.windows import EpochPlan
from maskloom.stream.order import Order, Supply, WindowTable
from maskloom.stream.readers import DocumentReader, Reader, RecordReader, Selection
from maskloom.stream.schedule import FILLER

MAX_POSITION = 2**62


class Stream(ABC):
    reader: Reader
    num_rows: int | None
    """Rows in an epoch; None where there are no epochs."""
    account: TokenAccount | None = None
    table: WindowTable | None = None
    """None for records."""
    start = 0
    """The first position. It is 0 except in a stage."""

    @abstractmethod
    def select(self, positions: np.ndarray) -> Selection:
        """Find the rows at `positions`, which must ascend, except for any FILLER at the end."""

    def identity(self, position: int) -> dict[str, Any]:
        """The entries of a saved state that identify the data."""
        return self.reader.identity(0)

    def resumed(self, state: dict[str, Any]) -> "Stream":
        """The stream that continues from a saved state. Raises StateError if the state is for other data."""
        self.reader.check_identity(0, state)
        return self


class CorpusStream(Stream):
    reader: DocumentReader
    table: WindowTable

    def __init__(self, corpus: Corpus, recipe: Recipe) -> None:
        self.reader = DocumentReader({"": corpus}, recipe)
        plan = EpochPlan(corpus, self.reader.cutter)
        order = Order(plan.rows_per_block, recipe.seed, "", recipe.shuffle, self.reader.window_blocks)
        self.table = WindowTable([Supply(plan, order)], self.reader.cutter)
        self.num_rows, self.account = order.num_rows, plan.account

    def select(self, positions: np.ndarray) -> Selection:
        parts = np.zeros_like(own := positions[positions != FILLER])
        return self.reader.selection(self.table, positions, parts, parts, own)


class RecordStream(Stream):
    reader: RecordReader

    def __init__(self, records: Records, recipe: Recipe) -> None:
        self.reader, self.num_rows = RecordReader({"": records}, recipe), len(records)

    def select(self, positions: np.ndarray) -> Selection:
        own = positions[positions != FILLER]
        return self.reader.selection(positions, np.zeros_like(own), own)
