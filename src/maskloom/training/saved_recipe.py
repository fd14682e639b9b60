"""`recipe/recipe.yaml`: it repeats a run, and shows its rows. It names data and local models by digest, and no file."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import yaml

from maskloom.corpus import Corpus
from maskloom.formats.records import Records
from maskloom.loader import Loader
from maskloom.loader.config import HERE
from maskloom.loader.known_data import digest_of, remember
from maskloom.objectives import Ramp
from maskloom.recipe import KINDS, STREAM_OPTIONS, Options, Stage
from maskloom.stream.mix import Mix, parts_of
from maskloom.tokenizer import Tokenizer
from maskloom.training.data import first_part
from maskloom.training.materials import Materials
from maskloom.training.options import TrainOptions
from maskloom.training.plan import RunPlan
from maskloom.training.planning import first_step_rows
from maskloom.training.run_state import Method, RunState

RECIPE = Path("recipe", "recipe.yaml")
_NOT_SAVED = ("eval_data", "report_to", "trust_remote_code", "tokenizer", "branch_from", "skip", "clean")
_OF_WORD_WEIGHTS = ("word_weights", "power", "all_occurrences")


def write_recipe(folder: Path, found: Materials, options: TrainOptions, loader: Loader, state: RunState) -> None:
    beside, source = folder / RECIPE.parent, found.source
    train = train_section(options, state.method, state.plan)
    train["from_scratch"] = source.is_new
    # A run of release 2 stored all its positions as skipped.
    skipped = {*(rows for rows in state.skipped if rows[0]), *((rows.start, rows.stop) for rows in options.skip)}
    if skipped:
        train["skip"] = [f"{start}:{stop}" for start, stop in sorted(skipped)]
    if source.is_new or options.tokenizer is not None:
        train["tokenizer"] = _written(found.tokenizer, beside / "model")
    recipe: dict[str, object] = {"model": source.in_a_recipe(beside / "model"), "train": train}
    recipe["data"] = _data(found, loader, beside)
    recipe |= {name: _plain(getattr(loader.recipe, name)) for name in STREAM_OPTIONS}
    recipe |= {name: _plain(found.recipe.get(name)) for name in ("batch_size", "objective", "stages")}
    as_trained = {"split_tokens": found.sizes.split_tokens, "objective": _plain(loader.recipe.objective)}
    step_rows = first_step_rows(loader, options, loader.world_size)
    if state.plan.turn or step_rows != state.plan.step_rows:
        as_trained["changed"] = True
    if found.words and source.tokenizer:
        as_trained["tokenizer"] = _written(source.tokenizer, beside / "with-words")
    needs = [*_left_out(found.recipe), *(["train.branch_from"] if state.branch else [])]
    recipe |= {"needs": needs or None, "as_trained": as_trained}
    recipe = {name: value for name, value in recipe.items() if value is not None}
    text = yaml.dump(recipe, Dumper=_WithoutAliases, sort_keys=False)
    (folder / RECIPE).write_text(text.replace("${", "\\${"), "utf-8")  # or "${" would start a reference


def train_section(options: TrainOptions, method: Method, plan: RunPlan) -> dict[str, Any]:
    """The options that were given, and those that defaults chose, so that other defaults would change nothing."""
    given = {field.name: field.default for field in dataclasses.fields(options) if field.name not in _NOT_SAVED}
    values = {name: getattr(options, name) for name, default in given.items() if getattr(options, name) != default}
    values |= {name: getattr(method, name) for name in method.__struct_fields__ if name in given}
    values["learning_rate"] = plan.rates if len(set(plan.rates)) > 1 else plan.rates[0]
    if method.schedule != "wsd":
        del values["decay_share"]
    if plan.warmup % plan.step_rows == 0:
        values["warmup_steps"] = plan.warmup // plan.step_rows
    return {name: _plain(values[name]) for name in given if values.get(name) is not None}


def _data(found: Materials, loader: Loader, beside: Path) -> dict[str, Any]:
    data = found.given
    opening: dict[str, Any] = {
        "tokenizer": _written(first_part(data).tokenizer or found.tokenizer, beside / "tokenizer")
    }
    if found.built_with is not None:
        opening["build"] = {name: _plain(value) for name, value in found.built_with.items() if name != "workers"}
    specs = {}
    for number, (name, part) in enumerate(parts_of(data).items()):
        specs[name] = {"digest": digest_of(part), **opening, **_views(part, beside / f"part-{number}.npy")}
    for part in {digest_of(part): part for part in parts_of(data).values()}.values():
        remember(part)
    if not (isinstance(data, Mix) and isinstance(loader.data, Mix)):
        return specs[""]
    return {"mix": {name: {**specs[name], "weight": data.parts[name][1]} for name in specs}, "by": loader.data.by}


def _written(tokenizer: Tokenizer, folder: Path) -> str:
    folder.mkdir(parents=True)
    (folder / "tokenizer.json").write_text(tokenizer.json, "utf-8")
    (folder / "tokenizer_config.json").write_bytes(msgspec.json.encode(tokenizer.config()))
    return f"{HERE}{folder.name}"


def _left_out(recipe: Options) -> Iterator[str]:
    """The keys of a custom objective, and of word weights, which come from the text."""
    stages = {f"stages.{number}.": stage.objective for number, stage in enumerate(recipe.get("stages") or ())}
    for place, objective in {"": recipe.get("objective"), **stages}.items():
        if objective is not None and _plain(objective) is None:
            yield f"{place}objective"
        elif getattr(objective, "word_weights", None) is not None:
            given = [
                name for name in _OF_WORD_WEIGHTS if getattr(objective, name) is not getattr(type(objective), name)
            ]
            yield from (f"{place}objective.{name}" for name in given)


class _WithoutAliases(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _views(data: Corpus | Records, file: Path) -> dict[str, Any]:
    if not isinstance(data, Corpus):
        return {}
    sides, views = {False: "train", True: "held_out"}, dict[str, Any]()
    if data.selected is not None:
        np.save(file, data.selected)
        views["select"] = f"{HERE}{file.name}"
    if data.splits:  # also of a selection, since their number decides what the next split takes
        views["split"] = [{"fraction": share, "seed": seed, "side": sides[held]} for seed, share, held in data.splits]
    return views


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        kinds = [kind for named in KINDS.values() for kind, options in named.items() if type(value) is options]
        if not (kinds or isinstance(value, Ramp | Stage)):
            return None
        names = [field.name for field in dataclasses.fields(value)]
        if getattr(value, "word_weights", None) is not None:
            names = [name for name in names if name not in _OF_WORD_WEIGHTS]
        plain = {name: _plain(getattr(value, name)) for name in names}
        return (
            {"kind": kinds[0], **plain} if kinds else {name: each for name, each in plain.items() if each is not None}
        )
    if isinstance(value, Mapping):
        return {name: _plain(inner) for name, inner in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value
