"""What a training loop pays for its batches."""

import time
from itertools import islice
from unittest import mock

import torch

import maskloom as ml
from benchmarks.harness import Figure, Result, cpu_seconds
from maskloom.frameworks import delivery_for
from maskloom.loader import batching

STEP_SECONDS, STEPS = 0.02, 100
RECIPES = {
    "64 × 512": {"seq_len": 512, "batch_size": 64},
    "32 × 128": {"seq_len": 128, "batch_size": 32},
    "packed pairs, 256 × 512": {"seq_len": 512, "batch_size": 256, "rows": ml.Pairs(pack=True), "layout": "segments"},
}
MOST_HANDING = (0.1, 0.155, 0.1)
"""For each recipe, as a share of making a batch."""
MOST_WAITING = ((1.1, 1, 1), (1, 1, 1), (2, 1, 2.8))
"""For each recipe and kind of step, in percent."""


def handing_over(corpus, recipe, rounds):
    """CPU microseconds for each batch: to make it, and to turn it into tensors."""
    loader, delivery = ml.Loader(corpus, **recipe, last="wrap", threads=0), delivery_for("torch", None)
    count, making, handing = 60_000_000 // (loader.batch_size * loader.seq_len), [], []
    for _ in range(rounds + 1):
        # One at a time, as in a loop: a heap of batches would charge making for page faults. The clock of a single
        # thread is too coarse for so little work, so the share is by the wall clock.
        spent, start, start_cpu = 0.0, time.perf_counter(), cpu_seconds()
        for batch in islice(loader, count):
            before = time.perf_counter()
            delivery.receive(*delivery.prepare([batch]))
            spent += time.perf_counter() - before
        share, each = spent / (time.perf_counter() - start), (cpu_seconds() - start_cpu) / count * 1e6
        making.append(each * (1 - share))
        handing.append(each * share)
    return Figure(handing[1:]), Figure(making[1:])


def sleep():
    """As a step on an accelerator, which leaves the interpreter free."""
    time.sleep(STEP_SECONDS)


def dispatch():
    """As an eager step: many small operations, each of which frees the interpreter for a moment."""
    end, values = time.perf_counter() + STEP_SECONDS, torch.ones(4096)
    while time.perf_counter() < end:
        values.tanh()


def spin():
    """As a step that is all Python, and yields the interpreter only when made to."""
    end = time.perf_counter() + STEP_SECONDS
    while time.perf_counter() < end:
        pass


def waiting(loader, step):
    """The percentage of a loop's time that is spent outside its steps, from its second batch on."""
    batches = iter(loader)
    next(batches)
    stepping, start = 0.0, time.perf_counter()
    for _ in range(STEPS):
        before = time.perf_counter()
        step()
        stepping += time.perf_counter() - before
        next(batches)
    return 100 * (1 - stepping / (time.perf_counter() - start))


def run(bench):
    for (name, recipe), most in zip(RECIPES.items(), MOST_HANDING, strict=True):
        handing, making = handing_over(bench.corpus, recipe, bench.rounds)
        yield Result(
            name=f"handing a batch to torch, {name}",
            unit="µs",
            ours=handing,
            baseline_name="making it",
            baseline=making,
            at_most=most,
        )
    steps = {"an idle": sleep, "an eager torch": dispatch, "a pure Python": spin}
    for (name, recipe), limits in zip(RECIPES.items(), MOST_WAITING, strict=True):
        loader = ml.Loader(bench.corpus, **recipe, last="wrap", framework="torch")
        for (kind, step), most in zip(steps.items(), limits, strict=True):
            shares = Figure([waiting(loader, step) for _ in range(bench.rounds)])
            yield Result(name=f"waiting for data with {kind} 20 ms step, {name}", unit="%", ours=shares, at_most=most)
    with_policy, without = [], []
    for _ in range(bench.rounds):
        with_policy.append(waiting(loader, dispatch))
        with mock.patch.object(batching, "_yield_to_waker"):
            without.append(waiting(loader, dispatch))
    yield Result(
        name=f"waiting for data with an eager torch 20 ms step, {name}",
        unit="%",
        ours=Figure(with_policy),
        baseline_name="without SCHED_BATCH",
        baseline=Figure(without),
        at_most=1,
    )
