"""Which positions make which rank's batches."""

import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

FILLER = -1
"""The position of a row of padding."""


@dataclass(frozen=True)
class Schedule:
    """One rank's batches from `start` to the end of that epoch."""

    start: int
    num_rows: int | None
    """Rows in an epoch; None for a loader that never ends."""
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
        """`steps`, or `sys.maxsize` for a loader that never ends."""
        return sys.maxsize if self.steps is None else self.steps

    def position_after(self, steps: int) -> int:
        """The position after so many steps. After the last step, it is the next epoch's start."""
        return self.start + steps * self.stride if steps < self.countdown else self.end or 0

    def positions_after(self) -> Iterable[int]:
        """Each step's `position_after`."""
        if self.end is None:
            return range(self.start + self.stride, sys.maxsize, self.stride)
        return chain(range(self.start + self.stride, self.end, self.stride)[: self.countdown - 1], [self.end])

    def legs(self, steps: range) -> Iterator["Leg"]:
        yield Leg(None, self, steps)

    def positions(self, steps: range) -> np.ndarray:
        """This rank's positions in these steps, back to back."""
        firsts = self.start + self.rank * self.batch_size + np.arange(steps.start, steps.stop, steps.step) * self.stride
        positions = (firsts[:, None] + np.arange(self.batch_size)).reshape(-1)
        if self.end is None or self.last == "drop":
            return positions
        if self.last == "short":
            return positions[positions < self.end]
        return np.where(positions < self.end, positions, FILLER)


class Leg(NamedTuple):
    """Some steps in which the stage and the batch size stay the same."""

    stage: int | None
    schedule: Schedule
    steps: range
    """Step numbers within `schedule`."""

    @property
    def rows(self) -> int:
        """Rows in these steps, over all ranks and without filler. Assumes that they are the schedule's first."""
        rows, end = len(self.steps) * self.schedule.stride, self.schedule.end
        return rows if end is None else min(rows, end - self.schedule.start)


@dataclass(frozen=True)
class StagedSchedule:
    """One rank's batches from `start` to the end of a run of stages. It is used in place of a Schedule."""

    start: int
    end: int
    all_legs: tuple[Leg, ...]

    @cached_property
    def steps(self) -> int:
        return sum(len(leg.steps) for leg in self.all_legs)

    @property
    def countdown(self) -> int:
        return self.steps

    def position_after(self, steps: int) -> int:
        """The position after so many steps. After a stage's last step, it is the next stage's start."""
        if not steps and self.steps:
            return self.start
        for _, schedule, own in self.all_legs:
            if steps < len(own):
                return schedule.position_after(steps)
            steps -= len(own)
        return self.end

    def positions_after(self) -> Iterable[int]:
        starts = (range(s.start, s.start + len(own) * s.stride, s.stride) for _, s, own in self.all_legs)
        return islice(chain(chain.from_iterable(starts), [self.end]), 1, None)

    def legs(self, steps: range) -> Iterator[Leg]:
        before = 0
        for stage, schedule, own in self.all_legs:
            some = steps[bisect_left(steps, before) : bisect_left(steps, before + len(own))]
            if some:
                yield Leg(stage, schedule, range(some.start - before, some.stop - before, some.step))
            before += len(own)
