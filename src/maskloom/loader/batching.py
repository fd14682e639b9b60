"""Making batches ahead of their use: cutting a loop into jobs, and running those on our own threads."""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import numpy as np

from maskloom.batch import Batch
from maskloom.frameworks.delivery import Delivery
from maskloom.recipe import Recipe
from maskloom.rows.windows import BlockWindow
from maskloom.storage.files import usable_cores
from maskloom.storage.parallel import in_parallel, start_thread
from maskloom.stream.readers import Selection
from maskloom.stream.row_maker import RowMaker
from maskloom.stream.schedule import StepRange
from maskloom.stream.source import Stream

Result = TypeVar("Result")
_Queues = tuple[SimpleQueue[Callable[[], Result] | None], SimpleQueue[Result | BaseException]]
"""One thread's jobs, which end in None, and what came of each."""

JOB_TOKENS = 1 << 18
"""Small batches are made several to a job, to hide the costs of Python and of handing over between threads."""
SELECTION_ROWS = 1 << 13
SELECTION_POSITIONS = 1 << 18
"""Rows are selected many jobs at a time, but on many ranks not so far ahead that later windows get cut."""
_STEPS_BEFORE_PREPARING = 4
"""Background work starts only after this many steps, so that a quick look at the data starts none."""
_THREADS_FOR_SLOW_DATA = 16
_WINDOW_WAIT_SECONDS = 10
"""How long a selection waits for its window's download. A request for each row would starve that download."""
CLOSE_SECONDS = 0.5
"""How long closing waits for running jobs. A slower one ends by itself, and its result is dropped."""


