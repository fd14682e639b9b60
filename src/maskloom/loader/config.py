"""Recipes as YAML and `key=value` overrides. The keys are those of the Python classes, read from them."""

import dataclasses
import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from maskloom.errors import OptionError, check_choice
from maskloom.loader.config_data import open_data, trained_side
from maskloom.loader.config_keys import check_keys, field_names
from maskloom.loader.known_data import open_or_build, remember
from maskloom.objectives import Ramp
from maskloom.recipe import KINDS, Options, Recipe, Stage

Config = str | os.PathLike[str] | Options | None

HERE = "<here>/"
_RIVALS = ({"train.tokens", "train.epochs", "train.steps"}, {"model.name", "model.type", "model.digest"})
"""An override of one of these takes the place of another in the file."""
_OF_A_STAGE = ("seq_len", "batch_size", "rows", "objective")
_OF_A_RUN = ("model", "train", "needs", "as_trained")
"""The keys for `maskloom train`. It writes the last two itself, in the recipe that it saves."""


def loader_arguments(loader: type, values: Options, given: Options) -> dict[str, Any]:
    """The arguments of `loader` for a recipe's plain values. Those `given` win."""
    own = inspect.signature(loader).parameters  # a subclass may take more
    check_keys(values, dict.fromkeys(["data", *field_names(Recipe), *own, *_OF_A_RUN]), "")
    as_trained = {} if "data" in given else values.get("as_trained") or {}
    values = {"objective": as_trained.get("objective"), **values}
    values = _options({name: value for name, value in values.items() if name not in (*given, *_OF_A_RUN)})
    if values.get("stages") is not None:
        values["stages"] = _stages(values["stages"])
    if "data" not in given:
        if values.get("data") is None:
            raise OptionError("the recipe names no data. Add `data: PATH` to it, or pass data=.")
        values["data"] = trained_side(open_data(values["data"]), as_trained)
    return {**{name: value for name, value in values.items() if value is not None}, **given}


def read_config(config: Config, overrides: Sequence[str]) -> dict[str, Any]:
    """The file's values with the overrides applied, as plain containers."""
    if isinstance(overrides, str):
        raise OptionError(f"overrides must be a list, as in overrides=[{overrides!r}].")
    where = str(config) if isinstance(config, str | os.PathLike) else "the recipe"
    try:
        loaded = _load(config)
        if (
            not isinstance(loaded, DictConfig)
            or None in loaded
            or (len(loaded) == 1 and " " in str(next(iter(loaded))))
        ):
            raise OptionError(f"{where}: a recipe is a mapping, with lines such as `seq_len: 512`.")
        merged = _spelled_out(loaded)
        for where in overrides:
            if "=" not in where:
                raise OptionError(f"{where!r} is not an override. Write key=value, as in objective.rate=0.3.")
            key = "model.name" if where.startswith("model=") else where.partition("=")[0]
            for rivals in _RIVALS:
                for rival in rivals - {key} if key in rivals else ():
                    if OmegaConf.select(loaded, rival) is not None:
                        OmegaConf.update(merged, rival, None)
            if where.startswith("stages."):  # only this way can reach into a list
                merged.merge_with_dotlist([where])
            else:
                merged.merge_with(_spelled_out(OmegaConf.from_dotlist([where])))
        values: dict[str, Any] = _placed(OmegaConf.to_container(merged, resolve=True, throw_on_missing=True), config)
    except (OSError, UnicodeError, YAMLError, OmegaConfBaseException, RecursionError) as error:
        remedy = "\nYAML is indented by spaces, not tabs, and saved as UTF-8." if isinstance(error, YAMLError) else ""
        raise OptionError(f"{where} can't be read as a recipe: {error}{remedy}") from error
    check_not_in_every_stage(values, [each.partition("=")[0] for each in overrides if not each.endswith("=null")])
    return values


def check_not_in_every_stage(values: Options, keys: Iterable[str]) -> None:
    """Refuse keys that were given to change the recipe, and that all its stages would overrule."""
    stages = values.get("stages")
    if not (stages and isinstance(stages, list)):
        return
    for key in keys:
        name = key.partition(".")[0]
        if name in _OF_A_STAGE and all(isinstance(each, dict) and each.get(name) is not None for each in stages):
            raise OptionError(f"{key} would have no effect, as every stage has its own. Give stages.0.{key}=...")


