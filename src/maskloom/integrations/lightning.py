"""A loader under Lightning's Trainer.

Lightning saves a loader's state through `state_dict`, but leaves four gaps (as of 2.6), which are closed here. It
does not load a state that was saved at an epoch's end. It holds one batch of an endless loader in reserve. It starts a
reloaded loader afresh. And its sanity check leaves a validation loader partway through.
"""

import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from maskloom.batch import Batch
from maskloom.errors import StateError
from maskloom.integrations.callers import Hosted, frames_in, latest_state_in
from maskloom.recipe import Options

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class _Slot:
    """One of a Trainer's training loaders, which a reload may replace."""

    loader: Hosted | None = None
    restored_from: list[Options] | None = None


_slots: "weakref.WeakKeyDictionary[Trainer, dict[int, _Slot]]" = weakref.WeakKeyDictionary()


class Sampler:
    """`loader.sampler`. Loops written for a DataLoader call its `set_epoch`, and so does Lightning."""

    def __init__(self, loader: Hosted) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        loader, trainer = self._loader, _running_trainer()
        trains = trainer is not None and _place_of(loader, trainer) is not None
        if trains:
            if _catch_up(loader, trainer):
                iter(_private(trainer.fit_loop, "_data_fetcher"))  # it may hold a batch from the old position
            if not loader.run.repeats:
                _fit_to_stages(loader, trainer)
            # Resumed at an epoch's end under `max_steps`, Lightning would add a step of one batch to that epoch.
            loop = trainer.fit_loop
            if loop.restarting and loop.epoch_loop.batch_progress.current.completed >= trainer.num_training_batches:
                fetcher = _private(loop, "_data_fetcher")
                _private(fetcher, "done")
                fetcher.done = True
        if loader.recipe.last == "wrap":  # the caller's epochs are not the loader's
            return
        if trainer is not None and (trainer.evaluating or trainer.sanity_checking) and loader.recipe.epoch is None:
            loader.seek(loader.epoch * (loader.run.num_rows or 0))
        # Lightning also counts an epoch that was stopped partway, so the position is the better guide, unless
        # limit_train_batches cuts every epoch short.
        if not trains or trainer.num_training_batches < len(loader):
            loader.set_epoch(epoch)


def prepare(loader: Hosted) -> bool:
    """Before a loop: put a training loader where the run is. Returns whether Lightning trains on this loader."""
    trainer = _running_trainer()
    if trainer is None:
        return False
    if _place_of(loader, trainer) is not None:
        _catch_up(loader, trainer)
        return True
    # Refuse a loader that gives the training batches from inside something else, if the run saves or resumes.
    fetching = any(frames_in(*(f"{package}.utilities.combined_loader" for package in _PACKAGES)))
    checkpoints = trainer.checkpoint_callback or trainer.ckpt_path
    if trainer.training and fetching and checkpoints and loader.recipe.epoch is None:
        raise StateError(
            "this loader is inside another dataset, so Lightning's checkpoints would lose its position. Give Lightning "
            "the loader itself, and change batches in on_before_batch_transfer; or set enable_checkpointing=False."
        )
    return False


def batches(loader: Hosted) -> Iterator[Batch]:
    """A training loader's loop. A batch that is held in reserve counts as used only when the next one is taken."""
    with closing(loader.loop()) as loop:
        if not is_filling_its_reserve(loader):
            yield from loop
            return
        before = loader.position
        for batch in loop:
            after = loader.position
            loader.bookmark.move(after, before, 0)
            yield batch
            loader.bookmark.move(before, after, 0)
            before = loader.position


def is_filling_its_reserve(loader: Hosted) -> bool:
    """Whether Lightning is fetching a loop's first batch ahead of use, while it is still making its iterator."""
    if not prepare(loader):  # a checkpoint may have been read since the loop was made
        return False
    fetcher = _private(_running_trainer().fit_loop, "_data_fetcher")
    calls = (frame for frame in frames_in(*_PACKAGES) if frame.f_code.co_name == "__iter__")
    filling = any(frame.f_locals.get("self") is fetcher for frame in calls)
    unsized = _private(fetcher, "length") is None
    if getattr(fetcher, "prefetch_batches", 0) * unsized != filling and (filling or not _private(fetcher, "fetched")):
        raise _changed("its way of fetching ahead")
    return filling