class BatchMaker:
    """One loop's batches. Make it on the loop's thread. `prepare` runs on any thread, and `receive` on the loop's."""

    def __init__(self, rows: RowMaker, recipe: Recipe, delivery: Delivery, batch_size: int) -> None:
        self._batch_size = batch_size
        self._rows, self._recipe, self._layout, self._delivery = rows, recipe, recipe.layout, delivery
        delivery.begin()
        self.receive: Callable[[Any], Batch] = self._finish if self._layout.finishes(rows.shape) else delivery.receive

    def prefetcher(self, step_range: StepRange, steps: range) -> "Prefetcher[list[Any]]":
        """Gives the prepared batches of `steps`, some at a time."""
        recipe = self._recipe
        # One thread outruns any model; more help where the data must first come from a disk.
        threads = min(4, max(1, usable_cores() // 8)) if recipe.threads is None else recipe.threads
        per_job = 1 if self._rows.is_slow else max(1, JOB_TOKENS // (self._batch_size * self._rows.shape.seq_len))
        ahead = max(threads if recipe.prefetch else 0, -(-recipe.prefetch // per_job))
        stopping = threading.Event()
        selector = _Selector(self._rows.stream, stopping, threads > 0)
        return Prefetcher(self._jobs(step_range, steps, per_job, selector), threads, ahead, stopping)

    def _jobs(
        self, step_range: StepRange, steps: range, per_job: int, selector: "_Selector"
    ) -> Iterator[Callable[[], list[Any]]]:
        most = min(SELECTION_ROWS // step_range.batch_size, SELECTION_POSITIONS // (step_range.stride * steps.step))
        per_job = max(1, min(per_job, most))
        per_selection, job_rows = per_job * max(1, most // per_job), per_job * step_range.batch_size
        selecting = threading.Lock()

        # Selecting can take as long as a training step, so it too is done off the loop: by the first job to need it.
        def job(select: Callable[[], Selection], start: int) -> list[Any]:
            with selecting:
                selection = select()
            return self.prepare(selection.take(slice(start, start + job_rows)))

        first = 0
        while first < len(steps):
            count = min(per_selection, selector.most_steps(first, step_range.stride * steps.step))
            positions = step_range.positions(steps[first : first + count])
            select = cache(partial(selector.select, positions, looks_ahead=first >= _STEPS_BEFORE_PREPARING))
            first += count
            for start in range(0, len(positions), job_rows):
                yield partial(job, select, start)

    def prepare(self, selection: Selection) -> list[Any]:
        layout, batch_size = self._layout, self._batch_size
        examples = self._rows.make(selection, layout.wants_user_ids, layout.wants_wide_rows)
        if short := len(examples) % batch_size:
            whole = layout.batches(examples[:-short], batch_size) if len(examples) > short else []
            return self._delivery.prepare(whole + layout.batches(examples[-short:], short))
        return self._delivery.prepare(layout.batches(examples, batch_size))

    def _finish(self, prepared: Any) -> Batch:
        # A copy of the dict, or the job's list would keep every batch's dense masks alive.
        return self._layout.finish(dict(self._delivery.receive(prepared)), self._rows.shape)


class _Selector:
    """Selects one loop's rows, and has the windows that lie ahead prepared on other threads until it is `stopping`."""

    def __init__(self, stream: Stream, stopping: threading.Event, may_use_threads: bool) -> None:
        self._stream, self._stopping = stream, stopping
        self._slow = stream.table if stream.table and stream.table.is_slow else None
        self._threads = _THREADS_FOR_SLOW_DATA if self._slow else int(may_use_threads)
        self._preparing: weakref.WeakKeyDictionary[BlockWindow, threading.Thread] = weakref.WeakKeyDictionary()

    def most_steps(self, taken: int, stride: int) -> int:
        """The most steps to select at once, after `taken` steps.

        Only slow data has a limit: its first rows each wait for a download, and its cache holds only two windows.
        """
        return max(1, min(taken, self._slow.window_rows // 4 // stride)) if self._slow else sys.maxsize

    def select(self, positions: np.ndarray, looks_ahead: bool) -> Selection:
        selection, table = self._stream.select(positions), self._stream.table
        if looks_ahead and self._threads and table:
            in_use, following = table.windows_to_prepare()
            self._begin(in_use)
            deadline = time.monotonic() + _WINDOW_WAIT_SECONDS
            for thread in {self._preparing[window] for window in in_use if window in self._preparing}:
                thread.join(deadline - time.monotonic())
            self._begin(following)
        return selection

    def _begin(self, windows: list[BlockWindow]) -> None:
        if windows := [window for window in windows if window not in self._preparing]:
            preparers = [prepare for window in windows for prepare in window.preparers()]
            work = partial(in_parallel, self._do, preparers, self._threads, lazily=True)
            if thread := start_thread(work):  # if none is free, the next selection tries again
                self._preparing.update(dict.fromkeys(windows, thread))

    def _do(self, prepare: Callable[[], None]) -> None:
        if not self._stopping.is_set():
            with suppress(Exception):  # the batch that needs this work will do it again, and report the fault
                prepare()


class Prefetcher(Generic[Result]):
    """The results of `jobs`, in order. A job's exception is raised where its result would have been.

    Threads end after the last job, on `close`, when this object is dropped, and at exit.
    """

    def __init__(
        self, jobs: Iterator[Callable[[], Result]], threads: int, ahead: int, stopping: threading.Event | None = None
    ) -> None:
        self._jobs, self._ahead, self._pid = jobs, ahead, os.getpid()
        self._queues: list[_Queues[Result]] = [(SimpleQueue(), SimpleQueue()) for _ in range(threads)]
        self._sent = self._received = 0
        self._stopping = stopping or threading.Event()
        workers = [
            threading.Thread(target=_work, args=(queues, self._stopping), name="maskloom-prefetch", daemon=True)
            for queues in self._queues
        ]
        for worker in workers:
            worker.start()
        self.close = weakref.finalize(self, _stop, workers, self._queues, self._stopping, self._pid)

    @property
    def usable(self) -> bool:
        """False once closed, and in a forked child, which has none of the threads."""
        return self.close.alive and self._pid == os.getpid()

    def next(self) -> Result:
        """The next job's result. The caller must know that a job is left."""
        if not self._queues:
            return next(self._jobs)()
        while self._sent <= self._received + self._ahead and (job := next(self._jobs, None)) is not None:
            self._queues[self._sent % len(self._queues)][0].put(job)
            self._sent += 1
        result = self._queues[self._received % len(self._queues)][1].get()
        self._received += 1
        if isinstance(result, BaseException):
            raise result
        return result


def _work(queues: _Queues[Result], stopping: threading.Event) -> None:
    jobs, results = queues
    _yield_to_waker()
    while (job := jobs.get()) is not None and not stopping.is_set():
        try:
            results.put(job())
        except BaseException as error:
            results.put(error)
    results.put(RuntimeError("the loader was closed by another thread while this one waited for a batch"))


def _yield_to_waker() -> None:
    """Stop this thread from taking the training loop's core when the loop wakes it, as Linux often lets it do.

    SCHED_BATCH changes nothing else. The training suite of `make bench` measures what it saves.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _stop(workers: list[threading.Thread], queues: list[_Queues[Result]], stopping: threading.Event, pid: int) -> None:
    if pid != os.getpid():
        return
    stopping.set()
    for jobs, _ in queues:
        jobs.put(None)
    if threading.current_thread() not in workers:  # the garbage collector may run here, under a lock that others await
        deadline = time.monotonic() + CLOSE_SECONDS
        for worker in workers:
            worker.join(max(0, deadline - time.monotonic()))
