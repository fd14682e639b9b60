"""Which part of a Mix comes at which position. Rows are shared out a period at a time, and shuffled within it."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maskloom.kernels.jit import kernel
from maskloom.kernels.randomness import permute, root_key

PERIOD = 65_536


class Apportionment:
    """Divides any number of rows between parts, each within 1.7 rows of its exact share.

    More rows never give a part fewer. Rows are divided in two, and rounded, down a Huffman tree of the weights. A part
    bears its share of each rounding above it, and in such a tree those shares add up to at most the sum of the
    reciprocals of the Fibonacci numbers.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        if not all(isinstance(weight, int) for weight in weights):
            # Twelve digits, so that machines whose powers differ in the last bit agree.
            most = max(weights)
            weights = [math.ceil(float(f"{weight / most:.12g}") * 2**80) for weight in weights]
        self.weights = list(map(int, weights))
        heap = sorted((weight, part) for part, weight in enumerate(self.weights) if weight)
        self._joins: list[tuple[int, int, int, int]] = []
        while len(heap) > 1:
            (light, first), (heavy, second) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (light + heavy, len(weights) + len(self._joins)))
            self._joins.append((first, second, light, light + heavy))
        self._root = heap[0][1]

    def of(self, rows: int) -> np.ndarray:
        counts = [0] * (len(self.weights) + len(self._joins))
        counts[self._root] = rows
        for first, second, light, whole in reversed(self._joins):
            both = counts.pop()
            counts[first] = (2 * both * light + whole) // (2 * whole)
            counts[second] = both - counts[first]
        return np.array(counts)


class _Period(NamedTuple):
    number: int
    before: np.ndarray
    """Each part's rows before this period."""
    parts: np.ndarray
    """The part at each of its places."""
    turns: np.ndarray
    """At each place, how many rows that part has already given in this period."""


class Interleaver:
    """Takes rows from the parts in any shares, however small, and ends after `num_rows`.

    `purpose` seeds the order within a period, with "{}" for the period's number.
    """

    def __init__(self, shares: Apportionment, seed: int, shuffle: bool, purpose: str, num_rows: int = 2**63) -> None:
        self.shares, self._seed, self._shuffle, self._purpose, self._num_rows = shares, seed, shuffle, purpose, num_rows
        self._latest: _Period | None = None

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For ascending positions: the part, and how many rows it has given before."""
        if len(self.shares.weights) == 1:
            return np.zeros_like(positions), positions
        parts, own = np.empty((2, len(positions)), np.int64)
        first = 0
        while first < len(positions):
            period = self._period(int(positions[first]) // PERIOD)
            end = int(np.searchsorted(positions, (period.number + 1) * PERIOD))
            places = positions[first:end] - period.number * PERIOD
            parts[first:end] = period.parts[places]
            own[first:end] = period.before[parts[first:end]] + period.turns[places]
            first = end
        return parts, own

    def drawn(self, position: int) -> np.ndarray:
        """How many rows each part gives before `position`."""
        period = self._period(position // PERIOD)
        return period.before + np.bincount(period.parts[: position % PERIOD], minlength=len(period.before))

    def _period(self, number: int) -> _Period:
        latest = self._latest
        if latest is not None and latest.number == number:
            return latest
        before, after = (self.shares.of(min(edge * PERIOD, self._num_rows)) for edge in (number, number + 1))
        counts = after - before
        parts = np.repeat(np.arange(len(counts)), counts)
        if self._shuffle:  # or a rank might always get the same part
            key = root_key(self._seed, self._purpose.format(number))
            parts = parts[permute(key, np.arange(len(parts)), len(parts))]
        else:
            due = (np.arange(len(parts)) - (np.cumsum(counts) - counts)[parts] + 0.5) / counts[parts]
            parts = parts[np.argsort(due, kind="stable")]
        turns = np.empty_like(parts)
        _count_turns(parts, np.zeros(len(counts), np.int64), turns)
        self._latest = period = _Period(number, before, parts, turns)
        return period


@kernel
def _count_turns(parts: np.ndarray, counts: np.ndarray, turns: np.ndarray) -> None:
    for place in range(len(parts)):
        turns[place] = counts[parts[place]]
        counts[parts[place]] += 1
