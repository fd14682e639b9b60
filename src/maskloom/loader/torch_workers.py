"""Living inside a torch DataLoader, whose workers each iterate over their own copy of the loader.

Workers can't know which of their batches were used. So the loader in the main process keeps the position: it tells the
workers where each loop starts, and counts the batches that the DataLoader hands out.
"""

import ctypes
import json
import sys
import weakref
from collections.abc import Callable
from multiprocessing import context, sharedctypes
from typing import Any

from maskloom.errors import OptionError, StateError
from maskloom.loader.hosts import caller

_DATALOADER = "torch.utils.data.dataloader"
_SPARE_BYTES = 1 << 16


def current_worker() -> Any:
    """This DataLoader worker's `id`, `num_workers` and `dataset`; None in any other process."""
    data = sys.modules.get("torch.utils.data")
    return data.get_worker_info() if hasattr(data, "get_worker_info") else None  # type: ignore[union-attr]


def register_iterable(kind: type) -> None:
    """Have torch, if it is imported, take `kind` for an IterableDataset."""
    dataset = getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None)
    if dataset is not None:
        dataset.register(kind)


def is_spawning() -> bool:
    """Whether what is being pickled goes to a child process as it starts."""
    return context.get_spawning_popen() is not None


def check_new_dataloader(loader: object, on_host: bool) -> None:
    """If a DataLoader is being made around `loader`, refuse the options under which it would be wrong."""
    frame = caller(_DATALOADER, "__init__")
    options = frame.f_locals if frame is not None and frame.f_locals.get("dataset") is loader else {}
    if options.get("batch_size") not in (None, 1):
        raise OptionError(
            f"the loader makes whole batches, so the DataLoader's batch_size={options['batch_size']} would stack them. "
            "Give the DataLoader batch_size=None."
        )
    if options.get("num_workers") and not options.get("in_order", True):
        raise OptionError("with in_order=False, no position describes the batches used so far. Leave it out.")
    if options.get("num_workers") and not on_host:
        raise OptionError(
            "a DataLoader's workers can make only NumPy arrays and torch tensors on the CPU. Leave out the loader's "
            "device= and framework=, or use num_workers=0: the loader has its own threads."
        )


def iterator_with_workers(loader: object, method: str) -> Any:
    """The iterator over `loader` that is in `method`: `__init__` precedes its workers, `_reset` each loop."""
    frame = caller(_DATALOADER, method)
    arguments = {} if frame is None else frame.f_locals
    iterator = arguments.get("self")
    ours = getattr(iterator, "_dataset", None) is loader and hasattr(iterator, "_next_data")
    workers = getattr(arguments.get("loader"), "num_workers", 0)
    return iterator if ours and workers else None


def on_each_batch(iterator: Any, delivered: Callable[[], None]) -> None:
    """Call `delivered` whenever this iterator hands out a batch, in place of any earlier function."""
    # Weakly, because the workers end when the iterator is dropped.
    reference, next_data = weakref.ref(iterator), type(iterator)._next_data

    def counted() -> Any:
        batch = next_data(reference())
        delivered()
        return batch

    iterator._next_data = counted


class SharedState:
    """A loader's state, in memory that its workers see. Persistent workers have no other way to learn of a move."""

    def __init__(self, example: dict[str, Any]) -> None:
        self._bytes: Any = sharedctypes.RawArray(ctypes.c_char, len(json.dumps(example)) + _SPARE_BYTES)

    def write(self, state: dict[str, Any]) -> None:
        text = json.dumps(state).encode()
        if len(text) >= len(self._bytes):
            raise StateError("this state is too large for the DataLoader's workers. Load it before the first loop.")
        self._bytes.value = text

    def read(self) -> dict[str, Any] | None:
        return json.loads(self._bytes.value or "null")