def with_paths(data: Options, paths: Sequence[Any]) -> Options:
    """A recipe's `data`, to be read from these paths."""
    parts = data["mix"].values() if isinstance(data.get("mix"), dict) else ()
    by_digest = [part for part in parts if isinstance(part, dict) and "digest" in part]
    if not by_digest:
        others = {name: value for name, value in data.items() if name not in ("mix", "by")}
        return {**others, "path": list(paths) if len(paths) > 1 else paths[0]}
    build, tokenizer = by_digest[0].get("build"), by_digest[0].get("tokenizer")
    for path in paths if build is None else [paths]:  # each is one of the parts, which are then found by their digests
        remember(open_or_build(path, build, tokenizer=tokenizer))
    return data


def _placed(values: Any, config: Config) -> Any:
    """The values, with each path that starts in HERE led to the file's own folder."""
    if isinstance(values, dict):
        return {name: _placed(value, config) for name, value in values.items()}
    if isinstance(values, list):
        return [_placed(value, config) for value in values]
    if isinstance(values, str) and values.startswith(HERE) and isinstance(config, str | os.PathLike):
        return str(Path(config).expanduser().absolute().parent / values.removeprefix(HERE))
    return values


def _load(config: Config) -> DictConfig | ListConfig:
    if config is None or isinstance(config, Mapping):
        for name, value in (config or {}).items():
            # OmegaConf would keep an object's fields and forget its kind.
            if any(map(dataclasses.is_dataclass, value if isinstance(value, list | tuple) else [value])):
                raise OptionError(f"a recipe holds plain values. Pass {name}={value!r} to from_config as a keyword.")
        return OmegaConf.create(dict(config or {}))
    with Path(config).expanduser().open("rb") as file:
        return OmegaConf.load(file)


def _spelled_out(config: DictConfig) -> DictConfig:
    """Expand `rows: pairs` to `rows: {kind: pairs}` and `data: X` to `data: {path: X}`, so overrides can add keys."""
    values: Any = OmegaConf.to_container(config)
    for name, key in (*((name, "kind") for name in KINDS), ("data", "path"), ("model", "name")):
        if isinstance(values.get(name), str | list):
            values[name] = {key: values[name]}
    for stage in values["stages"] if isinstance(values.get("stages"), list) else ():
        for name in KINDS:
            if isinstance(stage, dict) and isinstance(stage.get(name), str):
                stage[name] = {"kind": stage[name]}
    return DictConfig(values)


def _options(values: Options) -> dict[str, Any]:
    """`values`, with rows, objective, layout and a ramped batch size turned into objects."""
    options = {name: _option(name, value) if name in KINDS else value for name, value in values.items()}
    if isinstance(values.get("batch_size"), Mapping):
        options["batch_size"] = _ramp(values["batch_size"], "batch_size.")
    return options


def _stages(given: Sequence[Options]) -> list[Stage]:
    if not isinstance(given, list) or not all(isinstance(stage, Mapping) for stage in given):
        raise OptionError("stages is a list, with lines such as `- {tokens: 2B, seq_len: 128}`.")
    stages = []
    for number, values in enumerate(given):
        check_keys(values, field_names(Stage), f"stages.{number}.")
        try:
            stages.append(Stage(**_options({"tokens": None, **values})))
        except OptionError as error:
            raise OptionError(f"stage {number}: {error}") from None
    return stages


def _ramp(values: Options, prefix: str) -> Ramp:
    check_keys(values, field_names(Ramp), prefix)
    fields: dict[str, Any] = {field: values.get(field) for field in field_names(Ramp)}
    return Ramp(**fields)


def _option(name: str, value: Any) -> Any:
    if value is None:
        return None
    options = dict(value) if isinstance(value, Mapping) else {"kind": value}
    kind = options.pop("kind", next(iter(KINDS[name])))
    check_choice(f"{name}.kind", kind, KINDS[name])
    check_keys(options, ["kind", *field_names(KINDS[name][kind])], f"{name}.")
    if isinstance(options.get("rate"), Mapping):
        options["rate"] = _ramp(options["rate"], f"{name}.rate.")
    return KINDS[name][kind](**options)
