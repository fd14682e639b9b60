"""A paired 95% interval of the difference between two models, over both the choice of test items and the seeds."""

import math

import numpy as np
from scipy.special import stdtrit


class Statistic:
    """A model's score from its sums, which are [seeds, groups, 2, K]: see `ScoredTask.sums`."""

    def __init__(self, sums: np.ndarray) -> None:
        totals = sums.sum(1, keepdims=True)
        self.by_seed = _mean_ratio(totals)[:, 0]
        self.value = float(self.by_seed.mean()) if sums.size else math.nan
        self.without_each = _mean_ratio(totals - sums)
        """[seeds, groups]: the score with that group left out."""
        self.sizes = sums[0, :, 1].sum(-1)


def _mean_ratio(sums: np.ndarray) -> np.ndarray:
    return (sums[..., 0, :] / np.maximum(sums[..., 1, :], 1)).mean(-1)


def interval(first: Statistic, other: Statistic, step: float) -> tuple[float, float] | None:
    """A jackknife over the groups, plus the variance between seeds. One item can move the score by about `step`."""
    difference = other.value - first.value
    if math.isnan(difference):
        return None
    left_out = other.without_each - first.without_each
    seeds, groups = left_out.shape
    of_groups, of_seeds = (groups - 1) * left_out.mean(0).var(), 0.0
    if seeds > 1:
        of_seeds = (other.by_seed - first.by_seed).var(ddof=1) / seeds
        # What a seed does to single items is in both variances, and must count once.
        of_both = (groups - 1) * (left_out - left_out.mean(0)).var(1).mean() / (seeds - 1)
        of_groups = max(0, of_groups - of_both)
    if difference:
        of_groups += step**2  # as in Agresti and Min's interval, or a handful of items that agree would settle it
    variance = of_groups + of_seeds
    if not variance:
        return difference, difference
    # A few large groups among small ones count as few (Kish).
    freedom = min(groups - 1, (first.sizes.sum() ** 2 + 1) / (np.square(first.sizes).sum() + 1))
    # Satterthwaite's degrees of freedom have the power 2 for both. With three seeds that covered only 92%.
    power = 1.2 if seeds > 2 else 0.7
    inverse = (of_groups / variance) ** 2 / freedom + (of_seeds / variance) ** power / max(1, seeds - 1)
    half = float(stdtrit(1 / inverse, 0.975) * math.sqrt(variance))
    return difference - half, difference + half
