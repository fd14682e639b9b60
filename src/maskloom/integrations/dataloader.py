"""A loader inside torch's DataLoader or torchdata's StatefulDataLoader.

Each worker has its own copy of the loader, and can't know which of its batches were used. So the loader in the main
process keeps the position: it announces where each loop starts, and counts the batches that the DataLoader hands out.
A worker that finds no announcement for its loop refuses to run.
"""

import ctypes
import json
import sys
import threading
from collections.abc import Iterator
from functools import cache
from multiprocessing import sharedctypes
from typing import TYPE_CHECKING, Any

from maskloom.batch import Batch
from maskloom.errors import OptionError, StateError
from maskloom.integrations import lightning
from maskloom.integrations.callers import WORKER, Bookmark, Hosted, failing, frames_in, latest_state_in
from maskloom.recipe import Options
from maskloom.stream.state import State

if TYPE_CHECKING:
    from torch.utils.data import DataLoader
    from torch.utils.data._utils.worker import WorkerInfo

_HOSTS = ("torch.utils.data", "torchdata")
_SPARE_BYTES = 1 << 16
_USE_DIRECTLY = "Iterate over the loader itself, which has its own threads, or use a plain torch DataLoader."


# In the main process


def meet(loader: Hosted) -> None:
    """If a DataLoader around `loader` is being made, or is starting its workers, check it and follow it."""
    data = sys.modules["torch.utils.data"]
    if not hasattr(data, "DataLoader"):  # torch is still being imported
        return
    data.IterableDataset.register(type(loader))
    for frame in frames_in(*_HOSTS):
        if frame.f_code.co_name != "__init__":
            continue
        names = frame.f_locals
        made: Any = names.get("self")
        if issubclass(type(made), data.DataLoader) and names.get("dataset") is loader:
            _check_options(loader, names)
            if not hasattr(type(made), "state_dict"):  # hosts such as Lightning save and resume it only with these
                made.state_dict, made.load_state_dict = loader.state_dict, loader.load_state_dict
            made.__class__ = _watched(made.__class__)
        elif hasattr(made, "__next__") and not hasattr(made, "maskloom_follower"):
            for value in list(names.values()):
                if issubclass(type(value), data.DataLoader) and value.dataset is loader and value.num_workers:
                    _check_options(loader, vars(value))
                    made.maskloom_follower = _Follower(loader, value)
                    made.__class__ = _followed(made.__class__)
        return


def _check_options(loader: Hosted, options: Options) -> None:
    if options.get("batch_size") not in (None, 1):
        raise OptionError(
            f"the loader makes whole batches, so the DataLoader's batch_size={options['batch_size']} would stack them. "
            "Give the DataLoader batch_size=None."
        )
    if options.get("num_workers") and not options.get("in_order", True):
        raise OptionError("with in_order=False, no position describes the batches used so far. Leave it out.")
    if options.get("num_workers") and not loader.delivery.on_host:
        raise OptionError(
            "a DataLoader's workers can make only NumPy arrays and torch tensors on the CPU. Leave out the loader's "
            "device= and framework=, or use num_workers=0: the loader has its own threads."
        )


class _Follower:
    """Moves the loader as one DataLoader iterator hands out its workers' batches."""

    def __init__(self, loader: Hosted, dataloader: "DataLoader") -> None:
        self._loader, self._saves_workers = loader, hasattr(type(dataloader), "state_dict")
        lightning.prepare(loader)
        # torchdata is about to give each worker its own state back. Only the latest of those matters.
        saved = latest_state_in(getattr(dataloader, "next_iter_state", None))
        if saved is not None:
            if WORKER not in saved:
                raise StateError(
                    "this StatefulDataLoader's state was saved with another num_workers, or by release 1, whose "
                    "workers kept no position. Load the loader's own state_dict() instead, or seek to the position."
                )
            loader.load_state_dict(saved)
        dataloader.dataset.link.board = self._board = _Board(loader.state_dict(), dataloader.num_workers)
        self._announce(None if saved is None else saved[WORKER][1])

    def begin_again(self) -> None:
        lightning.prepare(self._loader)
        self._announce(None)

    def _announce(self, resumed_worker: int | None) -> None:
        self._board.write({"state": self._loader.state_dict(), "resumed_worker": resumed_worker})
        self._schedule, self._handed_out, self._held = self._loader.begin_loop(), 0, 0

    def hand_out(self) -> None:
        if not self._handed_out and lightning.is_filling_its_reserve(self._loader):
            if self._saves_workers:
                raise OptionError(
                    "Lightning holds a batch of an endless loader in reserve, and this DataLoader would save it as "
                    "used. Give Lightning the loader itself, or use num_workers=0."
                )
            self._held = 1
        start, end = (self._schedule.position_after(max(0, self._handed_out - self._held + more)) for more in (0, 1))
        if not self._loader.bookmark.move(start, end):
            raise StateError("the loader was moved, but its DataLoader's workers can't follow. Start a new loop.")
        self._handed_out += 1


@cache
def _followed(kind: type) -> type:
    """A subclass of the DataLoader's iterator that tells its `_Follower` of each batch and each new loop."""

    class Followed(kind):
        def __next__(self) -> Batch:
            batch = super().__next__()
            self.maskloom_follower.hand_out()
            return batch

        # Persistent workers start later loops here (torch 2.1 to 2.13). Without it, they find no announcement.
        def _reset(self, dataloader: "DataLoader", first_iter: bool = False, *arguments: Any, **options: Any) -> None:
            if not first_iter:
                self.maskloom_follower.begin_again()
            super()._reset(dataloader, first_iter, *arguments, **options)

    return Followed


