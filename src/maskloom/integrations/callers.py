"""Shared helpers: finding a host library on the call stack, and finding a loader's state inside a host's state."""

import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from maskloom.batch import Batch
from maskloom.errors import StateError

WORKER = "dataloader_worker"
"""In a state saved by a DataLoader's worker: the batches made so far in its loop, and the worker whose turn is next."""


def frames_in(*packages: str) -> Iterator[FrameType]:
    """This thread's calls that are in these packages or modules, the nearest first."""
    if any(package in sys.modules for package in packages):
        prefixes = tuple(f"{package}." for package in packages)
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if f"{frame.f_globals.get('__name__')}.".startswith(prefixes):
                yield frame
            frame = frame.f_back


def loader_states_in(saved: Any) -> list[Mapping[str, Any]]:
    """Every loader state in these nested mappings, so that we need not know how a host arranges them."""
    if not isinstance(saved, Mapping):
        return []
    if "stream_version" in saved:
        return [saved]
    return [state for value in saved.values() for state in loader_states_in(value)]


def latest_state_in(saved: Any) -> Mapping[str, Any] | None:
    """Of the states that workers saved, the one after the last batch handed out."""
    return max(loader_states_in(saved), key=lambda state: state.get(WORKER, [0])[0], default=None)


def failing(message: str) -> Iterator[Batch]:
    """A loop that fails at its first batch. Hosts lose the message of an error that `__iter__` itself raises."""
    raise StateError(message)
    yield
