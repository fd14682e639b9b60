"""Staying right under Lightning and Accelerate, which iterate over a loader for the user.

Neither tells a loader what it does with it, and both can lose rows without a sign. So we look at who is calling.
"""

import sys
from types import FrameType
from typing import Any

from maskloom.errors import OptionError

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")


def caller(module: str, function: str) -> FrameType | None:
    """The nearest call of that function on this thread's stack."""
    frame: FrameType | None = sys._getframe(1) if module in sys.modules else None
    while frame is not None and (frame.f_code.co_name != function or frame.f_globals.get("__name__") != module):
        frame = frame.f_back
    return frame


def refuse_second_sharding() -> None:
    if caller("accelerate.data_loader", "prepare_data_loader") or caller("transformers.trainer", "_get_dataloader"):
        raise OptionError(
            "Accelerate would divide this loader's batches between ranks a second time, and lose its position. "
            "With transformers, use ml.hf.Trainer. In your own loop, iterate over the loader itself, not a prepared "
            "DataLoader, and call accelerator.register_for_checkpointing(loader)."
        )


def fetches_ahead() -> bool:
    """Whether Lightning is taking a first batch to hold in reserve, as it does where it knows no length."""
    return _lightning_object("loops.fetchers", "__iter__") is not None


class Sampler:
    """`loader.sampler`. Loops written for a DataLoader call its `set_epoch`, and so does Lightning."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        loader, fit_loop = self._loader, _lightning_object("loops.fit_loop", "on_advance_start")
        if fit_loop is not None:
            _load_forgotten_states(fit_loop)
            _end_finished_epoch(fit_loop)
        if loader.last == "wrap":  # the caller's epochs are not the loader's
            return
        if _lightning_object("loops.evaluation_loop", "reset") is not None and loader._fixed_epoch is None:
            loader.seek(loader.epoch * loader.num_rows)  # the sanity check leaves it partway through
        # Lightning also counts an epoch that was stopped partway, so the position is the better guide, unless
        # limit_train_batches cuts every epoch short.
        if fit_loop is None or fit_loop.max_batches < len(loader):
            loader.set_epoch(epoch)


def _lightning_object(module: str, method: str) -> Any:
    frames = (caller(f"{package}.{module}", method) for package in _LIGHTNINGS)
    return next((frame.f_locals.get("self") for frame in frames if frame is not None), None)


def _load_forgotten_states(fit_loop: Any) -> None:
    """Lightning saves a loader's state in every checkpoint, but does not load one that is from an epoch's end, nor any
    if `estimated_stepping_batches` was read first."""
    if states := getattr(fit_loop, "_combined_loader_states_to_load", None):
        fit_loop._combined_loader._load_state_dicts(states)
        fit_loop._combined_loader_states_to_load = []
        iter(fit_loop._data_fetcher)  # it may hold a batch from the old position


def _end_finished_epoch(fit_loop: Any) -> None:
    """Resumed at an epoch's end under `max_steps`, Lightning would add a step of one batch to that epoch."""
    if fit_loop.restarting and fit_loop.epoch_loop.batch_progress.current.completed >= fit_loop.max_batches:
        fit_loop._data_fetcher.done = True
