"""Which part of a Mix comes at which position. Rows are dealt a period at a time, and shuffled within it."""

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from maskloom.kernels.jit import kernel
from maskloom.kernels.randomness import permute, root_key

PERIOD = 65_536


class Deal(ABC):
    def __init__(self, seed: int, shuffle: bool) -> None:
        self._seed, self._shuffle = seed, shuffle
        self._latest: tuple[int, np.ndarray, np.ndarray, np.ndarray] | None = None

    @abstractmethod
    def _period(self, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns three arrays for a period.

        They are each part's rows before the period; the part at each of its places; and at each place, how many rows
        that part has already given in the period.
        """

    def _pattern(self, counts: np.ndarray, purpose: str) -> tuple[np.ndarray, np.ndarray]:
        """The last two arrays of `_period`. Parts are shuffled, or a rank might always get the same part."""
        parts = np.repeat(np.arange(len(counts)), counts)
        if self._shuffle:
            parts = parts[permute(root_key(self._seed, purpose), np.arange(len(parts)), len(parts))]
        else:
            due = (np.arange(len(parts)) - (np.cumsum(counts) - counts)[parts] + 0.5) / counts[parts]
            parts = parts[np.argsort(due, kind="stable")]
        _count_turns(parts, np.zeros(len(counts), np.int64), turns := np.empty_like(parts))
        return parts, turns

    def _cached(self, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        latest = self._latest
        if latest is None or latest[0] != number:
            latest = self._latest = number, *self._period(number)
        return latest[1:]

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For ascending positions: the part, and how many rows it has given before."""
        parts, own = np.empty((2, len(positions)), np.int64)
        first = 0
        while first < len(positions):
            number = int(positions[first]) // PERIOD
            some = slice(first, first := int(np.searchsorted(positions, (number + 1) * PERIOD)))
            (before, pattern, turns), places = self._cached(number), positions[some] - number * PERIOD
            parts[some] = pattern[places]
            own[some] = before[parts[some]] + turns[places]
        return parts, own

    def drawn(self, position: int) -> np.ndarray:
        """How many rows each part gives before `position`."""
        before, pattern, _ = self._cached(position // PERIOD)
        return before + np.bincount(pattern[: position % PERIOD], minlength=len(before))


@kernel
def _count_turns(parts: np.ndarray, counts: np.ndarray, turns: np.ndarray) -> None:
    for place in range(len(parts)):
        turns[place] = counts[parts[place]]
        counts[parts[place]] += 1


class QuotaDeal(Deal):
    """Every period is the same, so a share is a whole number of rows in 65,536."""

    def __init__(self, quotas: Sequence[int], seed: int, shuffle: bool) -> None:
        super().__init__(seed, shuffle)
        self._quotas = np.array(quotas)
        self._every_period = self._pattern(self._quotas, "mix")

    def _period(self, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return number * self._quotas, *self._every_period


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
            counts[first] = (2 * (both := counts.pop()) * light + whole) // (2 * whole)
            counts[second] = both - counts[first]
        return np.array(counts)


class ShareDeal(Deal):
    """A deal for any shares, however small. Each period is dealt anew. It ends after `num_rows`."""

    def __init__(self, shares: Apportionment, seed: int, shuffle: bool, purpose: str, num_rows: int = 2**63) -> None:
        super().__init__(seed, shuffle)
        self._shares, self._purpose, self._num_rows = shares, purpose, num_rows

    def _period(self, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        before, after = (self._shares.of(min(edge * PERIOD, self._num_rows)) for edge in (number, number + 1))
        return before, *self._pattern(after - before, f"{self._purpose}/{number}")
