"""Interleaved runs, medians and ratios. A suite is a module with `run(bench) -> Iterable[Result]`."""

import resource
import statistics
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import maskloom as ml

BERT = "google-bert/bert-base-uncased"


@dataclass(frozen=True)
class Figure:
    """Repeated measurements of one quantity."""

    samples: list[float]

    @property
    def median(self):
        return statistics.median(self.samples)

    @property
    def spread(self):
        """Half the range, as a share of the median."""
        return (max(self.samples) - min(self.samples)) / 2 / self.median if self.median else 0.0


@dataclass(frozen=True, kw_only=True)
class Result:
    """One line of the table. The target applies to ours ÷ baseline, or to ours where there is no baseline."""

    name: str
    unit: str
    ours: Figure
    baseline_name: str = ""
    baseline: Figure | None = None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def value(self):
        """A ratio is taken within each round, so that a slow spell of the host weighs on both sides."""
        if not self.baseline:
            return self.ours.median
        return statistics.median(a / b for a, b in zip(self.ours.samples, self.baseline.samples, strict=True))

    @property
    def met(self):
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )


@dataclass
class Bench:
    """What a suite gets."""

    data: Path
    """The folder of real data."""
    scratch: Path
    rounds: int

    @property
    def wikipedia(self):
        return self.data / "text" / "wikipedia.jsonl.gz"

    @cached_property
    def corpus(self):
        return ml.build(self.wikipedia, self.scratch / "wikipedia.corpus", tokenizer=BERT)


def cpu_seconds():
    """CPU time of this process's threads and of the children that it has waited for."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def race(contenders, rounds, clock=cpu_seconds, warm_up=True):
    """Name → work per second of `clock`. A contender is a function that does some work and returns how much."""
    samples = {name: [] for name in contenders}
    for turn in range(-warm_up, rounds):
        for name, contender in contenders.items():
            start = clock()
            work = contender()
            if turn >= 0:
                samples[name].append(work / (clock() - start))
    return {name: Figure(rates) for name, rates in samples.items()}
