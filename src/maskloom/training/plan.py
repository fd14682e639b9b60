"""A run's length and learning rates. These count rows, so the number of ranks does not change them."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Turn:
    """A run that took up another plan goes in a straight line from the rate that it had to that plan's."""

    start: float
    length: float
    rate: float


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    step_rows: int
    """Rows in a step, over all ranks, when the run began. Options given in steps count steps of this size."""
    warmup: int
    """The warm-up's length, in the units of `progress`."""
    rates: list[float]
    """Each stage's peak."""
    schedule: str
    decay_start: int
    turn: Turn | None = None
    positions: list[int]
    progress: list[float]
    """The work done at each of the `positions`, in rows. Later stages' tokens are converted to first-stage rows."""

    @property
    def end(self) -> int:
        return self.positions[-1]

    def progress_at(self, position: int) -> float:
        return float(np.interp(position, self.positions, self.progress))

    def share_at(self, position: int) -> float:
        return self.progress_at(position) / self.progress[-1]

    def decays_at(self, position: int) -> bool:
        return self.progress_at(position) > self.decay_start

    def rate_at(self, position: int) -> float:
        """The rate of the step that starts here: a linear warm-up, the stage's peak, and a decay to 0 at the end."""
        done, end = self.progress_at(position), self.progress[-1]
        falling = (end - done) / max(1, end - self.decay_start)
        if self.schedule == "cosine":
            falling = (1 - math.cos(math.pi * min(1, falling))) / 2
        rate = self.rates[0]
        for start, stop, peak in zip(self.progress[1:], self.progress[2:], self.rates[1:], strict=False):
            if done >= start:
                rate += (peak - rate) * self._risen(done - start, min(self.warmup, (stop - start) / 2))
        rate *= min(self._risen(done, self.warmup), falling)
        if self.turn is not None and self.turn.start <= done < self.turn.start + self.turn.length:
            rate = self.turn.rate + (rate - self.turn.rate) * self._risen(done - self.turn.start, self.turn.length)
        return rate

    def _risen(self, done: float, length: float) -> float:
        return min(1, (done + self.step_rows) / (length + self.step_rows))
