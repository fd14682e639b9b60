"""Saves and loads a loader's state in a Trainer's checkpoint, and works out what is left of the run."""

import json
import math
from pathlib import Path
from typing import NamedTuple

from maskloom.errors import StateError
from maskloom.hf.feeds import TrainingFeed
from maskloom.loader import Loader
from maskloom.storage.files import write_file
from maskloom.stream import upgrade
from maskloom.stream.state import State

STATE_FILE = "loader_state.json"
_EPOCHS, _KEPT = "trainer_epochs", "kept_batch_size"


def snapshot(feed: TrainingFeed) -> State:
    """The loader's state, and how many of this run's epochs have ended."""
    return {**feed.loader.state_dict(), _EPOCHS: feed.loader.epoch - feed.first_epoch, _KEPT: feed.kept_batch_size}


def write_state(folder: Path, state: State) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_file(folder / STATE_FILE, f"{json.dumps(state, indent=2)}\n".encode())


def load_state(folder: Path, loader: Loader) -> tuple[int, int | None]:
    """Move the loader to where the checkpoint was saved. Returns the epochs that had ended, and `kept_batch_size`."""
    path = folder / STATE_FILE
    way_out = "To go on from the loader's present position instead, set ignore_data_skip=True."
    try:
        state = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StateError(f"{path} can't be read ({error}), so the rows used so far are unknown. {way_out}") from error
    try:
        epochs = state.get(_EPOCHS) if isinstance(state, dict) else None
        if type(epochs) is not int or epochs < 0:
            raise StateError("this is not a state that ml.hf.Trainer saved.")
        loader.load_state_dict(state)
    except StateError as error:
        raise StateError(f"{path}: {error} {way_out}") from None
    return epochs, state.get(_KEPT, upgrade.BATCH_SIZE)


class Course(NamedTuple):
    """The Trainer's epoch and step counts. They come from the position, since a step's size may have changed."""

    epoch: int
    steps_into_epoch: int
    end_epoch: int
    max_steps: int


def find_course(feed: TrainingFeed, global_step: int, max_steps: int, num_epochs: float) -> Course:
    """A negative `max_steps` leaves the end to `num_epochs`."""
    per_epoch = feed.steps_per_epoch
    if per_epoch is None:
        return Course(0, global_step, int(global_step < max_steps), max_steps)
    epoch, into = feed.loader.epoch - feed.first_epoch, per_epoch - feed.steps_left
    if max_steps < 0:
        max_steps = global_step + max(0, math.ceil(num_epochs * per_epoch) - epoch * per_epoch - into)
    if not feed.loader.run.repeats:
        max_steps = min(max_steps, global_step + feed.steps_left)
    steps = max_steps - global_step
    return Course(epoch, into, epoch + (-(-(into + steps) // per_epoch) if steps > 0 else 0), max_steps)
