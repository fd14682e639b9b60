"""Which row comes at which position, and which positions make which rank's batches."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from maskloom.kernels.randomness import draws, permute, root_key

FILLER = -1
"""The position of a row of padding."""


class WindowRows(NamedTuple):
    """Those of some positions that fall in one window."""

    blocks: np.ndarray
    """The window's blocks, ascending."""
    places: np.ndarray
    """Which of the positions."""
    rows: np.ndarray
    """Their rows, numbered through the window's blocks."""
    keys: np.ndarray
    """A random key for each, which depends on the seed, the epoch and the row alone."""


class _Epoch(NamedTuple):
    number: int
    blocks: np.ndarray
    first_places: np.ndarray
    """Where each window starts in the epoch, with a closing entry."""


class Order:
    """An epoch permutes the blocks, deals them into windows of equal size, and permutes each window's rows."""

    def __init__(self, rows_per_block: np.ndarray, seed: int, purpose: str, shuffle: bool, window: int) -> None:
        self._rows, self._shuffle = np.ascontiguousarray(rows_per_block, np.int64), shuffle
        self._first_rows = np.cumsum(self._rows) - self._rows
        self.num_rows = int(self._rows.sum())
        windows = -(-len(self._rows) // window)
        self._edges = np.arange(windows + 1) * len(self._rows) // windows
        self._block_key, self._row_key, self._mask_key = (
            root_key(seed, f"{purpose}/{use}") for use in ("blocks", "rows", "masks")
        )
        self._latest: _Epoch | None = None

    def by_window(self, positions: np.ndarray) -> Iterator[WindowRows]:
        """The ascending `positions`, a window at a time."""
        epochs, places = np.divmod(positions, self.num_rows)
        if len(self._edges) == 2:  # one window, the same in every epoch
            rows = self._shuffled(epochs, places, self.num_rows, 0)
            yield WindowRows(np.arange(len(self._rows)), np.arange(len(rows)), rows, self._keys(epochs, rows))
            return
        first = 0
        while first < len(positions):
            epoch = self._epoch(int(epochs[first]))
            window = int(np.searchsorted(epoch.first_places, places[first], "right")) - 1
            start, stop = epoch.first_places[window : window + 2].tolist()
            end = int(np.searchsorted(positions, epoch.number * self.num_rows + stop))
            blocks = np.sort(epoch.blocks[self._edges[window] : self._edges[window + 1]])
            rows = self._shuffled(epochs[first:end], places[first:end] - start, stop - start, window)
            keys = self._keys(epochs[first:end], self._corpus_rows(blocks, rows))
            yield WindowRows(blocks, np.arange(first, end), rows, keys)
            first = end

    def _shuffled(self, epochs: np.ndarray, places: np.ndarray, size: int, window: int) -> np.ndarray:
        if not self._shuffle:
            return places
        return permute(draws(draws(self._row_key, epochs), np.full(len(places), window)), places, size)

    def _keys(self, epochs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return draws(draws(self._mask_key, epochs), rows)

    def _corpus_rows(self, blocks: np.ndarray, rows: np.ndarray) -> np.ndarray:
        firsts = np.cumsum(self._rows[blocks]) - self._rows[blocks]
        return rows + (self._first_rows[blocks] - firsts)[np.searchsorted(firsts, rows, "right") - 1]

    def _epoch(self, number: int) -> _Epoch:
        epoch = self._latest
        if epoch is None or epoch.number != number:
            blocks = np.arange(len(self._rows))
            if self._shuffle:
                blocks = permute(draws(self._block_key, np.array([number]))[0], blocks, len(blocks))
            first_places = np.concatenate([[0], np.cumsum(self._rows[blocks])])[self._edges]
            epoch = self._latest = _Epoch(number, blocks, first_places)
        return epoch


@dataclass(frozen=True)
class Schedule:
    """One rank's batches from `start` to the end of that epoch."""

    start: int
    num_rows: int | None
    """In an epoch; None for a loader that never ends."""
    batch_size: int
    rank: int
    world_size: int
    last: str

    @property
    def stride(self) -> int:
        """Positions in a global batch."""
        return self.batch_size * self.world_size

    @property
    def end(self) -> int | None:
        """Where the next epoch starts."""
        return None if self.num_rows is None else (self.start // self.num_rows + 1) * self.num_rows

    @property
    def steps(self) -> int | None:
        if self.end is None:
            return None
        whole, rest = divmod(self.end - self.start, self.stride)
        return whole + (rest > 0 and self.last != "drop")

    @property
    def countdown(self) -> int:
        """`steps`, or more than any run takes."""
        return sys.maxsize if self.steps is None else self.steps

    def position_after(self, steps: int) -> int:
        """After the last step, that is the next epoch's start."""
        return self.start + steps * self.stride if steps < self.countdown else self.end or 0

    def positions(self, steps: range) -> np.ndarray:
        """This rank's positions in these steps, back to back."""
        firsts = self.start + self.rank * self.batch_size + np.arange(steps.start, steps.stop, steps.step) * self.stride
        positions = (firsts[:, None] + np.arange(self.batch_size)).reshape(-1)
        if self.end is None or self.last == "drop":
            return positions
        if self.last == "short":
            return positions[positions < self.end]
        return np.where(positions < self.end, positions, FILLER)
