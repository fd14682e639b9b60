"""Doing tasks: in a loop, on local processes, or on a cluster."""

import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, NamedTuple

from maskloom.errors import Error, log
from maskloom.progress import Progress
from maskloom.storage.files import usable_cores

_ATTEMPTS = 3
_WORKER_ENVIRONMENT = {
    **dict.fromkeys(("RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # or loky takes one large document for a leak, and warns
}


class Task(NamedTuple):
    call: Callable[[], None]
    size: int
    progress: int


class Workers(ExitStack):
    """Local workers end when this is closed."""

    def __init__(self, workers: int | None, executor: Any) -> None:
        super().__init__()
        if hasattr(executor, "get_executor"):  # a Dask client
            workers = workers or sum(executor.nthreads().values())
            if not workers:
                log.info("the cluster has no workers yet; waiting for some")
                workers = 16
            executor = executor.get_executor(pure=False)
        self._workers, self._executor = workers or usable_cores(), executor
        self._progress: Progress | None = None
        self._done = 0
        self._total: int | None = None
        self._submit: Callable[..., Future[None]] | None = None
        """Submits a task to the local workers. None until they have started."""
        self._running: dict[Future[None], Task] = {}
        self._attempts: Counter[Task] = Counter()
        """How many times each unfinished task has been handed out."""

    def report_to(self, progress: Progress, total: int | None) -> None:
        self._progress, self._done, self._total = progress, 0, total

    def do(self, tasks: Iterator[Task]) -> None:
        workers = self._workers
        if self._executor is not None:
            try:
                self._spread(tasks, self._executor.submit, workers)
            finally:
                for future in self._running:
                    future.cancel()
        elif workers == 1:
            for task in tasks:
                task.call()
                self._advance(task.progress)
        else:
            self._spread_locally(tasks, workers)

    def _advance(self, amount: int) -> None:
        self._done += amount
        if self._progress:
            self._progress(self._done, self._total)

    def _spread(self, tasks: Iterable[Task], submit: Callable[..., Future[None]], workers: int) -> None:
        running = self._running = {}

        def wait_until(most: int) -> None:
            while len(running) > most:
                done = wait(running, return_when=FIRST_COMPLETED).done
                for future in [future for future in running if future in done]:
                    _check(future)
                    del self._attempts[running[future]]
                    self._advance(running.pop(future).progress)

        for task in tasks:
            self._attempts[task] += 1
            running[submit(task.call)] = task
            wait_until(2 * workers)
        wait_until(0)

    def _spread_locally(self, tasks: Iterator[Task], workers: int) -> None:
        """One dead worker ends loky's whole pool, so a new pool takes over the unfinished tasks."""
        from loky.process_executor import TerminatedWorkerError

        while True:
            try:
                self._submit = self._submit or self.enter_context(_local_pool(workers))
                return self._spread(chain(list(self._attempts), tasks), self._submit, workers)
            except TerminatedWorkerError as error:
                self.close()
                self._submit = None
                if max(self._attempts.values()) >= _ATTEMPTS:
                    raise Error(
                        f"a worker died {_ATTEMPTS} times on the same task, most likely for lack of memory. "
                        "Rerun with fewer --workers: finished work is kept."
                    ) from error


@contextmanager
def _local_pool(workers: int) -> Iterator[Callable[..., Future[None]]]:
    """Gives `submit`. Unlike those of `multiprocessing`, loky's workers never import the user's main module."""
    import loky.backend.resource_tracker

    # loky 3.7's tracker frees the semaphores of a killed build, and would warn of it. It takes our -W options.
    sys.warnoptions.append("ignore:resource_tracker")
    try:
        loky.backend.resource_tracker.ensure_running()
    finally:
        sys.warnoptions.pop()
    multiprocessing.resource_tracker.ensure_running()  # left to `submit`, this would unblock SIGINT there
    pool = loky.ProcessPoolExecutor(
        workers, initializer=_start_worker, initargs=(os.getpid(),), env=_WORKER_ENVIRONMENT
    )

    def submit(task: Callable[[], None]) -> Future[None]:
        # Workers start here and inherit the mask, so Ctrl-C reaches only this process.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            return pool.submit(task)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        yield submit
    finally:
        pool.shutdown(kill_workers=True)


def _start_worker(parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    os.dup2(2, 1)  # what a library prints must stay out of the command's output
    threading.Thread(target=end_with_parent, daemon=True).start()


def _check(future: Future[None]) -> None:
    try:
        future.result()
    except Exception as error:
        lost = ("KilledWorker", "BrokenProcessPool", "CancelledError", "FutureCancelledError", "CommClosedError")
        if type(error).__name__ in lost:
            raise Error(f"the executor lost a task ({error!r}). Rerun the command: finished work is kept.") from error
        raise
