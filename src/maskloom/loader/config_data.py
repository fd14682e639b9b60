"""A recipe's `data`: opening it, and selecting, splitting and mixing it."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from maskloom import formats
from maskloom.corpus.corpus import Corpus
from maskloom.errors import OptionError
from maskloom.formats.records import Records
from maskloom.loader.config_keys import check_keys
from maskloom.loader.known_data import open_known
from maskloom.recipe import Options
from maskloom.storage.parallel import MOST_THREADS, in_parallel
from maskloom.stream.mix import Data, Mix, untrained, with_corpora
from maskloom.tokenizer import Tokenizer

VIEW_KEYS = ("select", "where", "split", "mix_by")
"""These apply to a corpus, in this order."""


class DataPart(NamedTuple):
    key: str
    """Its key in the recipe, such as `data.mix.wiki`, for error messages."""
    arguments: Options
    """For `ml.open`."""
    views: Options
    weight: float


class _SplitKeys(msgspec.Struct, forbid_unknown_fields=True):
    fraction: float | None = None
    tokens: int | str | None = None
    seed: int = 0
    side: Literal["train", "held_out"] = "train"


class _MixByKeys(msgspec.Struct, forbid_unknown_fields=True):
    column: str
    exponent: float = 1.0


def open_data(spec: Options | str | list[str]) -> Data:
    """`spec` is a path, a list of them, a mapping of `ml.open`'s arguments, or `{mix: {name: {path, weight}}}`."""
    specs = data_parts(spec)
    distinct = {repr(part.arguments): part.arguments for part in specs.values()}  # parts of a corpus share its columns
    opened = dict(zip(distinct, in_parallel(_opened, list(distinct.values()), MOST_THREADS, lazily=True), strict=True))
    parts = {
        name: (apply_views(opened[repr(part.arguments)], part.views, part.key), part.weight)
        for name, part in specs.items()
    }
    if None in parts:
        return parts[None][0]
    other_sides = {name: _training_side(part.views) for name, part in specs.items() if _is_held_out(part.views)}
    training = (apply_views(opened[repr(specs[name].arguments)], views, "data") for name, views in other_sides.items())
    kept = untrained({str(name): parts[name][0] for name in other_sides}, training)
    for name in other_sides:
        if name not in kept:
            raise OptionError(f"{specs[name].key}: other parts train on all that it holds out. Hold out more of it.")
        parts[name] = kept[name], parts[name][1]
    return Mix(
        {str(name): part for name, part in parts.items()}, by=spec.get("by") if isinstance(spec, Mapping) else None
    )


def _opened(arguments: Options) -> Corpus | Records:
    return open_known(**arguments) if "digest" in arguments else formats.open(**arguments)


def trained_side(data: Data, as_trained: Options) -> Data:
    """What a run made of its data, as its saved recipe tells: it held some out, and may have had more words."""
    if as_trained.get("split_tokens") and not isinstance(data, Records):
        data = data.split(tokens=as_trained["split_tokens"])[0]
    if as_trained.get("tokenizer"):
        from maskloom.corpus.respelling import Respeller

        data = with_corpora(data, Respeller(Tokenizer(as_trained["tokenizer"])))
    return data


def _is_held_out(views: Options) -> bool:
    return any(split.get("side") == "held_out" for split in _splits_in(views)[-1:])


def _training_side(views: Options) -> Options:
    """For the views of a held-out side, those of the other side."""
    splits = _splits_in(views)
    return {**views, "split": [*splits[:-1], {**splits[-1], "side": "train"}]}


def _splits_in(views: Options) -> list[Options]:
    splits = views.get("split", [])
    return splits if isinstance(splits, list) else [splits]


def data_parts(spec: Options | str | list[str]) -> dict[str | None, DataPart]:
    """A Mix's parts by name, with their keys checked. Other data is one part, whose name is None."""
    spec = spec if isinstance(spec, Mapping) else {"path": spec}
    if "mix" not in spec:
        return {None: _data_part("data", spec, 1, VIEW_KEYS)}
    check_keys(spec, ["mix", "by"], "data.")
    try:
        parts = msgspec.convert(spec["mix"], dict[str, dict[str, Any]])
        weights = {name: part.pop("weight") for name, part in parts.items()}
    except (msgspec.ValidationError, KeyError):
        raise OptionError(
            "data.mix maps each name to its `path` and `weight`. Put quotes around a name such as no or 2024."
        ) from None
    return {name: _data_part(f"data.mix.{name}", part, weights[name], VIEW_KEYS[:-1]) for name, part in parts.items()}


def _data_part(key: str, spec: Options, weight: float, view_keys: tuple[str, ...]) -> DataPart:
    check_keys(spec, [*inspect.signature(formats.open).parameters, *view_keys, "digest", "build"], f"{key}.")
    if "digest" not in spec and ("path" not in spec or "build" in spec):
        raise OptionError(f"{key} needs a `path`, or else a `digest` as in a run's recipe, which alone takes `build`.")
    arguments = {name: value for name, value in spec.items() if name not in view_keys}
    return DataPart(key, arguments, {name: spec[name] for name in view_keys if spec.get(name) is not None}, weight)


def apply_views(data: Any, views: Options, key: str) -> Any:
    if views and not isinstance(data, Corpus):
        raise OptionError(f"{key}.{next(iter(views))} applies to a corpus, and this is {data!r:.100}. Leave it out.")
    if "select" in views:
        try:
            data = data.select(np.load(views["select"], allow_pickle=False))
        except (OSError, EOFError, TypeError, ValueError) as error:
            raise OptionError(f"{key}.select must name a .npy file of document numbers or booleans: {error}") from None
    if "where" in views:
        data = data.where(_flattened(views["where"]))
    if "split" in views:
        usage = f"{key}.split takes `fraction` or `tokens`, `seed` and `side` (train or held_out)."
        for split in _converted(_splits_in(views), list[_SplitKeys], usage):
            data = data.split(split.fraction, split.seed, tokens=split.tokens)[split.side == "held_out"]
    if "mix_by" in views:
        given = {"column": views["mix_by"]} if isinstance(views["mix_by"], str) else views["mix_by"]
        mix_by = _converted(given, _MixByKeys, f"{key}.mix_by takes a `column` and an `exponent`.")
        data = Mix.from_column(data, mix_by.column, exponent=mix_by.exponent)
    return data


def columns_named(views: Options) -> list[str]:
    """The fields that a build must keep for these views."""
    where, mix_by = _flattened(views.get("where")), views.get("mix_by")
    names = [
        *(where if isinstance(where, Mapping) else ()),
        mix_by.get("column") if isinstance(mix_by, Mapping) else mix_by,
    ]
    return [name for name in names if isinstance(name, str) and name not in ("tokens", "file")]


def _converted(value: Any, kind: Any, usage: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise OptionError(f"{usage} {error}.") from None


def _flattened(conditions: Any) -> Any:
    """Rejoin dotted column names, which an override such as `data.where.meta.quality.min=0.8` splits into dicts."""
    if not isinstance(conditions, Mapping):
        return conditions
    flat: dict[str, Any] = {}
    for name, condition in conditions.items():
        if isinstance(condition, Mapping) and condition and not condition.keys() & {"min", "max", "not"}:
            flat |= {f"{name}.{inner}": value for inner, value in _flattened(condition).items()}
        else:
            flat[name] = condition
    return flat
