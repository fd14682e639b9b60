"""What the hosts need of a loader; finding a host on the call stack; finding a loader's state inside a host's."""

import sys
import threading
from collections.abc import Generator, Iterator, Mapping
from types import FrameType
from typing import Any, Protocol

from maskloom.batch import Batch
from maskloom.errors import StateError
from maskloom.frameworks.delivery import Delivery
from maskloom.recipe import Options, Recipe
from maskloom.stream.run import Run
from maskloom.stream.schedule import Schedule
from maskloom.stream.state import State

WORKER = "dataloader_worker"
"""In a state saved by a DataLoader's worker: the batches made so far in its loop, and the worker whose turn is next."""


class Bookmark:
    """The loader's position, shared by its loops. Each move is checked, so no two loops can take the same batch."""

    __slots__ = ("_lock", "_replays", "batches_taken", "position", "taken_by")

    def __init__(self, position: int, replays: bool) -> None:
        self.position, self._replays, self._lock = position, replays, threading.Lock()
        self.batches_taken = 0
        self.taken_by: int | None = None
        """The thread whose loop made the latest move, if a loop did."""

    def move(self, start: int, end: int, batches: int = 1) -> bool:
        """Move from `start` to `end`, or return False if the position is no longer `start`.

        Loops that replay an epoch are independent, so their moves always succeed.
        """
        with self._lock:
            if self.position != start and not self._replays:
                return False
            self.position, self.taken_by = end, threading.get_ident()
            self.batches_taken += batches
            return True


class Hosted(Protocol):
    """A Loader."""

    run: Run
    bookmark: Bookmark
    delivery: Delivery

    @property
    def recipe(self) -> Recipe: ...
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


def latest_state_in(saved: Any) -> Options | None:
    """Of the loader states anywhere in a host's nested mappings, the one after the last batch handed out."""
    if not isinstance(saved, Mapping):
        return None
    if "stream_version" in saved:
        return saved
    states = filter(None, map(latest_state_in, saved.values()))
    return max(states, key=lambda state: state.get(WORKER, [0])[0], default=None)


def failing(message: str) -> Iterator[Batch]:
    """A loop that fails at its first batch. Hosts lose the message of an error that `__iter__` itself raises."""
    raise StateError(message)
    yield
