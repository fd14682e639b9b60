"""Reads the states of runs, including those of release 2, which are format 1. Nothing else knows of older forms."""

import os
from pathlib import Path
from typing import Any

import msgspec
import torch

from maskloom.errors import log
from maskloom.stream import upgrade
from maskloom.stream.mix import Mix
from maskloom.training.model import ModelSource
from maskloom.training.plan import RunPlan
from maskloom.training.run_state import FORMAT, Finished, HeldOutSizes, Losses, Method, RunState

_WEIGHTS, _MODEL = "pytorch_model.bin", "the model"


class _StateOfFormat1(msgspec.Struct):
    identity: dict[str, Any]
    loader: dict[str, Any]
    method: Method
    plan: RunPlan
    step_start: int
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


def state_in(content: bytes) -> RunState:
    stored = _with_method(msgspec.json.decode(content, type=dict))
    return _from_format_1(stored) if "loss_before" in stored else msgspec.convert(stored, RunState)


def _with_method(stored: dict[str, Any]) -> dict[str, Any]:
    """A state that names no method had AdamW, a linear decay, and the defaults of the model and Loader."""
    if "method" in stored:
        return stored
    plan = stored["plan"]
    method = {"optimizer": "adamw", "weight_decay": 0.01, "betas": (0.9, 0.98), "learning_rate": [plan["peak_rate"]]}
    method |= {"schedule": "linear", "decay_share": 0.3, "step_tokens": None, "dropout": None, "mask_rate": None}
    rates = [plan["peak_rate"]] * (len(plan["positions"]) - 1)
    plan = {**plan, "rates": rates, "schedule": "linear", "decay_start": plan["warmup"]}
    step_start = max(0, stored["loader"]["position"] - plan["step_rows"])
    return {**stored, "method": method, "plan": plan, "step_start": step_start}


def _from_format_1(stored: dict[str, Any], is_finished: bool = False) -> RunState:
    old = msgspec.convert(stored, _StateOfFormat1)
    model = {_MODEL: old.identity.pop(_MODEL)}
    # A table of word weights was named by its path, which must not be stored again.
    identity = {name: value for name, value in old.identity.items() if "=…) " not in str(value) or "#" in value}
    position = old.loader["position"]
    return RunState(
        format=FORMAT,
        model=model,
        identity=identity,
        loader=old.loader,
        method=old.method,
        plan=old.plan,
        step_start=old.step_start,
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


def finished_in(content: bytes, folder: Path) -> Finished:
    stored = msgspec.json.decode(content, type=dict)
    if "loss_before" not in stored:
        return msgspec.convert({**stored, "state": _with_method(stored["state"])}, Finished)
    state = _from_format_1(_with_method(stored), is_finished=True)
    assert state.latest is not None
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
    optimizer.load_state_dict({**optimizer.state_dict(), "state": read("optimizer.bin")["state"]})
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