@cache
def _watched(kind: "type[DataLoader]") -> "type[DataLoader]":
    """The class for a DataLoader around a loader: `kind` itself, unless that iterates in its own way.

    Then it may hold batches back, which the loader would count as used, so the instance gets a subclass that checks.
    """
    methods = kind.__iter__, getattr(kind, "_get_iterator", kind.__iter__)
    if kind.__iter__.__module__ == __name__ or all(method.__module__.startswith(_HOSTS) for method in methods):
        return kind

    class Watched(kind):
        def __iter__(self) -> Iterator[Batch]:
            if not isinstance(getattr(self.dataset, "bookmark", None), Bookmark):
                return super().__iter__()
            return _one_for_one(self.dataset, self.dataset.bookmark.batches_taken, super().__iter__(), kind.__name__)

        def __reduce__(self) -> tuple[Any, ...]:  # pickle can't find this class by its name
            return _new_watched, (kind,), *super().__reduce__()[2:]

    Watched.__name__ = kind.__name__
    return Watched


def _new_watched(kind: type) -> object:
    return object.__new__(_watched(kind))


def _one_for_one(loader: Hosted, taken: int, batches: Iterator[Batch], name: str) -> Iterator[Batch]:
    for batch in batches:
        taken += 1
        in_step = loader.bookmark.batches_taken == taken and loader.bookmark.taken_by == threading.get_ident()
        if not in_step and loader.recipe.epoch is None:
            raise OptionError(
                f"{name} does not hand out the loader's batches one for one, as it takes them, so no position "
                f"describes the batches used. {_USE_DIRECTLY}"
            )
        yield batch


class _Board:
    """Shared memory that announces each loop's starting state. Persistent workers can't learn it any other way."""

    def __init__(self, example: State, workers: int) -> None:
        # Two buffers, used in turn: a worker may still be reading one when the next is written.
        self._texts = [sharedctypes.RawArray(ctypes.c_char, len(json.dumps(example)) + _SPARE_BYTES) for _ in range(2)]
        self._counts = sharedctypes.RawArray(ctypes.c_int64, workers + 1)
        """The loops that each worker has begun, and last the loops announced."""

    def write(self, announcement: State) -> None:
        text, slot = json.dumps(announcement).encode(), self._texts[self._counts[-1] % 2]
        if len(text) >= len(slot):
            raise StateError("this state is too large for the DataLoader's workers. Load it before the first loop.")
        slot.value = text
        self._counts[-1] += 1

    def read(self, worker: "WorkerInfo") -> State | None:
        """The announcement of this worker's next loop, if there is one."""
        if worker.num_workers + 1 != len(self._counts) or self._counts[worker.id] == self._counts[-1]:
            return None
        loop = self._counts[worker.id]
        self._counts[worker.id] += 1
        return dict(json.loads(self._texts[loop % 2].value))


# In a worker


def current_worker() -> "WorkerInfo | None":
    """This DataLoader worker's `id`, `num_workers` and `dataset`; None in any other process."""
    data = sys.modules.get("torch.utils.data")
    return data.get_worker_info() if hasattr(data, "get_worker_info") else None  # type: ignore[union-attr]


class WorkerNotes:
    """State that a loader passes to its workers, and that each worker's copy then updates."""

    board: _Board | None = None
    progress: list[int] | None = None
    """The batches made so far in this loop, and the worker whose turn is next. Saved under the key `WORKER`."""
    was_resumed = False
    """torchdata has given this copy a state that a worker saved."""


def worker_batches(loader: Hosted, notes: WorkerNotes, worker: "WorkerInfo") -> Iterator[Batch]:
    """Every `num_workers`-th batch. A DataLoader takes from its workers in turn, which restores the order."""
    followed = worker.dataset is loader
    if not followed and loader.recipe.epoch is None:
        return failing(
            "this loader is inside another dataset, so a DataLoader's workers would move only their own copies of it, "
            "and its position would be lost. Give the DataLoader the loader itself, and change batches in collate_fn; "
            "or use num_workers=0. A loader with epoch= has no position to lose."
        )
    announced = notes.board.read(worker) if followed and notes.board else None
    if followed and announced is None:
        return failing(
            "this DataLoader starts its workers in a way that maskloom can't follow, so the loader's position would be "
            f"wrong. {_USE_DIRECTLY}"
        )
    resumed_worker = announced["resumed_worker"] if announced else None
    if notes.was_resumed and resumed_worker is None:
        return failing(
            "a worker's copy of the loader was given a state, but the loader in the main process was not. Give the "
            "DataLoader the loader itself, and load states in the main process."
        )
    if announced:
        loader.load_state_dict(announced["state"])
    notes.was_resumed, notes.progress = False, [0, resumed_worker or 0]
    return _share(loader, notes, worker, resumed_worker or 0)


def _share(loader: Hosted, notes: WorkerNotes, worker: "WorkerInfo", first_worker: int) -> Iterator[Batch]:
    schedule = loader.begin_loop()
    steps = range((worker.id - first_worker) % worker.num_workers, schedule.countdown, worker.num_workers)
    for step, batch in zip(steps, loader.batches(schedule, steps), strict=True):
        if worker.dataset is loader:
            loader.bookmark.move(loader.position, schedule.position_after(step + 1))
            notes.progress = [step + 1, (worker.id + 1) % worker.num_workers]
        yield batch
