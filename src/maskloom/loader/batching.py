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
from maskloom.stream.stream import Stream

Result = TypeVar("Result")
_Queues = tuple[SimpleQueue[Callable[[], Result] | None], SimpleQueue[Result | BaseException]]
"""One thread's jobs, which end in None, and what came of each."""

JOB_TOKENS = 1 << 18
"""Small batches are made several to a job, to hide the costs of Python and of handing over between threads."""
SELECTION_ROWS = 1 << 13
SELECTION_POSITIONS = 1 << 18
"""Rows are selected many jobs at a time, but on many ranks not so far ahead that later windows get cut."""
_STEPS_BEFORE_PREPARING = 3
"""Background work starts only after this many steps, so that a quick look at the data starts none."""
_THREADS_FOR_SLOW_DATA = 16
_WAIT_SECONDS = 0.25
"""How long each step waits for its window's download, before it fetches its own rows. That slows the download."""
CLOSE_SECONDS = 0.5
"""How long closing waits for running jobs. A slower one ends by itself, and its result is dropped."""


class BatchMaker:
    """One loop's batches. Make it on the loop's thread. `prepare` runs on any thread, and `receive` on the loop's."""

    def __init__(self, rows: RowMaker, recipe: Recipe, delivery: Delivery, step_range: StepRange) -> None:
        self._range, self._batch_size = step_range, step_range.batch_size
        self._rows, self._recipe, self._layout, self._delivery = rows, recipe, recipe.layout, delivery
        delivery.begin()
        self.receive: Callable[[Any], Batch] = self._finish if self._layout.finishes(rows.shape) else delivery.receive

    def prefetcher(self, steps: range) -> "Prefetcher[list[Any]]":
        """Gives the prepared batches of `steps`, some at a time."""
        recipe = self._recipe
        # One thread outruns any model; more help where the data must first come from a disk.
        threads = min(4, max(1, usable_cores() // 8)) if recipe.threads is None else recipe.threads
        per_job = 1 if self._rows.is_slow else max(1, JOB_TOKENS // (self._batch_size * self._rows.shape.seq_len))
        ahead = max(threads if recipe.prefetch else 0, -(-recipe.prefetch // per_job))
        stopping = threading.Event()
        selector = _Selector(self._rows.stream, stopping, threads > 0)
        return Prefetcher(self._jobs(steps, per_job, selector), threads, ahead, stopping)

    def _jobs(self, steps: range, per_job: int, selector: "_Selector") -> Iterator[Callable[[], list[Any]]]:
        most = min(SELECTION_ROWS // self._batch_size, SELECTION_POSITIONS // (self._range.stride * steps.step))
        per_job = max(1, min(per_job, most))
        per_selection, job_rows = per_job * max(1, most // per_job), per_job * self._batch_size
        selecting = threading.Lock()

        # Selecting can take as long as a training step, so it too is done off the loop: by the first job to need it.
        def job(select: Callable[[], Selection], start: int) -> list[Any]:
            with selecting:
                selection = select()
            return self.prepare(selection.take(slice(start, start + job_rows)))

        first = 0
        while first < len(steps):
            count = min(per_selection, selector.most_steps(first, self._range.stride * steps.step))
            positions = self._range.positions(steps[first : first + count])
            select = cache(partial(selector.select, positions, count, looks_ahead=first >= _STEPS_BEFORE_PREPARING))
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
        self._is_ready = False
        """Whether the windows in use had all arrived at the last selection."""

    def most_steps(self, taken: int, stride: int) -> int:
        """The most steps to select at once, after `taken` steps.

        Only slow data has a limit: its first rows each wait for a download, and its cache holds only two windows.
        """
        if not self._slow:
            return sys.maxsize
        return max(1, min(taken, self._slow.window_rows // 4 // stride)) if self._is_ready else 1

    def select(self, positions: np.ndarray, steps: int, looks_ahead: bool) -> Selection:
        selection, table = self._stream.select(positions), self._stream.table
        if looks_ahead and self._threads and table:
            in_use, following = table.windows_to_prepare()
            self._begin(in_use)
            deadline = time.monotonic() + steps * _WAIT_SECONDS
            threads = {self._preparing[window] for window in in_use if window in self._preparing}
            for thread in threads:
                thread.join(deadline - time.monotonic())
            self._is_ready = not any(thread.is_alive() for thread in threads)
            self._begin(following)
        return selection

    def _begin(self, windows: list[BlockWindow]) -> None:
        windows = [window for window in windows if window not in self._preparing]
        thread = start_thread(partial(self._prepare, windows)) if windows else None
        if thread:  # if none is free, the next selection tries again
            self._preparing.update(dict.fromkeys(windows, thread))

    def _prepare(self, windows: list[BlockWindow]) -> None:
        """All blocks are cut first, so that their tokens can come in large requests."""
        for jobs_of in (BlockWindow.cutters, BlockWindow.preparers):
            with suppress(Exception):  # the batch that needs this work will do it again, and report the fault
                jobs = [job for window in windows if not self._stopping.is_set() for job in jobs_of(window)]
                in_parallel(self._do, jobs, self._threads, lazily=True)

    def _do(self, prepare: Callable[[], None]) -> None:
        if not self._stopping.is_set():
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
