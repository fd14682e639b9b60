"""What the three scores have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from maskloom.evaluation.comparing.candidates import Candidate
from maskloom.evaluation.comparing.comparison import Example, Score
from maskloom.evaluation.comparing.intervals import Statistic, interval
from maskloom.evaluation.comparing.word_scores import Advance

_MOST_GROUPS = 1000
"""More are pooled. An interval is no wider for it, and its cost stays small with many classes."""
_EXAMPLES = 10
_ROUNDING = 1e-6


class ScoredTask(ABC):
    """Items that every model gets alike. A model's outcomes are [seeds, items]."""

    unit: str
    example_unit: str
    is_share = True
    """Whether the score counts successes. If not, it is a cost, and lower is better."""
    groups: Sequence[object]
    """For each item. Those of one group are not independent."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self.notes: list[str] = []
        self.is_fair = True

    @abstractmethod
    def tokens(self, candidate: Candidate) -> int:
        """How many `outcomes` will report to `advance`."""

    @abstractmethod
    def outcomes(self, candidate: Candidate, advance: Advance) -> np.ndarray: ...

    @abstractmethod
    def sums(self, outcomes: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """[groups, 2, K], from one seed's outcomes. The score is the mean of K ratios of these, summed over groups."""

    @abstractmethod
    def shown(self, outcomes: np.ndarray) -> np.ndarray:
        """Each item's figure, in `example_unit`."""

    @abstractmethod
    def example(self, item: int) -> tuple[str, str]:
        """Its text, and what was asked of it."""

    def score(self, outcomes: Sequence[np.ndarray], names: Sequence[str]) -> Score:
        numbers: dict[object, int] = {}
        groups = np.array([numbers.setdefault(group, len(numbers)) for group in self.groups], np.int64) % _MOST_GROUPS
        statistics = [Statistic(np.stack([self.sums(seed, groups) for seed in each])) for each in outcomes]
        values = [each.value for each in statistics]
        intervals: list[tuple[float, float] | None] = [None] * len(outcomes)
        if len(outcomes) > 1 and self.is_fair and len(numbers) < 2:
            self.notes.append("no verdict, as an interval needs two different texts or more")
        elif self.is_fair:
            step = 1 / max(1, len(groups)) if self.is_share else 0
            intervals[1:] = [interval(statistics[0], each, step) for each in statistics[1:]]
        shown = np.stack([self.shown(each) for each in outcomes], 1)
        spreads = np.ptp(shown, axis=1)
        widest = [item for item in np.argsort(-spreads, kind="stable")[:_EXAMPLES] if spreads[item] > _ROUNDING]
        return Score(
            unit=self.unit,
            higher_is_better=self.is_share,
            values=values,
            intervals=intervals,
            verdicts=[None, *map(self._verdict, intervals[1:])],
            by_seed=[each.by_seed.tolist() for each in statistics] if len(outcomes[0]) > 1 else None,
            counts=self.counts,
            notes=self.notes,
            example_unit=self.example_unit,
            examples=[Example(*self.example(item), shown[item].tolist()) for item in widest],
        )

    def _verdict(self, bounds: tuple[float, float] | None) -> str:
        if bounds is None:
            return "no verdict"
        if bounds[0] <= _ROUNDING and bounds[1] >= -_ROUNDING:
            return "no clear difference"
        return "better" if (bounds[0] > 0) == self.is_share else "worse"


def ratio_sums(tops: np.ndarray, bottoms: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """`ScoredTask.sums` for a score that is one ratio."""
    return np.stack([np.bincount(groups, tops), np.bincount(groups, bottoms)], 1)[..., None]
