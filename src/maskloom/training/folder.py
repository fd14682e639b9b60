"""A run's folder: its lock, its checkpoints, its metrics and the finished model.

Whatever a rerun relies on appears by one rename, so a run may be killed at any moment. Only the main process writes.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from safetensors import SafetensorError

from maskloom.errors import DataError, Error
from maskloom.storage.files import file_checksum, output_path, remove, sync, write_file
from maskloom.storage.folders import move_files, names_in, not_ours, staging, synced
from maskloom.storage.locks import locked
from maskloom.training import upgrade_run
from maskloom.training.run_state import FORMAT, Finished, Losses, RunState

KEPT_CHECKPOINTS = 3
_OURS, _STATE, _CHECKSUMS = ".maskloom-run", "run.json", "checksums.json"

Write = Callable[[Path], None]
"""Fills an empty folder."""


class Checkpoint(NamedTuple):
    path: Path
    state: RunState


class RunFolder:
    def __init__(self, output: str | os.PathLike[str], accelerator: Accelerator) -> None:
        self.path, self._is_main = output_path(output), accelerator.is_main_process
        self._work, self._metrics = self.path / _OURS, self.path / "metrics.jsonl"
        self._finished = self._work / "finished.json"
        self._metrics_read = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        def take() -> None:
            is_new = not self.path.exists()
            names = set() if is_new else names_in(self.path)
            if names and _OURS not in names:
                raise not_ours(self.path, names, "a training run")
            stack.callback(self._remove_if_unused, is_new)
            try:
                stack.enter_context(locked(self._work / "lock", wait=False))
            except BlockingIOError:
                raise DataError(f"{self.path}: another run is training here. Stop it, or wait.") from None

        with ExitStack() as stack:
            self._on_main(take)
            yield

    def _remove_if_unused(self, is_new: bool) -> None:
        if is_new and self.path.exists() and [path.name for path in self.path.rglob("*")] == [_OURS]:
            remove(self.path)

    def _on_main(self, work: Callable[[], object]) -> None:
        """Every rank calls this. If the main one fails, all do, so that none waits for it."""
        failure = None
        if self._is_main:
            try:
                with self._writing():
                    work()
            except Error as error:
                failure = error
        (message,) = broadcast_object_list([failure and str(failure)])
        if message:
            raise failure or DataError(message)

    def _commit(self, write: Write, put_in_place: Callable[[Path, list[str]], None]) -> None:
        """`put_in_place` gets the folder that `write` has filled, and the names of its files, once they are on disk."""

        def commit() -> None:
            with staging(self._work / "staged") as staged:
                write(staged)
                put_in_place(staged, synced(staged))

        self._on_main(commit)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # `tokenizers` raises a bare Exception.
            if not (isinstance(error, OSError | SafetensorError) or type(error) is Exception):
                raise
            reason = getattr(error, "strerror", None) or error
            raise DataError(
                f"{self.path}: can't be written ({reason}). Put that right and rerun the command: it goes on from the "
                "last checkpoint."
            ) from error

    # Checkpoints

    def checkpoints(self) -> list[Path]:
        return checkpoints_in(self.path)

    def latest(self) -> Checkpoint | None:
        return read_checkpoint(self.checkpoints()[-1]) if self.checkpoints() else None

    def before_decay(self, state: RunState) -> Checkpoint | None:
        """The checkpoint that was kept, if the run has begun its decay."""
        if state.held_step is None or not state.plan.decays_at(state.step_start):
            return None
        path = self._checkpoint_at(state.held_step)
        return read_checkpoint(path) if path.exists() else None

    def _checkpoint_at(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08d}"

    def save_checkpoint(self, state: RunState, write: Write) -> None:
        def with_state(staged: Path) -> None:
            write(staged)
            sync(self._metrics)
            state.metrics_bytes = self._metrics.stat().st_size
            (staged / _STATE).write_bytes(msgspec.json.encode(state))

        def save(staged: Path, names: list[str]) -> None:
            target = self._checkpoint_at(state.step)
            checksums = {name: file_checksum(staged / name) for name in names}
            write_file(staged / _CHECKSUMS, json.dumps(checksums, indent=1).encode())
            target.parent.mkdir(exist_ok=True)
            if target.exists():  # no step since the last one, but perhaps skipped rows
                self._discard(target)
            staged.rename(target)
            others = [path for path in self.checkpoints() if _step_of(path) != state.held_step]
            for old in others[:-KEPT_CHECKPOINTS]:
                self._discard(old)

        self._commit(with_state, save)

    def _discard(self, checkpoint: Path) -> None:
        remove(self._work / "old")
        remove(checkpoint.rename(self._work / "old"))

    # The model

    def finished(self) -> Finished | None:
        """The record of the model that the run last saved, or None if it never has."""
        if not self._finished.exists():
            return None
        with _reading(self._finished, "Delete it, and the run saves its model again."):
            content = self._finished.read_bytes()
            finished = upgrade_run.finished_in(content, self.path)
            _of_this_format(finished.state)
            return finished

    def lacks(self, finished: Finished, suffix: str = "") -> bool:
        return not all((self.path / name).exists() for name in finished.files if name.endswith(suffix))

    @contextmanager
    def checked_model(self, finished: Finished) -> Iterator[Path]:
        """The folder, with the model's weights checked."""
        for name, expected in finished.files.items():
            if expected and file_checksum(self.path / name) != expected:
                raise DataError(
                    f"{self.path / name}: is not what the run saved, so it was damaged or replaced. Move it away, and "
                    "the run saves it again."
                )
        with _reading(self.path, "Move its weights away, and the run saves them again."):
            yield self.path

    def save_model(self, state: RunState, kept: Losses, write: Write, earlier: Finished | None) -> None:
        """If the `earlier` model is this very one, files that hold no weights stay: the user may have edited them."""

        def save(staged: Path, names: list[str]) -> None:
            files = {name: file_checksum(staged / name) if name.endswith(".safetensors") else None for name in names}
            is_same = earlier is not None and not earlier.is_outdated and earlier.kept == kept
            if earlier is not None and not is_same:
                self._record(msgspec.structs.replace(earlier, is_outdated=True))
                for shard in self.path.glob("*.safetensors"):
                    if shard.name in earlier.files and shard.name not in files:
                        remove(shard)
            staying = {name for name in names if is_same and files[name] is None and (self.path / name).exists()}
            move_files(staged, self.path, [name for name in names if name not in staying])
            self._record(Finished(state=state, kept=kept, files=files))

        self._commit(write, save)

    def _record(self, finished: Finished) -> None:
        write_file(self._finished, msgspec.json.encode(finished))

    # While it trains

    def begin_steps(self, state: RunState, earlier: Finished | None) -> None:
        """Mark any model as outdated, and drop the checkpoints and metrics of later steps: those are taken again."""

        def begin() -> None:
            if earlier is not None:
                earlier.is_outdated = True
                self._record(earlier)
            for later in reversed(self.checkpoints()):
                if _step_of(later) > state.step:
                    self._discard(later)
            with open(self._metrics, "ab") as file:
                file.truncate(min(file.tell(), state.metrics_bytes))

        self._on_main(begin)

    def log(self, values: dict[str, float]) -> None:
        if self._is_main:
            with self._writing(), open(self._metrics, "a") as file:
                file.write(json.dumps(values) + "\n")

    def new_metrics(self) -> Iterator[dict[str, float]]:
        """The lines that no earlier call gave. A line that was cut short is passed over."""
        with suppress(FileNotFoundError), open(self._metrics, "rb") as file:
            file.seek(self._metrics_read)
            for line in file:
                self._metrics_read += len(line)
                with suppress(ValueError):
                    yield json.loads(line)

    def write_files(self, write: Write) -> None:
        """Put what `write` makes into the folder, each file whole."""
        self._commit(write, lambda staged, names: move_files(staged, self.path, names))


