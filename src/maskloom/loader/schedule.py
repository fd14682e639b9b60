"""Cutting the stream into global batches, and those into ranks' shares."""

import sys
from dataclasses import dataclass

import numpy as np

from maskloom.loader.stream import FILLER

LAST = ("drop", "pad", "short", "wrap")


@dataclass(frozen=True, kw_only=True)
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

    def positions(self, steps: range) -> np.ndarray:
        """This rank's positions in these steps, back to back."""
        firsts = self.start + self.rank * self.batch_size + np.arange(steps.start, steps.stop, steps.step) * self.stride
        positions = (firsts[:, None] + np.arange(self.batch_size)).reshape(-1)
        if self.end is None or self.last == "drop":
            return positions
        if self.last == "short":
            return positions[positions < self.end]
        return np.where(positions < self.end, positions, FILLER)
