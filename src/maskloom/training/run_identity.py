"""What must stay the same for a run to go on in its folder."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from maskloom.errors import StateError
from maskloom.loader import Loader
from maskloom.objectives import Objective
from maskloom.report.statistics import as_written
from maskloom.storage.files import checksum
from maskloom.stream.mix import Mix
from maskloom.training import upgrade_run
from maskloom.training.model import ModelSource
from maskloom.training.options import TrainOptions
from maskloom.training.plan import RunPlan
from maskloom.training.run_state import RunState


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
        "learning_rate": plan.peak_rate,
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


def check_same_run(folder: Path, saved: RunState, now: RunState, source: ModelSource, loader: Loader) -> None:
    """Move the loader to the saved position, or name all that makes this another run."""
    differences = upgrade_run.model_differences(saved.model, source)
    if differences is None:
        differences = source.differences(saved.model)
    elif now.identity["the mix"] and isinstance(loader.data, Mix):
        now = msgspec.structs.replace(
            now, identity={**now.identity, "the mix": _described_mix(upgrade_run.as_mixed(loader.data))}
        )
    starts = enumerate(saved.plan.positions)
    not_begun = {f"the objective of stage {number}" for number, start in starts if start >= saved.position}
    for name, was in saved.identity.items():
        if was != now.identity.get(name) and name not in not_begun:
            differences.append(f"{name} was {was} and is now {now.identity.get(name)}")
    try:
        loader.load_state_dict(saved.loader)
    except StateError as error:
        differences.append(str(error).partition(". ")[0])
    if differences:
        raise StateError(
            f"{folder}: holds another run: {'; '.join(differences)}. Give the same model, data and options to go on "
            "with it, or choose another folder."
        )
