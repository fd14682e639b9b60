"""Latency and throughput, from the seconds that batches took."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from maskloom.errors import OptionError, check_int, check_number


@dataclass(frozen=True)
class Latency:
    """In seconds. Percentiles are interpolated."""

    mean: float
    p50: float
    p95: float
    p99: float

    def __str__(self) -> str:
        return ", ".join(f"{name} {seconds * 1e3:,.3f} ms" for name, seconds in vars(self).items())


@dataclass(frozen=True)
class Timing:
    """What `measure` and `summarize` return. `dataclasses.asdict` makes it ready for JSON."""

    batches: int
    samples: int
    tokens: int | None
    """Without padding. None where the batches don't say which tokens are real."""
    seconds: float
    per_batch: Latency
    per_sample: Latency
    """The mean is all seconds over all samples. Percentiles are of each batch's seconds over its samples."""
    samples_per_second: float
    tokens_per_second: float | None

    def __str__(self) -> str:
        tokens = "" if self.tokens_per_second is None else f", {self.tokens_per_second:,.1f} tokens/s"
        return (
            f"per batch   {self.per_batch}\nper sample  {self.per_sample}\n"
            f"throughput  {self.samples_per_second:,.2f} samples/s{tokens}"
        )


def summarize(timings: Any, batch_size: int | None = None, *, warmup: int = 0) -> Timing:
    """The summary that `measure` gives, of timings recorded elsewhere, less the first `warmup` of them.

    `timings` is each batch's seconds, or Neural Compressor's `{"performance": (_, batch_size, seconds)}`.
    """
    if isinstance(timings, Mapping):
        entry = timings.get("performance")
        if not isinstance(entry, Sequence) or len(entry) != 3:
            raise OptionError(
                f'these results, with the keys {list(timings)}, have no "performance": (_, batch_size, seconds). '
                "Run the benchmark in performance mode."
            )
        if batch_size not in (None, entry[1]):
            raise OptionError(f"batch_size={batch_size!r}, and these results say {entry[1]!r}. Leave it out.")
        _, batch_size, timings = entry
    size = check_int("batch_size", batch_size, 1)
    timings = timings.tolist() if hasattr(timings, "tolist") else timings
    if not isinstance(timings, Iterable) or isinstance(timings, str | bytes):
        raise OptionError(f"timings={timings!r} must be a list of seconds, one for each batch.")
    seconds = [check_number(f"timings[{index}]", value, 0) for index, value in enumerate(timings)]
    kept = seconds[check_int("warmup", warmup) :]
    if not kept:
        left = f" after the first {warmup}" * bool(seconds)
        raise OptionError(f"there are no timings{left} to summarize. Time more batches.")
    return timing_of(kept, [size] * len(kept), None)


def timing_of(seconds: Sequence[float], sizes: Sequence[int], tokens: int | None) -> Timing:
    total, samples = float(np.sum(seconds)), sum(sizes)
    if not total:
        raise OptionError("every timing is zero, so there is no throughput. Time more work, or use a finer clock.")
    shares = [time / size for time, size in zip(seconds, sizes, strict=True) if size]
    return Timing(
        batches=len(seconds),
        samples=samples,
        tokens=tokens,
        seconds=total,
        per_batch=Latency(total / len(seconds), *np.percentile(seconds, (50, 95, 99)).tolist()),
        per_sample=Latency(total / samples, *np.percentile(shares, (50, 95, 99)).tolist()),
        samples_per_second=samples / total,
        tokens_per_second=None if tokens is None else tokens / total,
    )
