"""`branch_from`: a run that begins at a checkpoint of another, which it only reads."""

import os
from pathlib import Path

import msgspec

from maskloom.errors import OptionError, StateError
from maskloom.storage.files import checksum
from maskloom.training.folder import Checkpoint, checkpoints_in, read_checkpoint
from maskloom.training.run_state import RunState


def branch_start(branch_from: str | os.PathLike[str] | None, folder: Path, saved: RunState | None) -> Checkpoint | None:
    """The checkpoint, with the state in which the branch begins. A branch that has `saved` can do without it."""
    if branch_from is None:
        return None
    path = Path(branch_from).expanduser()
    if saved and saved.branch and not path.exists():
        return None
    if not (path / "run.json").is_file():
        found = ", ".join(map(str, checkpoints_in(path) or checkpoints_in(path.parent.parent)))
        remedy = f"Name one of these: {found}" if found else "Name a folder in a run's checkpoints/."
        raise OptionError(f"{path}: is no checkpoint of a run. {remedy}")
    if path.resolve().parent.parent in (folder.resolve(), *folder.resolve().parents):
        raise OptionError(f"{folder}: belongs to the run that is branched from. Give the branch a folder of its own.")
    state = read_checkpoint(path).state
    digest = checksum(msgspec.json.encode([state.model, state.identity, state.method, state.position, state.branch]))
    name = f"step {state.step:,} of run {digest[:8]}"
    if saved and saved.branch != name:
        raise StateError(
            f"{folder}: holds another run: branch_from was {saved.branch} and is now {name}. Choose another folder."
        )
    return Checkpoint(
        path, msgspec.structs.replace(state, branch=name, best=None, held_step=None, speeds=[], metrics_bytes=0)
    )
