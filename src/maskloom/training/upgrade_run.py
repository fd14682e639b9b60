"""Reads the run folders of release 2, which are format 1. Nothing else knows of them."""

import logging
import os
from pathlib import Path
from typing import Any

import msgspec
import torch

from maskloom.stream import upgrade
from maskloom.stream.mix import Mix
from maskloom.training.model import ModelSource
from maskloom.training.plan import RunPlan
from maskloom.training.run_state import FORMAT, Finished, HeldOutSizes, Losses, RunState

log = logging.getLogger("maskloom")

_WEIGHTS, _MODEL = "pytorch_model.bin", "the model"


class _StateOfFormat1(msgspec.Struct):
    identity: dict[str, Any]
    loader: dict[str, Any]
    plan: RunPlan
    step: int
    tokens: int
    loss_before: float | None
    loss_after: float | None
    parts_before: dict[str, float]
    parts_after: dict[str, float]
    metrics_bytes: int


def is_earlier(checkpoint: Path) -> bool:
    """Such a checkpoint has no checksums."""
    return (checkpoint / _WEIGHTS).exists() and not (checkpoint / "config.json").exists()


def state_in(content: bytes, is_finished: bool = False) -> RunState | None:
    """None unless this is a state of format 1."""
    if "loss_before" not in msgspec.json.decode(content, type=dict):
        return None
    old = msgspec.json.decode(content, type=_StateOfFormat1)
    model = {_MODEL: old.identity.pop(_MODEL)}
    # A table of word weights was named by its path, which must not be stored again.
    identity = {name: value for name, value in old.identity.items() if "=…) " not in str(value) or "#" in value}
    position = old.loader["position"]
    return RunState(
        format=FORMAT,
        model=model,
        identity=identity,
        loader=old.loader,
        plan=old.plan,
        sizes=HeldOutSizes(),
        step=old.step,
        tokens=old.tokens,
        before=Losses(step=0, position=0, overall=old.loss_before, parts=old.parts_before),
        latest=Losses(step=old.step, position=position, overall=old.loss_after, parts=old.parts_after)
        if is_finished
        else None,
        metrics_bytes=old.metrics_bytes,
        skipped=[(0, position)],  # format 1 has no record of them, so any may have been
    )


def finished_in(content: bytes, folder: Path) -> Finished | None:
    state = state_in(content, is_finished=True)
    if state is None or state.latest is None:
        return None
    weights = [path.name for path in folder.glob("*.safetensors")] or ["model.safetensors"]
    return Finished(state=state, kept=state.latest, files=dict.fromkeys(weights))


def model_differences(saved: dict[str, str], source: ModelSource) -> list[str] | None:
    """Format 1 knew a model only by its type, two sizes and its folder's name. None if `saved` is not of that kind."""
    if saved.keys() != {_MODEL}:
        return None
    text = source.config.get_text_config()
    sizes = " × ".join(str(getattr(text, name, "?")) for name in ("num_hidden_layers", "hidden_size"))
    now = f"{source.config.model_type} {sizes}"
    if not source.is_new:
        now += f" from {os.path.basename(os.path.realpath(source.name)) if source.name else 'Python'}"
    return [] if now == saved[_MODEL] else [f"the model was {saved[_MODEL]} and is now {now}"]


def as_mixed(mix: Mix) -> Mix:
    """The Mix with the shares that format 1 knew it by, which were rounded."""
    counts = upgrade.quotas([weight for _, weight in mix.parts.values()]) if mix.by == "rows" else None
    if counts is None:
        return mix
    return Mix(
        {name: (part, count) for (name, (part, _)), count in zip(mix.parts.items(), counts, strict=True)}, by="rows"
    )


def load_checkpoint(checkpoint: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, float]:
    """Returns the state of the gradient scaler, if there was one."""

    def read(name: str) -> Any:
        return torch.load(checkpoint / name, map_location="cpu", weights_only=True)

    model.load_state_dict({name.replace("_orig_mod.", ""): values for name, values in read(_WEIGHTS).items()})
    optimizer.load_state_dict(read("optimizer.bin"))
    return dict(read("scaler.pt")) if (checkpoint / "scaler.pt").exists() else {}


def corpus_in(folder: Path) -> Path | None:
    """The corpus that release 2 built inside the run. It is never deleted, since the text may be nowhere else."""
    if not (folder / "corpus").is_dir():
        return None
    log.warning(
        "%s holds the training text, so it must not be uploaded with the model. You may move it away: the run then "
        "builds its text in the cache.",
        folder / "corpus",
    )
    return folder / "corpus"
