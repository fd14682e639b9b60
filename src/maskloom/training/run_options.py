"""A run's options, and its length and learning-rate schedule. These count rows, so ranks don't change them."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from maskloom.errors import OptionError, check_choice, check_count, check_flag, check_int, check_number
from maskloom.loader.loader import Loader

WARMUP_SHARE = 0.06


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The arguments of `ml.train` that are not the Loader's."""

    tokens: Any = None
    epochs: Any = None
    steps: Any = None
    learning_rate: float | None = None
    warmup_steps: int | None = None
    grad_accum_steps: int = 1
    save_every: int | None = None
    eval_every: int | None = None
    held_out_tokens: Any = None
    precision: str = "auto"
    from_scratch: bool = False
    skip: Any = ()
    report_to: Any = None

    def __post_init__(self) -> None:
        if len(lengths := [name for name in ("tokens", "epochs", "steps") if getattr(self, name) is not None]) > 1:
            raise OptionError(f"{' and '.join(lengths)} each set the run's length. Give one of them.")
        for name, least in (("tokens", 1), ("held_out_tokens", 0)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_count(name, getattr(self, name), least))
        for name, least in (("steps", 1), ("warmup_steps", 0), ("save_every", 1), ("eval_every", 1)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_int(name, getattr(self, name), least, 1 << 40))
        for name in ("epochs", "learning_rate"):
            if getattr(self, name) is not None and check_number(name, getattr(self, name), 0) == 0:
                raise OptionError(f"{name}=0 would train nothing. Give a number above 0.")
        check_int("grad_accum_steps", self.grad_accum_steps, 1, 1 << 16)
        check_choice("precision", self.precision, ("auto", "fp32", "bf16", "fp16"))
        check_flag("from_scratch", self.from_scratch)
        several = isinstance(self.skip, Iterable) and not isinstance(self.skip, str | range)
        object.__setattr__(self, "skip", tuple(map(_positions, self.skip if several else [self.skip])))


def _positions(given: Any) -> range:
    if isinstance(given, str) and (found := re.fullmatch(r"([0-9]{1,18}):([0-9]{1,18})", given)):
        given = range(int(found[1]), int(found[2]))
    elif isinstance(given, tuple | list) and len(given) == 2:
        given = range(*(check_int("skip", end, 0, 2**62) for end in given))
    if not isinstance(given, range) or not given or given.step != 1:
        raise OptionError(f'skip={given!r} must be ranges of positions, as in skip=["4096:4160"] or [(4096, 4160)].')
    return given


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

    def rate_at(self, position: int) -> float:
        """A linear warm-up, and then a linear decay to 0 at the end."""
        done, end = self.progress_at(position), self.progress[-1]
        rising = (done + self.step_rows) / (self.warmup + self.step_rows)
        return self.peak_rate * min(1, rising, (end - done) / max(1, end - self.warmup))


def plan_run(
    options: RunOptions, default_rate: float, step_rows: int, loader: Loader, text_per_row: float, begun: RunPlan | None
) -> RunPlan:
    """`begun` is the plan in the checkpoint, if there is one. A longer run keeps its warm-up."""
    step_rows = begun.step_rows if begun else step_rows
    if loader.staged:
        if options.steps or options.tokens or options.epochs:
            raise OptionError("the recipe's stages set the run's length. Leave out tokens, epochs and steps.")
        positions, tokens = loader.staged.positions, [stage.stream.account.used for stage in loader.staged.stages]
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


def _rows(options: RunOptions, step_rows: int, epoch_rows: int | None, text_per_row: float) -> int:
    if options.steps:
        return int(options.steps * step_rows)
    if options.tokens:
        return math.ceil(options.tokens / text_per_row)
    if epoch_rows is None:
        raise OptionError("a Mix has no epochs. Give the length as tokens or steps, as in --tokens 50M.")
    return math.ceil((options.epochs or 1) * epoch_rows)
