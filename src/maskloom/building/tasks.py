"""Turning a build's plan into tasks."""

import heapq
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

from maskloom.building.fragments import BuildFolder
from maskloom.building.input_plan import InputGroup, InputPlan, take
from maskloom.building.tokenizer_fit import surveyed
from maskloom.building.workers import Task, Workers
from maskloom.errors import log
from maskloom.progress import Progress

_FEW_BATCHES = 4
"""Fewer batches than this are tokenized in the main process, which is quicker than starting workers."""
_DISCARDED_AT_ONCE = 256


class TaskRunner(Workers):
    """Makes the fragments that are missing, and then the shards. Who does a task has no bearing on its bytes."""

    def __init__(self, plan: InputPlan, work: BuildFolder, workers: int | None, executor: Any) -> None:
        super().__init__(workers, executor)
        self.plan, self.work = plan, work
        self._cut_here: dict[InputGroup, list[str]] = {}
        self._reused = 0

    def tokenize(self, part: tuple[int, int], progress: Progress) -> None:
        self.report_to(progress, self.plan.size)
        workers = self._workers
        tasks = self._tasks(workers if self._executor is not None or workers > 1 else 0, *part)
        few = _FEW_BATCHES * self.plan.batch_bytes
        first = take(tasks, few, lambda task: task.size)
        if self._executor is None:
            if sum(task.size for task in first) >= few:
                first += islice(tasks, max(0, workers - len(first)))
                self._workers = min(workers, len(first))  # loky starts all of them at once
            elif self._done < few:  # a large resumed build keeps its workers, to write the shards
                self._workers = 1
            if multiprocessing.current_process().daemon:  # a daemon process may not start children
                self._workers = 1
        tasks = chain(iter(first), tasks)
        del first
        self.do(tasks)
        self._progress = None
        if self._reused:
            log.info("resumed: %s fragments were already done", f"{self._reused:,}")

    def do_all(self, functions: Iterable[Callable[[], None]]) -> None:
        self.do(Task(function, 0, 0) for function in functions)

    def discard(self, names: list[str]) -> None:
        """Have the workers delete these fragments, which would be half of all that this process does."""
        if len(names) > _DISCARDED_AT_ONCE:
            parts = (names[first : first + _DISCARDED_AT_ONCE] for first in range(0, len(names), _DISCARDED_AT_ONCE))
            with suppress(Exception):  # the corpus is whole, and this process deletes whatever is left
                self.do_all([partial(self.work.discard, part) for part in parts])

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
