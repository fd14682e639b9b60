"""Running jobs ahead of their use, on our own threads."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


class Prefetcher(Generic[Result]):
    """The results of `jobs`, in order. A job's exception is raised where its result would have been.

    Threads end after the last job, on `close`, when this object is dropped, and at exit.
    """

    def __init__(self, jobs: Iterator[Callable[[], Result]], threads: int, ahead: int) -> None:
        self._jobs, self._ahead, self._pid = jobs, ahead, os.getpid()
        self._queues: list[tuple[SimpleQueue[Any], SimpleQueue[Any]]] = [
            (SimpleQueue(), SimpleQueue()) for _ in range(threads)
        ]
        self._sent = self._received = 0
        self._stopping = threading.Event()
        workers = [
            threading.Thread(target=_work, args=(*queues, self._stopping), name="maskloom-prefetch", daemon=True)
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
        """There must be a job left."""
        if not self._queues:
            return next(self._jobs)()
        while self._sent <= self._received + self._ahead and (job := next(self._jobs, None)) is not None:
            self._queues[self._sent % len(self._queues)][0].put(job)
            self._sent += 1
        result, error = self._queues[self._received % len(self._queues)][1].get()
        self._received += 1
        if error is not None:
            raise error
        return result


def _work(jobs: SimpleQueue[Any], results: SimpleQueue[Any], stopping: threading.Event) -> None:
    _yield_to_waker()
    while (job := jobs.get()) is not None and not stopping.is_set():
        try:
            results.put((job(), None))
        except BaseException as error:
            results.put((None, error))
    results.put((None, RuntimeError("the loader was closed by another thread while this one waited for a batch")))


def _yield_to_waker() -> None:
    """Linux often lets a woken thread take the core of the loop that woke it. This policy changes only that."""
    if sys.platform == "linux":
        with suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _stop(workers: list[threading.Thread], queues: list[Any], stopping: threading.Event, pid: int) -> None:
    if pid != os.getpid():
        return
    stopping.set()
    for jobs, _ in queues:
        jobs.put(None)
    if threading.current_thread() not in workers:  # the garbage collector may run here, under a lock that others await
        for worker in workers:
            worker.join()
