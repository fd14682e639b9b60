"""Turning a plan into tasks, and doing them: in a loop, on local processes, or on a cluster."""

import heapq
import logging
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from maskloom.building.fragments import BuildFolder
from maskloom.building.input_plan import InputGroup, InputPlan, take
from maskloom.building.tokenizer_fit import surveyed
from maskloom.errors import Error
from maskloom.progress import Progress
from maskloom.storage.files import usable_cores

log = logging.getLogger("maskloom")

_FEW_BATCHES = 4
"""Fewer batches than this are tokenized in the main process, which is quicker than starting workers."""
_ATTEMPTS = 3
_DISCARDED_AT_ONCE = 256
_WORKER_ENVIRONMENT = {
    **dict.fromkeys(("RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # or loky takes one large document for a leak, and warns
}


class Task(NamedTuple):
    call: Callable[[], None]
    size: int
    progress: int


class TaskRunner(ExitStack):
    """Makes the fragments that are missing, and then the shards. Who does a task has no bearing on its bytes.

    Local workers end when this is closed.
    """

    def __init__(self, plan: InputPlan, work: BuildFolder, workers: int | None, executor: Any) -> None:
        super().__init__()
        if hasattr(executor, "get_executor"):  # a Dask client
            workers = workers or _cluster_size(executor)
            executor = executor.get_executor(pure=False)
        self.plan, self.work, self._workers, self._executor = plan, work, workers or usable_cores(), executor
        self._progress: Progress | None = None
        self._submit: Callable[..., Future[None]] | None = None
        """Submits a task to the local workers. None until they have started."""
        self._cut_here: dict[InputGroup, list[str]] = {}
        self._running: dict[Future[None], Task] = {}
        self._attempts: Counter[Task] = Counter()
        """How many times each unfinished task has been handed out."""
        self._reused = self._bytes_done = 0

    def tokenize(self, part: tuple[int, int], progress: Progress) -> None:
        self._progress, workers = progress, self._workers
        tasks = self._tasks(workers if self._executor is not None or workers > 1 else 0, *part)
        few = _FEW_BATCHES * self.plan.batch_bytes
        first = take(tasks, few, lambda task: task.size)
        if self._executor is None:
            if sum(task.size for task in first) >= few:
                first += islice(tasks, max(0, workers - len(first)))
                self._workers = min(workers, len(first))  # loky starts all of them at once
            elif self._bytes_done < few:  # a large resumed build keeps its workers, to write the shards
                self._workers = 1
            if multiprocessing.current_process().daemon:  # a daemon process may not start children
                self._workers = 1
        tasks = chain(iter(first), tasks)
        del first
        self._do(tasks)
        self._progress = None
        if self._reused:
            log.info("resumed: %s fragments were already done", f"{self._reused:,}")

    def do_all(self, functions: list[Callable[[], None]]) -> None:
        self._do(Task(function, 0, 0) for function in functions)

    def discard(self, names: list[str]) -> None:
        """Have the workers delete these fragments, which would be half of all that this process does."""
        if len(names) > _DISCARDED_AT_ONCE:
            parts = (names[first : first + _DISCARDED_AT_ONCE] for first in range(0, len(names), _DISCARDED_AT_ONCE))
            with suppress(Exception):  # the corpus is whole, and this process deletes whatever is left
                self.do_all([partial(self.work.discard, part) for part in parts])

    def _do(self, tasks: Iterator[Task]) -> None:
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

    def fragments(self) -> list[str] | None:
        """All fragments in order, or None while other parts have work left."""
        names = []
        for group in self.plan.groups:
            found = self.work.finished_fragments(group) if group.stamp else self._cut_here[group]
            if found is None:
                return None
            names += found
        return names

    def _tasks(self, workers: int, part: int, parts: int) -> Iterator[Task]:
        """This part's tasks. A worker reads a file itself, unless it is so large that it must be cut up here."""
        owners = _owners(self.plan.groups, parts)
        total = sum(group.size for group in self.plan.groups)
        whole = max(self.plan.batch_bytes, total / parts / workers / 8) if workers else -1
        for number, (group, owner) in enumerate(zip(self.plan.groups, owners, strict=True)):
            done = self.work.finished_fragments(group) if group.stamp else None
            if owner not in (part, None):
                self._advance(group.size)
            elif done is not None:
                self._reused += len(done)
                self._advance(group.size)
            elif group.stamp and owner == part and group.size <= whole:
                yield Task(partial(self.work.tokenize_group, group), group.size, group.size)
            else:
                yield from self._batch_tasks(group, *(((part + number) % parts, parts) if owner is None else (0, 1)))

    def _batch_tasks(self, group: InputGroup, turn: int, every: int) -> Iterator[Task]:
        names = self._cut_here[group] = []
        batches = group.batches()
        if len(self.plan.groups) == 1 and not group.stamp:
            batches = surveyed(batches, self.work.fit)
        for number, batch in enumerate(batches):
            names.append(batch.name)
            if number % every == turn and not self.work.has(batch.name):
                yield Task(partial(self.work.tokenize, batch), batch.size, batch.progress)
            else:
                self._reused += number % every == turn
                self._advance(batch.progress)
        if group.stamp:
            self.work.list_fragments(group, names)

    def _advance(self, size: int) -> None:
        self._bytes_done += size
        if self._progress:
            self._progress(self._bytes_done, self.plan.size)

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
            raise Error(f"the executor lost a task ({error!r}). Rerun the build: finished work is kept.") from error
        raise


def _owners(groups: list[InputGroup], parts: int) -> list[int | None]:
    """The part that does each group; None for a group so large that all parts take turns at its batches."""
    large = sum(group.size for group in groups) / parts / 4
    loads = [(0, part) for part in range(parts)]
    owners: list[int | None] = []
    for group in groups:
        if parts > 1 and group.size > max(large, group.batch_bytes):
            owners.append(None)
        else:
            load, part = loads[0]
            heapq.heapreplace(loads, (load + group.size, part))
            owners.append(part)
    return owners


def _cluster_size(client: Any) -> int:
    threads = sum(client.nthreads().values())
    if not threads:
        log.info("the cluster has no workers yet; waiting for some")
    return threads or 16
