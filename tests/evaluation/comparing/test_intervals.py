"""Simulations with a known difference. Their outcomes take the place of models'."""

import numpy as np
import pytest

from maskloom.evaluation.comparing.intervals import Statistic, interval
from maskloom.evaluation.comparing.label_task import LabelTask
from maskloom.evaluation.comparing.task import ratio_sums

TRIALS = 2000


def coverage(trial, truth):
    random = np.random.default_rng(0)
    return np.mean([low <= truth <= high for low, high in (trial(random) for _ in range(TRIALS))])


@pytest.mark.parametrize(
    ("documents", "unevenness"), [(8, 0.3), (40, 1.0), pytest.param(300, 1.0, marks=pytest.mark.interop)]
)
def test_an_interval_covers_the_difference_though_a_documents_words_are_alike(documents, unevenness):
    def trial(random):
        groups = np.repeat(np.arange(documents), np.ceil(random.lognormal(1.5, unevenness, documents)).astype(int))
        sizes = random.integers(1, 12, len(groups))
        first = sizes * (random.gamma(2, 1, len(groups)) + random.normal(0, 1, documents)[groups])
        other = first + sizes * (0.1 + random.normal(0, 0.3, documents)[groups] + random.normal(0, 0.5, len(groups)))
        return interval(*(Statistic(ratio_sums(bits, sizes, groups)[None]) for bits in (first, other)), 0)

    assert 0.93 <= coverage(trial, 0.1) <= 0.97


@pytest.mark.parametrize(
    ("seeds", "noise"),
    [
        (3, 0.02),
        *(pytest.param(*each, marks=pytest.mark.interop) for each in [(3, 0), (3, 0.06), (5, 0.03), (2, 0.04)]),
    ],
)
def test_an_interval_covers_the_difference_though_seeds_differ(seeds, noise):
    """With two classes of one size and even errors, macro-F1 is the chance of being right."""
    task, count = LabelTask.__new__(LabelTask), 300
    groups, task._classes = np.arange(count) // 2, 2

    def trial(random):
        task._truth, hardness = random.integers(0, 2, count), random.uniform(-0.15, 0.15, count // 2)[groups]
        statistics = []
        for skill in (0.66, 0.7):
            own_luck = np.where(
                random.random((seeds, count)) < 0.6, random.random(count), random.random((seeds, count))
            )
            is_right = own_luck < skill + hardness + random.normal(0, noise, (seeds, 1))
            outcomes = np.where(is_right, task._truth, 1 - task._truth)
            statistics.append(Statistic(np.stack([task.sums(each, groups) for each in outcomes])))
        return interval(*statistics, 1 / count)

    assert 0.93 <= coverage(trial, 0.04) <= 0.97


@pytest.mark.parametrize(("won", "count", "is_clear"), [(2, 2, False), (4, 1000, False), (8, 1000, True)])
def test_a_handful_of_pairs_settles_nothing(won, count, is_clear):
    groups = np.arange(count)
    first, other = (Statistic(ratio_sums(groups < wins, np.ones(count), groups)[None]) for wins in (0, won))
    assert (interval(first, other, 1 / count)[0] > 0) == is_clear
