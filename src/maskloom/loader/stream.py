"""The endless stream of rows that data and settings define. Threads, ranks and batches only cut it up."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from maskloom.examples import Examples, RowShape
from maskloom.rows import Rows
from maskloom.rows.framing import Framing
from maskloom.rows.windows import TokenAccount
from maskloom.tokenizer import Tokenizer

FILLER = -1
"""The position of a row of padding."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that decides which tokens come at which position, besides the data."""

    seq_len: int | None
    rows: Rows | None
    seed: int
    shuffle: bool
    shuffle_window: int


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

    def take(self, rows: slice | np.ndarray) -> "Selection":
        return Selection(self.positions[rows], self.keys[rows], self.parts[rows], self.rows[rows], self.spans)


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
    def restore(self, state: dict[str, Any]) -> None:
        """Take up the data's share of a saved state, or refuse it."""
