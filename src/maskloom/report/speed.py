"""A loader's speed on this machine."""

import statistics
import time
from collections.abc import Iterator

from maskloom.batch import Batch
from maskloom.loader import Loader

ROUNDS = 5


def measure_speed(loader: Loader, seconds: float) -> dict[str, float]:
    """Time a loop that only takes batches. Rates are medians of five rounds, with padding."""
    maker, tokens, rows = loader.row_maker, loader.batch_size * loader.seq_len, loader.batch_size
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
    rate, sample = statistics.median(by_wall), maker.at(maker.first_positions(1 << 19))
    return {
        "first_batch_seconds": first_batch,
        "batches_per_second": rate,
        "rows_per_second": rate * rows,
        "tokens_per_second": rate * tokens,
        "tokens_per_cpu_second": statistics.median(by_cpu) * tokens,
        "real_token_share": float(sample.lengths.mean()) / maker.shape.seq_len,
        "spread": (max(by_wall) - min(by_wall)) / 2 / rate,
    }


def _endless(loader: Loader) -> Iterator[Batch]:
    """The batches that have the next one's stage and size, again and again."""
    while True:
        schedule = loader.begin_loop()
        for step_range in schedule.ranges[:1]:
            yield from loader.batches(schedule, range(step_range.steps))
