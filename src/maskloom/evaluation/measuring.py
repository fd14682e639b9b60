"""Timing a function on batches."""

import sys
from collections.abc import Iterable, Mapping
from itertools import chain, cycle, islice
from time import perf_counter
from typing import Any

import numpy as np

from maskloom.errors import OptionError, check_int
from maskloom.evaluation.models import bind, inference
from maskloom.evaluation.timing import Timing, timing_of
from maskloom.frameworks import infer_batch_size, to_numpy


def measure(function: Any, batches: Iterable[Any], warmup: int = 3) -> Timing:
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
    if torch := sys.modules.get("torch"):
        for backend in (torch.cuda, getattr(torch, "xpu", None)):
            if backend and backend.is_initialized():
                # Waiting on an unused device would set it up, and take its memory.
                for device in filter(backend.memory_reserved, range(backend.device_count())):
                    backend.synchronize(device)
        if torch.backends.mps.is_available():
            torch.mps.synchronize()
    if jax := sys.modules.get("jax"):
        jax.block_until_ready(result)
    if (paddle := sys.modules.get("paddle")) and paddle.get_device() != "cpu":
        paddle.device.synchronize()


def _count(batch: Any) -> tuple[int, int | None]:
    """A batch's samples, and its real tokens if it has a mask that tells them."""
    inputs = batch[0] if isinstance(batch, tuple | list) and batch and isinstance(batch[0], Mapping) else batch
    if isinstance(inputs, Mapping):
        # In BERT's features `segment_ids` are token types; alone, they number the sequences of a packed row.
        name = next((name for name in ("attention_mask", "input_mask", "segment_ids") if name in inputs), None)
        if (
            name
            and len(getattr(inputs[name], "shape", ())) == 2
            and ("position_ids" in inputs or name != "segment_ids")
        ):
            lengths = np.count_nonzero(to_numpy(inputs[name]), axis=1)
            real = to_numpy(inputs["passages"]) >= 0 if "passages" in inputs else lengths > 0
            return int(real.sum()), int(lengths[real].sum())
    return infer_batch_size(batch), None
