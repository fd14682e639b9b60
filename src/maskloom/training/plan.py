"""A run's length and learning rates. These count rows, so the number of ranks does not change them."""

import math
from dataclasses import dataclass

import numpy as np

from maskloom.errors import OptionError, check_int
from maskloom.loader.loader import Loader
from maskloom.training.options import TrainOptions

WARMUP_SHARE = 0.06


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    step_rows: int
    """Rows in a step, over all ranks, when the run began. Options given in steps count steps of this size."""
    warmup: int
    """The warm-up's length, in the units of `progress`."""
    peak_rate: float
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

    def rate_at(self, position: int) -> float:
        """A linear warm-up, and then a linear decay to 0 at the end."""
        done, end = self.progress_at(position), self.progress[-1]
        rising = (done + self.step_rows) / (self.warmup + self.step_rows)
        return self.peak_rate * min(1, rising, (end - done) / max(1, end - self.warmup))


def plan_training(
    options: TrainOptions,
    default_rate: float,
    step_rows: int,
    loader: Loader,
    text_per_row: float,
    begun: RunPlan | None,
) -> RunPlan:
    """`begun` is the plan in the checkpoint, if there is one. A longer run keeps its warm-up."""
    step_rows = begun.step_rows if begun else step_rows
    if loader.stage_positions:
        if options.steps or options.tokens or options.epochs:
            raise OptionError("the recipe's stages set the run's length. Leave out tokens, epochs and steps.")
        positions = loader.stage_positions
        tokens = [sum(account.used for account in stage.stream.accounts.values()) for stage in loader.run.stages]
        progress = (np.cumsum([0, *tokens]) * positions[1] / tokens[0]).tolist()
    else:
        positions = [0, check_int("the run's rows", _rows(options, step_rows, loader.num_rows, text_per_row), 1, 2**61)]
        progress = list(map(float, positions))
    if options.warmup_steps is not None:
        warmup = options.warmup_steps * step_rows
    else:
        warmup = begun.warmup if begun else int(WARMUP_SHARE * progress[-1])
    rate = options.learning_rate or default_rate
    return RunPlan(step_rows=step_rows, warmup=warmup, peak_rate=rate, positions=positions, progress=progress)


def _rows(options: TrainOptions, step_rows: int, epoch_rows: int | None, text_per_row: float) -> int:
    if options.steps:
        return int(options.steps * step_rows)
    if options.tokens:
        return math.ceil(int(options.tokens) / text_per_row)
    if epoch_rows is None:
        raise OptionError("a Mix has no epochs. Give the length as tokens or steps, as in --tokens 50M.")
    return math.ceil((options.epochs or 1) * epoch_rows)
