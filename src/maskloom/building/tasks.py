"""Turning a plan into tasks, and running them: in a loop, on local processes, or on a cluster."""

import heapq
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from maskloom.building.fragments import BuildFolder
from maskloom.building.input_plan import InputGroup, InputPlan
from maskloom.building.pool import Pool
from maskloom.errors import Error
from maskloom.storage.files import usable_cores

log = logging.getLogger("maskloom")

_FEW_BATCHES = 4
"""So little is done sooner than a process starts."""


class Task(NamedTuple):
    run: Callable[[], None]
    size: int
    progress: int


class TaskRunner:
    """Makes the fragments that are missing. Who makes a fragment has no bearing on its bytes."""

    def __init__(self, plan: InputPlan, work: BuildFolder, advance: Callable[[int], None]) -> None:
        self.plan, self.work, self.advance = plan, work, advance
        self._cut_here: dict[InputGroup, list[str]] = {}
        self._reused = 0

    def run(self, workers: int | None, executor: Any, part: tuple[int, int]) -> None:
        if hasattr(executor, "get_executor"):  # a Dask client
            workers = workers or _cluster_size(executor)
            executor = executor.get_executor(pure=False)
        workers = workers or usable_cores()
        tasks = self._tasks(workers if executor is not None or workers > 1 else 0, *part)
        first = _take(tasks, _FEW_BATCHES * self.plan.batch_bytes)
        is_small = sum(task.size for task in first) < _FEW_BATCHES * self.plan.batch_bytes
        tasks = chain(iter(first), tasks)
        del first
        if executor is not None:
            self._spread(tasks, executor, workers)
        elif workers == 1 or is_small:
            for task in tasks:
                task.run()
                self.advance(task.progress)
        else:
            with closing(Pool(workers)) as pool:
                self._spread(tasks, pool, workers)
        if self._reused:
            log.info("resumed: %s fragments were already done", f"{self._reused:,}")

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
        """A worker reads a file itself, unless it is so large a share that it must be cut up here."""
        owners = _owners(self.plan.groups, parts)
        total = sum(group.size for group in self.plan.groups)
        whole = max(self.plan.batch_bytes, total / parts / workers / 8) if workers else -1
        for number, (group, owner) in enumerate(zip(self.plan.groups, owners, strict=True)):
            if group.stamp and (done := self.work.finished_fragments(group)) is not None:
                self._reused += len(done) * (owner in (part, None))
                self.advance(group.size)
            elif owner not in (part, None):
                self.advance(group.size)
            elif group.stamp and owner == part and group.size <= whole:
                yield Task(partial(self.work.tokenize_group, group), group.size, group.size)
            else:
                yield from self._batch_tasks(group, *(((part + number) % parts, parts) if owner is None else (0, 1)))

    def _batch_tasks(self, group: InputGroup, turn: int, every: int) -> Iterator[Task]:
        names = self._cut_here[group] = []
        for number, batch in enumerate(group.batches()):
            names.append(batch.name)
            if number % every == turn and not self.work.has(batch.name):
                yield Task(partial(self.work.tokenize, batch), batch.size, batch.progress)
            else:
                self._reused += number % every == turn
                self.advance(batch.progress)
        if group.stamp:
            self.work.list_fragments(group, names)

    def _spread(self, tasks: Iterable[Task], executor: Any, workers: int) -> None:
        pending: dict[Future[None], int] = {}

        def wait_until(most: int) -> None:
            while len(pending) > most:
                done = wait(pending, return_when=FIRST_COMPLETED).done
                for future in [future for future in pending if future in done]:
                    _check(future)
                    self.advance(pending.pop(future))

        try:
            for task in tasks:
                pending[executor.submit(task.run)] = task.progress
                wait_until(2 * workers)
            wait_until(0)
        finally:
            for future in pending:
                future.cancel()


def _check(future: Future[None]) -> None:
    try:
        future.result()
    except Exception as error:
        lost = ("KilledWorker", "BrokenProcessPool", "CancelledError", "FutureCancelledError", "CommClosedError")
        if type(error).__name__ in lost:
            raise Error(f"the executor lost a task ({error!r}). Rerun the build: finished work is kept.") from error
        raise


def _take(tasks: Iterator[Task], size: int) -> list[Task]:
    taken = []
    for task in tasks:
        taken.append(task)
        if (size := size - task.size) <= 0:
            break
    return taken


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
