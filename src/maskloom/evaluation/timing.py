"""Latency and throughput, from the seconds that batches took."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from time import perf_counter
from typing import Any

import numpy as np

from maskloom.errors import OptionError, check_int, check_number
from maskloom.frameworks import infer_batch_size, to_numpy
from maskloom.models.calling import bind, inference
from maskloom.models.kinds import Model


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
        left = f" after the first {warmup}" if seconds else ""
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


def measure(function: "Model | Callable[..., object]", batches: Iterable[Any], warmup: int = 3) -> Timing:
    """Time `function(batch)`, or a torch module's forward pass, on every batch, without gradients.

    The first `warmup` batches are run once more beforehand, untimed. Each timing lasts until the device is idle, and
    leaves out making the batch. Padding counts as no token, and filler as no sample.
    """
    warmup = check_int("warmup", warmup)
    if not callable(function):
        raise OptionError(f"function={function!r} can't be called. Give a torch module, or a function of a batch.")
    if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
        raise OptionError(f"batches is a {type(batches).__name__}. Give a loader or a list, even of one batch.")
    rest = iter(batches)
    first = list(islice(rest, warmup))
    seconds, sizes, tokens = [], [], []
    with inference(function):
        for batch in islice(cycle(first), warmup):
            # A copy, since a function may pop what it does not pass on.
            _finish(bind(function, dict(batch) if isinstance(batch, dict) else batch)())
        for batch in chain(first, rest):
            size, real = _count(batch)
            call = bind(function, batch)
            _finish(batch)
            start = perf_counter()
            _finish(call())
            seconds.append(perf_counter() - start)
            sizes.append(size)
            tokens.append(real)
    if not any(sizes):
        raise OptionError("there are no batches to time. Give at least one; an iterator can be used only once.")
    return timing_of(seconds, sizes, None if None in tokens else sum(filter(None, tokens)))


def _finish(result: Any) -> None:
    """Wait for whatever work the frameworks in use have queued."""
    torch, jax, paddle = map(sys.modules.get, ("torch", "jax", "paddle"))
    if torch:
        for backend in (torch.cuda, getattr(torch, "xpu", None)):
            if backend and backend.is_initialized():
                # Waiting on an unused device would set it up, and take its memory.
                for device in filter(backend.memory_reserved, range(backend.device_count())):
                    backend.synchronize(device)
        if torch.backends.mps.is_available():
            torch.mps.synchronize()
    if jax:
        jax.block_until_ready(result)
    if paddle and paddle.get_device() != "cpu":
        paddle.device.synchronize()


def _count(batch: Any) -> tuple[int, int | None]:
    """A batch's samples, and its real tokens if it has a mask that tells them."""
    inputs = batch[0] if isinstance(batch, tuple | list) and batch and isinstance(batch[0], Mapping) else batch
    if isinstance(inputs, Mapping):
        # `segment_ids` mark real tokens only in packed rows, which have `position_ids`. BERT's are token types.
        names = ["attention_mask", "input_mask", *(["segment_ids"] if "position_ids" in inputs else [])]
        mask = next((inputs[name] for name in names if name in inputs), None)
        if len(getattr(mask, "shape", ())) == 2:
            lengths = np.count_nonzero(to_numpy(mask), axis=1)
            real = to_numpy(inputs["passages"]) >= 0 if "passages" in inputs else lengths > 0
            return int(real.sum()), int(lengths[real].sum())
    return infer_batch_size(batch), None
