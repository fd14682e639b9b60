"""A run's folder: its lock, its checkpoints, its metrics and the finished model.

Whatever a rerun relies on appears by one rename, so a run may be killed at any moment.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from maskloom.errors import DataError
from maskloom.storage.files import names_in, not_ours, output_path, remove, write_file
from maskloom.storage.locks import locked
from maskloom.training.run_options import RunPlan

KEPT_CHECKPOINTS = 3
_OURS, _STATE, _FINISHED = ".maskloom-run", "run.json", "finished.json"


class RunState(msgspec.Struct, kw_only=True):
    """All that a checkpoint holds besides weights and optimizer."""

    identity: dict[str, Any]
    """The settings that must be the same when the run resumes."""
    loader: dict[str, Any]
    plan: RunPlan
    step: int = 0
    tokens: int = 0
    loss_before: float | None = None
    loss_after: float | None = None
    parts_before: dict[str, float] = {}
    parts_after: dict[str, float] = {}
    """The held-out losses of a Mix's parts."""
    metrics_bytes: int = 0

    @property
    def part_losses(self) -> dict[str, tuple[float, float]]:
        return {name: (self.parts_before[name], loss) for name, loss in self.parts_after.items()}

    @property
    def position(self) -> int:
        return int(self.loader["position"])


class RunFolder:
    """Every process has one. Only the main process writes, except that each saves its share of a checkpoint."""

    def __init__(self, output: Any, accelerator: Any) -> None:
        self.path, self._accelerator, self._writes = output_path(output), accelerator, accelerator.is_main_process
        self._work, self._metrics = self.path / _OURS, self.path / "metrics.jsonl"

    @contextmanager
    def held(self) -> Iterator[None]:
        is_new = not self.path.exists()
        with ExitStack() as stack:
            with self._writing():
                if self.path.exists() and (names := names_in(self.path)) and _OURS not in names:
                    raise not_ours(self.path, names, "a training run")
                if self._writes:
                    stack.callback(self._remove_if_unused, is_new)
                    try:
                        stack.enter_context(locked(self._work / "lock", wait=False))
                    except BlockingIOError:
                        raise DataError(f"{self.path}: another run is training here. Stop it, or wait.") from None
            self._accelerator.wait_for_everyone()
            yield

    def _remove_if_unused(self, is_new: bool) -> None:
        if is_new and self.path.exists() and [path.name for path in self.path.rglob("*")] == [_OURS]:
            remove(self.path)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(
                f"{error.filename or self.path}: can't be written ({error.strerror or error}). Put that right and "
                "rerun the command: it goes on from the last checkpoint."
            ) from error

    def checkpoints(self) -> list[Path]:
        """The oldest first."""
        found = (path for path in self.path.glob("checkpoints/step-*") if re.fullmatch("step-[0-9]+", path.name))
        return sorted(found, key=lambda path: int(path.name[5:]))

    def latest(self) -> RunState | None:
        checkpoints = self.checkpoints()
        return _read_state(checkpoints[-1] / _STATE) if checkpoints else None

    def finished(self) -> RunState | None:
        """The run's state when it last finished and saved its model, or None if it never has."""
        return _read_state(self._work / _FINISHED) if (self._work / _FINISHED).exists() else None

    def load_latest(self) -> None:
        path = self.checkpoints()[-1]
        try:
            self._accelerator.load_state(path)
        except Exception as error:  # each kind of file fails in its own way
            raise _damaged(path, error) from error

    def save(self, state: RunState) -> None:
        staged, target = self._empty("checkpoint"), self.path / "checkpoints" / f"step-{state.step:08d}"
        with self._writing():
            # Not as safetensors, which drop one of two tied weights. Accelerate loads these with weights_only.
            self._accelerator.save_state(staged, safe_serialization=False)
            self._accelerator.wait_for_everyone()
            if self._writes:
                state.metrics_bytes = self._metrics.stat().st_size
                write_file(staged / _STATE, msgspec.json.encode(state))
                _sync([*staged.rglob("*"), self._metrics])
                target.parent.mkdir(exist_ok=True)
                if target.exists():  # no step since the last one, but perhaps skipped rows
                    os.replace(staged / _STATE, target / _STATE)
                    remove(staged)
                else:
                    staged.rename(target)
                for old in self.checkpoints()[:-KEPT_CHECKPOINTS]:
                    remove(self._work / "old")
                    remove(old.rename(self._work / "old"))
        self._accelerator.wait_for_everyone()

    def finish(self, state: RunState, write_model: Callable[[Path], None]) -> None:
        staged = self._empty("model")
        with self._writing():
            if self._writes:
                write_model(staged)
                _sync(files := list(staged.iterdir()))
                for file in files:
                    remove(self.path / file.name)
                    file.rename(self.path / file.name)
                staged.rmdir()
                write_file(self._work / _FINISHED, msgspec.json.encode(state))
        self._accelerator.wait_for_everyone()

    def begin_steps(self, state: RunState) -> None:
        """Mark the run as unfinished, and drop the metrics of steps that no checkpoint holds: they are taken again."""
        if self._writes:
            with self._writing(), open(self._metrics, "ab") as file:
                remove(self._work / _FINISHED)
                file.truncate(min(file.tell(), state.metrics_bytes))

    def log(self, values: dict[str, Any]) -> None:
        if self._writes:
            with self._writing(), open(self._metrics, "a") as file:
                file.write(json.dumps(values) + "\n")

    def metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._metrics.read_bytes().splitlines()]

    def write(self, name: str, data: bytes) -> Path:
        """Write a file into `recipe/`. Returns its path."""
        if self._writes:
            with self._writing():
                write_file(self._work / name, data)
                (self.path / "recipe").mkdir(exist_ok=True)
                os.replace(self._work / name, self.path / "recipe" / name)
        return self.path / "recipe" / name

    def _empty(self, name: str) -> Path:
        if self._writes:
            with self._writing():
                remove(self._work / name)
                (self._work / name).mkdir()
        self._accelerator.wait_for_everyone()
        return self._work / name


def _sync(paths: list[Path]) -> None:
    for path in filter(Path.is_file, paths):
        with open(path, "rb+") as file:
            os.fsync(file.fileno())


def _read_state(path: Path) -> RunState:
    try:
        return msgspec.json.decode(path.read_bytes(), type=RunState)
    except (OSError, msgspec.DecodeError) as error:
        raise _damaged(path if path.name == _FINISHED else path.parent, error) from error


def _damaged(path: Path, error: Exception) -> DataError:
    reason = str(error).strip().partition("\n")[0]
    return DataError(f"{path}: can't be loaded ({reason}). Delete it, and the run goes on from what came before it.")
