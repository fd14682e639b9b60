"""Rows that another program already made."""

from abc import ABC, abstractmethod

import numpy as np

from maskloom.corpus.shard import Origin
from maskloom.examples import Examples, RowShape
from maskloom.tokenizer import Tokenizer


class Records(ABC):
    """Ready rows in files, read in any order. Picklable, and safe to read from several threads. Made by `ml.open`."""

    shape: RowShape
    digest: str
    """Identifies the content, wherever it lies."""
    tokenizer: Tokenizer | None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: np.ndarray) -> Examples:
        """These records (int64, at least one), with their stored targets. Damage is a DataError, never a wrong row."""

    @abstractmethod
    def origin(self, index: int) -> Origin:
        """A record's file, and its number there."""
