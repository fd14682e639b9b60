"""What must stay the same for a run to go on in its folder."""

import re
from collections.abc import Mapping
from pathlib import Path

import msgspec

from maskloom.errors import OptionError, StateError
from maskloom.loader import Loader
from maskloom.objectives import Objective
from maskloom.report.statistics import as_written
from maskloom.storage.files import checksum
from maskloom.stream.mix import Mix
from maskloom.training import upgrade_run
from maskloom.training.model import ModelSource
from maskloom.training.options import TrainOptions
from maskloom.training.plan import RunPlan
from maskloom.training.run_state import Method, RunState

_FIXED = ["optimizer", "weight_decay", "betas", "schedule", "decay_share", "dropout"]
_MAY_BRANCH = r"the starting weights|the config's (max_position_embeddings|rope_|\w*drop)"
"""Differences of the model that leave the meaning of its weights as it was."""


def identity_of(
    source: ModelSource, loader: Loader, options: TrainOptions, plan: RunPlan
) -> dict[str, str | float | bool | None]:
    """The run's settings, besides its model and what the loader's state holds."""
    objectives = {"the objective": loader.objective}
    if loader.recipe.stages:
        objectives = {f"the objective of stage {n}": stage.objective for n, stage in enumerate(loader.recipe.stages)}
    mix = None
    if isinstance(loader.data, Mix) and not loader.recipe.stages:
        mix = _described_mix(loader.data)
    return {
        "from_scratch": source.is_new,
        **{name: _described(objective) for name, objective in objectives.items()},
        "the mix": mix,
        "held_out_tokens": options.held_out_tokens,
        "add_words": options.add_words or None,
        "learning_rate": plan.rates[0],
        **{f"the learning rate of stage {number}": rate for number, rate in enumerate(plan.rates) if number},
        "the warm-up's rows": plan.warmup,
    }


def _described(objective: Objective | None) -> str:
    """A table of word weights comes from the user's text, so only its digest is stored."""
    name = getattr(getattr(objective, "function", None), "__qualname__", None) or as_written(objective)
    weights = getattr(objective, "word_weights", None)
    if weights is None:
        return name
    table = sorted(weights.items()) if isinstance(weights, Mapping) else Path(weights).expanduser().read_bytes()
    return f"{name} {_digest(table)}"


def _described_mix(mix: Mix) -> str:
    return f"{mix!r} {_digest([f'{name} {share:.9g}' for name, share in mix.shares.items()])}"


def _digest(value: object) -> str:
    return f"#{checksum(ascii(value).encode())[:8]}"


def check_branch(saved: RunState, now: RunState, source: ModelSource, loader: Loader) -> None:
    """Move the loader to the checkpoint's position, or name all that its weights, optimizer or rows don't suit."""
    is_of_format_1 = upgrade_run.model_differences(saved.model, source) is not None
    differences = [] if is_of_format_1 else source.differences(saved.model)
    differences = [each for each in differences if not re.match(_MAY_BRANCH, each)]
    differences += _changed(saved.method, now.method, ["optimizer"])
    if now.identity["held_out_tokens"] not in (None, saved.identity.get("held_out_tokens")):
        differences.append(f"held_out_tokens was {saved.identity.get('held_out_tokens')}")
    differences += _go_to(saved, loader)
    if differences:
        raise StateError(
            f"the run can't branch from {saved.branch}: {'; '.join(differences)}. Give that run's model, data and "
            "options. Or, to take only the weights, give the checkpoint as the model and leave out branch_from."
        )
    if now.plan.end <= saved.position:
        raise OptionError(
            f"a branch's length counts from the start of the first run, and {saved.branch} is past it, at "
            f"{saved.tokens:,} tokens. Give a greater length, or add a stage."
        )


def _changed(was: Method, now: Method, names: list[str]) -> list[str]:
    pairs = {name: (getattr(was, name), getattr(now, name)) for name in names}
    return [f"{name} was {old} and is now {new}" for name, (old, new) in pairs.items() if old != new]


def _go_to(saved: RunState, loader: Loader) -> list[str]:
    """Returns why the loader can't, if so."""
    try:
        loader.load_state_dict(saved.loader)
    except StateError as error:
        return [str(error).partition(". ")[0]]
    return []


def check_same_run(folder: Path, saved: RunState, now: RunState, source: ModelSource, loader: Loader) -> None:
    """Move the loader to the saved position, or name all that makes this another run."""
    differences = upgrade_run.model_differences(saved.model, source)
    if differences is None:
        differences = source.differences(saved.model)
    elif now.identity["the mix"] and isinstance(loader.data, Mix):
        now = msgspec.structs.replace(
            now, identity={**now.identity, "the mix": _described_mix(upgrade_run.as_mixed(loader.data))}
        )
    later = [number for number, start in enumerate(saved.plan.positions) if start >= saved.position]
    not_begun = {f"the {what} of stage {number}" for what in ("objective", "learning rate") for number in later}
    for name, was in saved.identity.items():
        if was != now.identity.get(name) and name not in not_begun:
            differences.append(f"{name} was {was} and is now {now.identity.get(name)}")
    differences += _changed(saved.method, now.method, _FIXED) + _go_to(saved, loader)
    if differences:
        raise StateError(
            f"{folder}: holds another run: {'; '.join(differences)}. Give the same model, data and options to go on "
            "with it, or choose another folder."
        )