def _running_trainer() -> "Trainer":
    kinds = tuple(getattr(sys.modules.get(package), "Trainer", ()) for package in _PACKAGES)
    owners = (frame.f_locals.get("self") for frame in frames_in(*_PACKAGES))
    return next((owner for owner in owners if issubclass(type(owner), kinds)), None)


def _flattened(dataloaders: Any) -> list[Any]:
    if issubclass(type(dataloaders), Mapping):
        dataloaders = list(dataloaders.values())
    if issubclass(type(dataloaders), list | tuple):
        return [dataloader for inner in dataloaders for dataloader in _flattened(inner)]
    return [dataloaders]


def _place_of(loader: Hosted, trainer: "Trainer") -> int | None:
    """Which of the training loaders this is, by itself or in a DataLoader."""
    if trainer.training:
        for place, given in enumerate(_flattened(trainer.train_dataloader)):
            if given is loader or getattr(given, "dataset", None) is loader:
                return place
    return None


def _catch_up(loader: Hosted, trainer: "Trainer") -> bool:
    """Move a training loader to where the run is, if Lightning has not. Returns whether a checkpoint was needed."""
    place, given = _place_of(loader, trainer) or 0, _flattened(trainer.train_dataloader)
    slot, reloads = _slots.setdefault(trainer, {}).setdefault(place, _Slot()), trainer.reload_dataloaders_every_n_epochs
    earlier, slot.loader = slot.loader, loader
    if reloads and earlier is not None and earlier is not loader and loader.position == 0:
        _carry_on(loader, earlier.state_dict(), trainer)
    if trainer.ckpt_path is None or not trainer.global_step:
        return False
    unloaded = _private(trainer.fit_loop, "_combined_loader_states_to_load")
    at_the_start = earlier in (None, loader) and loader.position == 0 and loader.recipe.epoch is None
    if at_the_start and not unloaded and not hasattr(type(given[place]), "state_dict"):
        raise StateError(
            "this checkpoint holds no position for the loader in this DataLoader, so the run would start on the first "
            "rows again. Before fit, call loader.seek(rows), with the rows that all ranks have trained on. To start on "
            "the first rows, give Lightning the loader itself."
        )
    if not unloaded or unloaded is slot.restored_from:
        return False
    slot.restored_from = unloaded
    state = latest_state_in(unloaded[sum(hasattr(other, "state_dict") for other in given[:place])])
    if reloads and state is not None:
        _carry_on(loader, state, trainer)
    else:
        loader.load_state_dict(state or {})
    return True


def _carry_on(loader: Hosted, state: Options, trainer: "Trainer") -> None:
    """Continue from the state of the loader that this one replaces. If their rows differ, start the Trainer's epoch."""
    try:
        loader.load_state_dict(state)
    except StateError:
        loader.set_epoch(trainer.current_epoch)


def _fit_to_stages(loader: Hosted, trainer: "Trainer") -> None:
    """A run of stages is one epoch, which Lightning must neither repeat nor end early."""
    left, progress = loader.rest_of_epoch().countdown, trainer.fit_loop.epoch_loop.batch_progress.current
    trainer.should_stop |= not left
    # Lightning's count of finished batches may come from a run with smaller batches.
    if trainer.num_training_batches == len(loader) and progress.completed + left > len(loader):
        done = max(0, len(loader) - left) // trainer.accumulate_grad_batches * trainer.accumulate_grad_batches
        progress.ready = progress.started = progress.processed = progress.completed = done


def _private(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise _changed(f"{type(owner).__name__}.{name}")
    return getattr(owner, name)


def _changed(what: str) -> StateError:
    return StateError(
        f"this version of Lightning has changed {what}, which maskloom needs to keep the loader's position. "
        "Upgrade maskloom, or install Lightning 2.6."
    )
