"""What the hosts need of a loader; finding a host on the call stack; finding a loader's state inside a host's."""

import sys
from collections.abc import Generator, Iterator, Mapping
from types import FrameType
from typing import Any, Protocol

from maskloom.batch import Batch
from maskloom.errors import StateError
from maskloom.frameworks.delivery import Delivery
from maskloom.recipe import Recipe
from maskloom.stream.choices import Options
from maskloom.stream.run import Run
from maskloom.stream.schedule import Schedule
from maskloom.stream.state import State

WORKER = "dataloader_worker"
"""In a state saved by a DataLoader's worker: the batches made so far in its loop, and the worker whose turn is next."""


class Movable(Protocol):
    """The loader's `Bookmark`."""

    batches_taken: int
    taken_by: int | None

    def move(self, start: int, end: int, batches: int = 1) -> bool: ...


class Hosted(Protocol):
    """A Loader."""

    delivery: Delivery

    @property
    def recipe(self) -> Recipe: ...
    @property
    def run(self) -> Run: ...
    @property
    def bookmark(self) -> Movable: ...
    @property
    def position(self) -> int: ...
    @property
    def epoch(self) -> int: ...
    @property
    def world_size(self) -> int: ...
    def __len__(self) -> int: ...
    def state_dict(self) -> State: ...
    def load_state_dict(self, state: Options) -> None: ...
    def seek(self, position: int) -> None: ...
    def set_epoch(self, epoch: int) -> None: ...
    def rest_of_epoch(self) -> Schedule: ...
    def begin_loop(self) -> Schedule: ...
    def loop(self) -> Generator[Batch, None, None]: ...
    def batches(self, schedule: Schedule, steps: range) -> Iterator[Batch]: ...


def frames_in(*packages: str) -> Iterator[FrameType]:
    """This thread's calls that are in these packages or modules, the nearest first."""
    if any(package in sys.modules for package in packages):
        prefixes = tuple(f"{package}." for package in packages)
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if f"{frame.f_globals.get('__name__')}.".startswith(prefixes):
                yield frame
            frame = frame.f_back


def loader_states_in(saved: Any) -> list[Options]:
    """Every loader state in these nested mappings, so that we need not know how a host arranges them."""
    if not isinstance(saved, Mapping):
        return []
    if "stream_version" in saved:
        return [saved]
    return [state for value in saved.values() for state in loader_states_in(value)]


def latest_state_in(saved: Any) -> Options | None:
    """Of the states that workers saved, the one after the last batch handed out."""
    return max(loader_states_in(saved), key=lambda state: state.get(WORKER, [0])[0], default=None)


def failing(message: str) -> Iterator[Batch]:
    """A loop that fails at its first batch. Hosts lose the message of an error that `__iter__` itself raises."""
    raise StateError(message)
    yield
