"""Living inside a torch DataLoader, whose workers each iterate over their own copy of the loader."""

import ctypes
import sys
from multiprocessing import context, sharedctypes
from typing import Any

MAX_WORKERS = 256
_POSITION, _WORKERS, _FINISHED = 0, 1, 2


def current_worker() -> tuple[int, int] | None:
    """This DataLoader worker's number and how many there are; None in any other process."""
    data = sys.modules.get("torch.utils.data")
    info = data.get_worker_info() if hasattr(data, "get_worker_info") else None  # type: ignore[union-attr]
    return None if info is None else (info.id, info.num_workers)


def register_iterable(kind: type) -> bool:
    """Have torch, if it is imported, take `kind` for an IterableDataset."""
    dataset = getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None)
    if dataset is not None:
        dataset.register(kind)
    return dataset is not None


def is_spawning() -> bool:
    """Whether what is being pickled goes to a child process as it starts."""
    return context.get_spawning_popen() is not None


class SharedPosition:
    """A loader's position as its DataLoader's workers see it.

    Workers can't know which of their batches were used, so they move it only by whole epochs: once all have finished.
    """

    def __init__(self, position: int) -> None:
        self._cells: Any = sharedctypes.RawArray(ctypes.c_int64, _FINISHED + MAX_WORKERS)
        self._cells[_POSITION] = position

    def set(self, position: int) -> None:
        if self._cells[_WORKERS]:
            self._cells[_WORKERS:] = [0] * (1 + MAX_WORKERS)
        self._cells[_POSITION] = position

    def get(self) -> int:
        return max(self._cells[_POSITION], self._finished())

    @property
    def used(self) -> bool:
        """Whether workers have iterated since `set`."""
        return bool(self._cells[_WORKERS])

    @property
    def mid_epoch(self) -> bool:
        return self.used and self._finished() <= self._cells[_POSITION]

    def begin(self, workers: int) -> int:
        """Where a loop starts. Every worker gets the same answer, however far ahead the others are."""
        self._cells[_POSITION] = position = self.get()
        self._cells[_WORKERS] = workers
        return position

    def finish(self, worker: int, position: int) -> None:
        self._cells[_FINISHED + worker] = position

    def _finished(self) -> int:
        return min(self._cells[_FINISHED : _FINISHED + self._cells[_WORKERS]], default=0)