def checkpoints_in(folder: Path) -> list[Path]:
    """The oldest first."""
    found = (path for path in folder.glob("checkpoints/step-*") if re.fullmatch("step-[0-9]+", path.name))
    return sorted(found, key=_step_of)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def read_checkpoint(path: Path) -> Checkpoint:
    with checked_checkpoint(path, only=_STATE):
        return Checkpoint(path, _of_this_format(upgrade_run.state_in((path / _STATE).read_bytes())))


@contextmanager
def checked_checkpoint(path: Path, only: str = "*") -> Iterator[None]:
    """Check its files, or `only` one. A failure to read it is reported as damage."""
    with _reading(path, "Delete it, and the run goes on from what came before it."):
        if not upgrade_run.is_earlier(path):
            _check_files(path, only)
        yield


def check_if_checkpoint(model: str) -> None:
    """Only its weights, since settings may have been edited on purpose."""
    if Path(model, _STATE).exists() and Path(model, _CHECKSUMS).exists():
        with _reading(Path(model), f"Give another checkpoint. If you changed it yourself, delete its {_CHECKSUMS}."):
            _check_files(Path(model), "*model*.safetensors")


def _check_files(checkpoint: Path, pattern: str) -> None:
    for name, expected in msgspec.json.decode((checkpoint / _CHECKSUMS).read_bytes(), type=dict[str, str]).items():
        if Path(name).match(pattern) and file_checksum(checkpoint / name) != expected:
            raise ValueError(f"{name} does not match its checksum")


def _of_this_format(state: RunState) -> RunState:
    if state.format != FORMAT:
        raise DataError(f"this run's folder has format {state.format}, and this maskloom reads {FORMAT}. Upgrade it.")
    return state


@contextmanager
def _reading(path: Path, remedy: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # each kind of file fails in its own way
        reason = str(error).strip().partition("\n")[0]
        raise DataError(f"{path}: can't be loaded ({reason}). {remedy}") from error
