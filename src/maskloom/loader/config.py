"""Recipes as YAML and `key=value` overrides. The keys are those of the Python classes, read from them."""

import dataclasses
import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from maskloom.errors import OptionError, check_choice
from maskloom.loader.config_data import open_data
from maskloom.loader.config_keys import check_keys, field_names
from maskloom.objectives import Ramp
from maskloom.recipe import KINDS, Options, Recipe, Stage

Config = str | os.PathLike[str] | Options | None

HERE = "<here>/"


def loader_arguments(loader: type, values: Options, given: Options) -> dict[str, Any]:
    """The arguments of `loader` for a recipe's plain values. Those `given` win."""
    own = inspect.signature(loader).parameters  # a subclass may take more
    check_keys(values, dict.fromkeys(["data", *field_names(Recipe), *own]), "")
    values = _options({name: value for name, value in values.items() if name not in given})
    if values.get("stages") is not None:
        values["stages"] = _stages(values["stages"])
    if "data" not in given:
        if values.get("data") is None:
            raise OptionError("the recipe names no data. Add `data: PATH` to it, or pass data=.")
        values["data"] = open_data(values["data"])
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
            if where.startswith("stages."):  # only this way can reach into a list
                merged.merge_with_dotlist([where])
            else:
                merged.merge_with(_spelled_out(OmegaConf.from_dotlist([where])))
        values: dict[str, Any] = _placed(OmegaConf.to_container(merged, resolve=True, throw_on_missing=True), config)
        return values
    except (OSError, UnicodeError, YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise OptionError(f"{where} can't be read as a recipe: {error}") from error


def _placed(values: Any, config: Config) -> Any:
    """The values, with each path that starts in HERE led to the file's own folder."""
    if isinstance(values, dict):
        return {name: _placed(value, config) for name, value in values.items()}
    if isinstance(values, list):
        return [_placed(value, config) for value in values]
    if isinstance(values, str) and values.startswith(HERE) and isinstance(config, str | os.PathLike):
        return str(Path(config).expanduser().parent / values.removeprefix(HERE))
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
    for name, key in (*((name, "kind") for name in KINDS), ("data", "path")):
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
