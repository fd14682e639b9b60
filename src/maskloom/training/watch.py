"""Tells early that a run is going badly. The run goes on, since it may yet recover."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import numpy as np
import torch

from maskloom.batch import IGNORE
from maskloom.errors import log
from maskloom.loader import Loader
from maskloom.training.run_state import RunState

WINDOW = 10
"""Steps whose median loss is judged, so that one odd batch says nothing."""
PATIENCE = 200, 2000
"""A plateau is reported after half of the run, but within these numbers of steps after the warm-up."""


class Watch:
    def __init__(self, state: RunState, loader: Loader, is_untrained: bool) -> None:
        self._state, self._loader, self._may_stall = state, loader, is_untrained
        self._losses: deque[float] = deque(maxlen=WINDOW)
        self._lowest, self._stage, self._has_spoken = np.inf, loader.stage, loader.rank > 0

    def note(self, loss: float) -> None:
        """Call this after each step."""
        if self._loader.stage != self._stage:  # other rows have another loss
            self._lowest, self._stage = np.inf, self._loader.stage
            self._losses.clear()
            return
        self._losses.append(loss)
        if self._has_spoken or len(self._losses) < 3:
            return
        recent, state = median(self._losses), self._state
        self._lowest = min(self._lowest, recent)
        lower = f"a lower --learning-rate, such as {state.plan.rate_at(state.step_start) / 3:.1g}"
        if len(self._losses) == WINDOW and min(self._losses) > self._lowest + max(1, self._lowest / 4):
            self._say(f"is diverging: its loss rose from {self._lowest:.2f} to {recent:.2f}", lower)
        elif self._may_stall and self._is_overdue():
            self._may_stall = False
            plain = self._frequency_loss()
            if recent > 0.9 * plain:
                finding = f"is on a plateau: its loss is {recent:.2f}, and token frequencies alone give"
                muon = "--optimizer muon, " if state.method.optimizer != "muon" else ""
                ways = f"{muon}{lower}, more steps, or a pre-norm model such as ModernBERT"
                self._say(f"{finding} {plain:.2f}", ways)

    def _is_overdue(self) -> bool:
        plan, (least, most) = self._state.plan, PATIENCE
        done = plan.progress_at(self._state.step_start)
        steps = (done - plan.warmup) / plan.step_rows
        return steps >= most or (steps >= least and done >= plan.progress[-1] / 2)

    def _frequency_loss(self) -> float:
        """The entropy of the latest targets, which is the loss of a model that ignores their context."""
        maker, end = self._loader.row_maker, self._state.step_start + 1
        labels = maker.at(np.arange(max(maker.stream.start, end - 1 - (1 << 20) // self._loader.seq_len), end)).labels
        counts = np.unique(labels[labels != IGNORE], return_counts=True)[1]
        return float(-(counts / counts.sum() * np.log(counts / counts.sum())).sum())

    def _say(self, finding: str, ways: str) -> None:
        self._has_spoken = True
        step = f"{self._state.step:,}"
        log.warning("at step %s, the run %s. It goes on, but a new run with %s may do better.", step, finding, ways)


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """A stalled model's gradients get so small that a CPU takes several times as long over them."""
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
