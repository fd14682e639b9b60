"""Recipes as YAML and `key=value` overrides. The keys are those of the Python classes, read from them."""

import dataclasses
import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from maskloom import formats
from maskloom.corpus.corpus import Corpus
from maskloom.errors import OptionError, check_choice, suggest
from maskloom.objectives import Ramp
from maskloom.recipe import KINDS, Recipe
from maskloom.stream.mix import Mix

Config = str | os.PathLike[str] | Mapping[str, Any] | None


def loader_arguments(loader: type, values: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `loader` for a recipe's plain values. Those `given` win."""
    own = inspect.signature(loader).parameters  # a subclass may take more
    _check_keys(values, dict.fromkeys(["data", *_field_names(Recipe), *own]), "")
    values = {name: value for name, value in values.items() if name not in given}
    for name in KINDS.keys() & values.keys():
        values[name] = _option(name, values[name])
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
        merged = _load(config)
        if (
            not isinstance(merged, DictConfig)
            or None in merged
            or (len(merged) == 1 and " " in str(next(iter(merged))))
        ):
            raise OptionError(f"{where}: a recipe is a mapping, with lines such as `seq_len: 512`.")
        merged = _spelled_out(merged)
        for where in overrides:
            if "=" not in where:
                raise OptionError(f"{where!r} is not an override. Write key=value, as in objective.rate=0.3.")
            merged = OmegaConf.merge(merged, _spelled_out(OmegaConf.from_dotlist([where])))
        return OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)  # type: ignore[return-value]
    except (OSError, UnicodeError, YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise OptionError(f"{where} can't be read as a recipe: {error}") from error


def open_data(spec: Any) -> Any:
    """`spec` is a path, a list of them, a mapping of `ml.open`'s arguments, or `{mix: {name: {path, weight}}}`."""
    opened = {name: _open_part(part) for name, part in data_parts(spec).items()}
    return opened[None][0] if None in opened else Mix({str(name): part for name, part in opened.items()})


class DataPart(NamedTuple):
    key: str
    """Where it stands in the recipe."""
    arguments: dict[str, Any]
    """For `ml.open`."""
    split: Any
    weight: Any


def data_parts(spec: Any) -> dict[str | None, DataPart]:
    """A Mix's parts by name, with their keys checked. Other data is one part, whose name is None."""
    spec = spec if isinstance(spec, Mapping) else {"path": spec}
    if "mix" not in spec:
        return {None: _data_part("data", spec, None)}
    _check_keys(spec, ["mix"], "data.")
    try:
        parts = msgspec.convert(spec["mix"], dict[str, dict[str, Any]])
        weights = {name: part.pop("weight") for name, part in parts.items()}
    except (msgspec.ValidationError, KeyError):
        raise OptionError("data.mix maps each name to its `path` and `weight`.") from None
    return {name: _data_part(f"data.mix.{name}", part, weights[name]) for name, part in parts.items()}


def _data_part(key: str, spec: Mapping[str, Any], weight: Any) -> DataPart:
    _check_keys(spec, [*inspect.signature(formats.open).parameters, "split"], f"{key}.")
    if "path" not in spec:
        raise OptionError(f"{key} needs a `path`.")
    return DataPart(key, {name: value for name, value in spec.items() if name != "split"}, spec.get("split"), weight)


class _SplitKeys(msgspec.Struct, forbid_unknown_fields=True):
    fraction: float | None = None
    tokens: int | str | None = None
    seed: int = 0
    side: Literal["train", "held_out"] = "train"


def _open_part(part: DataPart) -> tuple[Any, Any]:
    data = formats.open(**part.arguments)
    if part.split is None:
        return data, part.weight
    usage = f"{part.key}.split applies to a corpus. Its keys: `fraction` or `tokens`, `seed`, `side` (train, held_out)."
    try:
        splits = msgspec.convert(part.split if isinstance(part.split, list) else [part.split], list[_SplitKeys])
    except msgspec.ValidationError as error:
        raise OptionError(f"{usage} {error}.") from None
    if not isinstance(data, Corpus):
        raise OptionError(usage)
    for split in splits:
        data = data.split(split.fraction, split.seed, tokens=split.tokens)[split.side == "held_out"]
    return data, part.weight


def _load(config: Config) -> Any:
    if config is None or isinstance(config, Mapping):
        for name, value in (config or {}).items():
            if dataclasses.is_dataclass(value):  # OmegaConf would keep its fields and forget its kind
                raise OptionError(f"a recipe holds plain values. Pass {name}={value!r} to from_config as a keyword.")
        return OmegaConf.create(dict(config or {}))
    data = Path(config).expanduser().read_bytes()
    return OmegaConf.create(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))


def _spelled_out(config: Any) -> Any:
    """`rows: pairs` as `rows: {kind: pairs}`, and a path likewise, so that an override adds to it."""
    values: Any = OmegaConf.to_container(config)
    for name, key in (*((name, "kind") for name in KINDS), ("data", "path")):
        if isinstance(values.get(name), str | list):
            values[name] = {key: values[name]}
    return OmegaConf.create(values)


def _option(name: str, value: Any) -> Any:
    if value is None:
        return None
    options = dict(value) if isinstance(value, Mapping) else {"kind": value}
    kind = options.pop("kind", next(iter(KINDS[name])))
    check_choice(f"{name}.kind", kind, KINDS[name])
    _check_keys(options, ["kind", *_field_names(KINDS[name][kind])], f"{name}.")
    if isinstance(options.get("rate"), Mapping):
        _check_keys(options["rate"], _field_names(Ramp), f"{name}.rate.")
        options["rate"] = Ramp(**{field: options["rate"].get(field) for field in _field_names(Ramp)})
    return KINDS[name][kind](**options)


def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _check_keys(values: Mapping[Any, Any], known: Iterable[str], prefix: str) -> None:
    known = list(known)
    for key in values:
        if key not in known:
            raise OptionError(
                f"the recipe has an unknown key, '{prefix}{key}'. {_misplaced(key, prefix) or suggest(key, known)}"
            )


def _misplaced(key: object, prefix: str) -> str | None:
    """A hint for a key that exists, but under another name or kind."""
    for name, kinds in KINDS.items():
        for kind, options in kinds.items():
            if key in _field_names(options) and prefix in ("", f"{name}."):
                return f"It needs {name}.kind={kind}." if prefix else f"Did you mean '{name}.{key}'?"
    return None
