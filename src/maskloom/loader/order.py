"""Which row comes at which position."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from maskloom.kernels.randomness import draws, permute, root_key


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
