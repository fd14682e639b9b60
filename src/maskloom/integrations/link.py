"""The loader's hooks for host libraries: iterating, saving, loading, and `isinstance` checks."""

import copy
import sys
from collections.abc import Iterator
from multiprocessing import context

from maskloom.batch import Batch
from maskloom.errors import OptionError, StateError
from maskloom.frameworks.ranks import framework_ranks
from maskloom.integrations import dataloader, lightning
from maskloom.integrations.callers import WORKER, Hosted, failing, frames_in
from maskloom.recipe import Options
from maskloom.stream import upgrade
from maskloom.stream.state import State

_PREPARED = (
    "Accelerate would divide this loader's batches between ranks a second time, and lose its position. "
    "With transformers, use ml.hf.Trainer. In your own loop, iterate over the loader itself, not a prepared "
    "DataLoader, and call accelerator.register_for_checkpointing(loader)."
)


class Link(dataloader.WorkerNotes):
    """One loader's state for its host libraries, such as a DataLoader."""

    _parents_ranks: tuple[int, int] | None = None

    def for_copy(self) -> "Link":
        """The Link for a copy of the loader. It is empty, unless the copy goes to a process that is being spawned."""
        if context.get_spawning_popen() is None:
            return Link()
        link = copy.copy(self)
        link._parents_ranks = framework_ranks()
        return link

    def parents_ranks(self) -> tuple[int, int] | None:
        """In a DataLoader's spawned worker, which is in no process group: its parent's rank and world size."""
        return self._parents_ranks if self._parents_ranks and dataloader.current_worker() else None

    def iterate(self, loader: Hosted) -> Iterator[Batch]:
        if "torch" not in sys.modules:
            return loader.loop()
        if any(frames_in("accelerate.data_loader")) and (loader.recipe.epoch is None or loader.world_size > 1):
            raise OptionError(_PREPARED)  # it is inside another dataset, or `on_isinstance` would have refused it
        worker = dataloader.current_worker()
        if worker is not None:
            return dataloader.worker_batches(loader, self, worker)
        try:
            return lightning.batches(loader) if lightning.prepare(loader) else loader.loop()
        except StateError as error:
            return failing(str(error))

    def saving(self, state: State) -> State:
        state = _in_checkpoints_form(state) if "parts" in state else state
        return state if self.progress is None else {**state, WORKER: self.progress}

    def loading(self, state: Options) -> None:
        worker = dataloader.current_worker()
        if worker is not None:
            self.was_resumed = WORKER in state or getattr(worker.dataset, "link", None) is self


def on_isinstance(loader: Hosted) -> None:
    """Called whenever `isinstance(loader, ...)` reads `loader.__class__`.

    A DataLoader asks when it is made and when it starts a loop. Answering then spares us importing torch, which the
    user may do before or after making the loader.
    """
    if "torch.utils.data" not in sys.modules:
        return
    accelerate = (frame.f_code.co_name == "prepare_data_loader" for frame in frames_in("accelerate"))
    trainer = (frame.f_code.co_name == "_get_dataloader" for frame in frames_in("transformers.trainer"))
    if any(accelerate) or any(trainer):
        raise OptionError(_PREPARED)
    dataloader.meet(loader)


def _in_checkpoints_form(state: State) -> State:
    """With the keys of the checkpoint that torch is loading, if any. It loads only those that `state_dict` gives."""
    calls = (frame for frame in frames_in("torch.distributed.checkpoint") if frame.f_code.co_name == "load")
    reader = next((frame.f_locals.get("storage_reader") for frame in calls), None)
    if reader is None:
        return state
    keys = reader.read_metadata().state_dict_metadata
    parts = upgrade.parts_in_checkpoint(keys, {part[0] for part in state["parts"]})
    return state if parts is None else {**state, "parts": parts}
