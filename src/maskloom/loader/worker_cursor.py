"""Keeping the position when a torch DataLoader's workers make the batches."""

import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from maskloom.errors import DataWarning, StateError
from maskloom.frameworks.ranks import framework_rank
from maskloom.layouts import Batch
from maskloom.loader import hosts, torch_workers
from maskloom.loader.cursor import Cursor
from maskloom.loader.schedule import Schedule


class WorkerCursor(Cursor):
    _shared: torch_workers.SharedState | None = None

    def state_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Batch]:
        worker = torch_workers.current_worker()
        return self._batches() if worker is None else self._worker_batches(worker)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # A DataLoader asks isinstance(loader, ...), which reads this attribute, when it is made and before each loop.
        # Answering here spares us importing torch, which the user may do before or after making the loader.
        if "torch" in sys.modules and "_prefetchers" in self.__dict__:
            self._meet_dataloader()
        return type(self)

    def __getstate__(self) -> dict[str, Any]:
        if torch_workers.is_spawning():  # a spawned worker is in no process group
            return {**self.__dict__, "_prefetchers": None, "_inherited_rank": framework_rank()}
        return {**self.__dict__, "_prefetchers": None, "_shared": None, "_position": self.position}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _prefetchers=weakref.WeakSet())

    def _meet_dataloader(self) -> None:
        torch_workers.register_iterable(type(self))
        hosts.refuse_second_sharding()
        torch_workers.check_new_dataloader(self, self._delivery.on_host)
        if self._shared is None and torch_workers.iterator_with_workers(self, "__init__") is not None:
            self._shared = torch_workers.SharedState(self.state_dict())
        if self._shared is not None and (iterator := torch_workers.iterator_with_workers(self, "_reset")) is not None:
            self._position = self._loop_start
            self._shared.write(self.state_dict())
            torch_workers.on_each_batch(iterator, self._follower(self._loop_schedule(self._position)))

    def _follower(self, schedule: Schedule) -> Callable[[], None]:
        """Moves this loader by one of the workers' batches at each call."""
        position, left = schedule.start, schedule.countdown
        if left == 0:
            self._position = schedule.end or 0

        def follow() -> None:
            nonlocal position, left
            if self._position != position and self._fixed_epoch is None:
                raise StateError("the loader was moved, but its DataLoader's workers can't follow. Start a new loop.")
            left -= 1
            position = position + schedule.stride if left else schedule.end or 0
            self._position = position

        return follow

    def _worker_batches(self, worker: Any) -> Iterator[Batch]:
        """Every `num_workers`-th batch. A DataLoader takes from its workers in turn, which restores the order."""
        if self._shared is not None and worker.dataset is self and (state := self._shared.read()):
            self.load_state_dict(state)
        elif worker.id == 0 and self._fixed_epoch is None:
            warnings.warn(
                "this loader is inside another dataset, so a DataLoader's workers move only their own copies of it: "
                "its state is not kept, and each epoch needs set_epoch. Give the DataLoader the loader itself, and "
                "change batches in collate_fn.",
                DataWarning,
                stacklevel=2,
            )
        schedule = self._loop_schedule(self._loop_start)
        steps = range(worker.id, schedule.countdown, worker.num_workers)
        prefetcher, receive, left = self._prefetcher(schedule, steps), self._batch_maker.receiver(), len(steps)
        # Where a persistent worker's next loop starts, unless it is told.
        self._position = schedule.end or schedule.start
        while left:
            for staged in prefetcher.next():
                left -= 1
                yield receive(staged)
