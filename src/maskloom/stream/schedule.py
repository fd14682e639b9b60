"""Which positions make which rank's batches."""

import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

import numpy as np

FILLER = -1
"""The position of a row of padding."""
ENDLESS = sys.maxsize
"""The steps of a loop that never ends."""


@dataclass(frozen=True, kw_only=True)
class StepRange:
    """One rank's batches for as long as the stage and the batch size stay the same."""

    stage: int
    start: int
    end: int | None
    """Where the stage or the epoch ends, if it does."""
    steps: int
    batch_size: int
    rank: int
    world_size: int
    last: str

    @property
    def stride(self) -> int:
        """Positions in a global batch."""
        return self.batch_size * self.world_size

    def rows(self, steps: int) -> int:
        """Rows in so many of its first steps, over all ranks and without filler."""
        return steps * self.stride if self.end is None else min(steps * self.stride, self.end - self.start)

    def positions(self, steps: range) -> np.ndarray:
        """This rank's positions in these steps, back to back."""
        firsts = self.start + self.rank * self.batch_size + np.arange(steps.start, steps.stop, steps.step) * self.stride
        positions = (firsts[:, None] + np.arange(self.batch_size)).reshape(-1)
        if self.end is None or self.last == "drop":
            return positions
        if self.last == "short":
            return positions[positions < self.end]
        return np.where(positions < self.end, positions, FILLER)


@dataclass(frozen=True)
class Schedule:
    """One rank's batches from `start` to the `end` of that epoch, if it has one."""

    start: int
    end: int | None
    ranges: tuple[StepRange, ...]

    @cached_property
    def countdown(self) -> int:
        """Its steps, or ENDLESS."""
        return sum(each.steps for each in self.ranges)

    def position_after(self, steps: int) -> int:
        """After a stage's last step, this is the next stage's start. After the last of all, it is the next epoch's."""
        if not steps and self.ranges:
            return self.start
        for each in self.ranges:
            if steps < each.steps:
                return each.start + steps * each.stride
            steps -= each.steps
        return self.end or 0

    def positions_after(self) -> Iterable[int]:
        """Each step's `position_after`."""
        starts = (
            range(each.start, min(each.start + each.steps * each.stride, ENDLESS), each.stride) for each in self.ranges
        )
        return islice(chain(chain.from_iterable(starts), [self.end or 0]), 1, None)

    def divide(self, steps: range) -> Iterator[tuple[StepRange, range]]:
        """Each range that has some of these steps, and their numbers within it."""
        before = 0
        for each in self.ranges:
            some = steps[bisect_left(steps, before) : bisect_left(steps, before + each.steps)]
            if some:
                yield each, range(some.start - before, some.stop - before, some.step)
            before += each.steps
