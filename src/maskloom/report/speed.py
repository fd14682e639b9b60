"""A loader's speed on this machine."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from maskloom.loader import Loader

ROUNDS = 5


def measure_speed(loader: Loader, seconds: float) -> dict[str, Any]:
    """Iterates with nothing else to do, moving the loader on. Rates are medians of five rounds, and count padding."""
    started, batches = time.perf_counter(), _endless(loader)
    next(batches)
    first_batch = time.perf_counter() - started
    by_wall, by_cpu = [], []
    for _ in range(ROUNDS):
        wall, cpu, count = time.perf_counter(), time.process_time(), 0
        while count == 0 or time.perf_counter() - wall < seconds / ROUNDS:
            next(batches)
            count += 1
        by_wall.append(count / (time.perf_counter() - wall))
        by_cpu.append(count / max(time.process_time() - cpu, 1e-9))
    loader.close()
    rate, tokens = statistics.median(by_wall), loader.batch_size * loader.seq_len
    sample = loader.row_maker.at(np.arange(max(8, (1 << 19) // loader.seq_len)))
    return {
        "first_batch_seconds": first_batch,
        "batches_per_second": rate,
        "rows_per_second": rate * loader.batch_size,
        "tokens_per_second": rate * tokens,
        "tokens_per_cpu_second": statistics.median(by_cpu) * tokens,
        "real_token_share": float(sample.lengths.mean()) / loader.seq_len,
        "spread": (max(by_wall) - min(by_wall)) / 2 / rate,
    }


def _endless(loader: Loader) -> Iterator[Any]:
    while True:
        yield from loader
