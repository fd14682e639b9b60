"""A loader's saved state: plain values that say which stream of rows, and how far.

Its keys never depend on the data or on options added after the first release. Some checkpointers flatten a state and
load only the keys that the receiving loader has, so a key that came and went would be missed or refused.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, Protocol

import numpy as np

from maskloom.errors import OptionError, StateError, check_choice
from maskloom.recipe import KINDS, STREAM_OPTIONS, Recipe
from maskloom.rows.row_kinds import Rows
from maskloom.rows.windows import STREAM_VERSION
from maskloom.stream import upgrade
from maskloom.stream.choices import Choices, Data
from maskloom.stream.mix import Mix
from maskloom.stream.stream import MAX_POSITION

WEIGHTS = ""
"""Names an extra part, saved if a Mix has no quotas: the position at which its weights were set, and their digest."""

_ROW_KEYS = ("pack", "max_per_row", "tail", "across_documents", "frame", "min_tokens", "short_prob", "task")
"""The row options with a key of their own. Other choices are written after `kind`, as JSON."""


class Resumable(Protocol):
    """A stream, or a run of stages."""

    def identity(self, position: int) -> dict[str, Any]: ...

    def resumed(self, state: dict[str, Any]) -> Any: ...


def settings_of(data: Data, recipe: Recipe, length: int | str | None, loaded: Choices) -> dict[str, Any]:
    """A state's `settings`. `length` is `Reader.length`, or None where each stage has its own.

    A choice is left out only where `upgrade` says what that means, so no default of today bears on a state.
    """
    settings = {name: getattr(recipe, name) for name in STREAM_OPTIONS} | {"seq_len": length}
    mixing = {"by": data.by} if isinstance(data, Mix) and data.quotas is None else {}
    if recipe.stages is not None:  # each begun stage has its own rows
        later = {name: loaded.later_rows.get(name) for name in upgrade.LATER_STAGES}
        settings["rows"] = json.dumps(later | mixing)
    elif recipe.rows is not None:
        options = _options_of(recipe.rows)
        others = {name: value for name, value in _listed(recipe.rows).items() if name not in _ROW_KEYS} | mixing
        kind = f"{_kind_of(recipe.rows)} {json.dumps(others)}" if others else _kind_of(recipe.rows)
        settings["rows"] = {"kind": kind, **{name: options[name] for name in options if name in _ROW_KEYS}}
    return settings


def save(stream: Resumable, settings: dict[str, Any], position: int) -> dict[str, Any]:
    return {"stream_version": STREAM_VERSION, "position": position, **stream.identity(position), "settings": settings}


def checked(state: Mapping[str, Any], has_stages: bool) -> dict[str, Any]:
    """The state in today's form. What is not a state of this kind of loader is a StateError."""
    if not (isinstance(state, Mapping) and isinstance(state.get("settings"), Mapping) and "stream_version" in state):
        raise StateError("this is not a loader's state. Pass what loader.state_dict() returned.")
    if state["stream_version"] != STREAM_VERSION:
        raise StateError(
            f"this state has stream_version {state['stream_version']!r}, and this maskloom makes version "
            f"{STREAM_VERSION}. Upgrade maskloom."
        )
    position = checked_position(state.get("position"))
    if ("stages" in state) != has_stages:
        raise StateError(
            f"this state is of a loader {'with' if 'stages' in state else 'without'} stages, and this one is not. "
            "Their rows come in other orders, so use the saved recipe, or start without loading the state."
        )
    return upgrade.upgraded({**state, "position": position})


def choices_in(state: Mapping[str, Any], data: Data) -> Choices:
    """The choices that a `checked` state records."""
    try:
        choices = _read_choices(state, data)
        check_choice("by", choices.by or "rows", ("rows", "tokens"))
        Recipe(**choices.order)
        Rows(**choices.later_rows)
    except (OptionError, TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise StateError(
            f"the state's settings are damaged, or are those of a later maskloom ({error!s:.200}). "
            "Load an earlier state, or upgrade maskloom."
        ) from None
    return choices


def _read_choices(state: Mapping[str, Any], data: Data) -> Choices:
    settings = state["settings"]
    order = {name: settings[name] for name in upgrade.SETTINGS}
    if "stages" in state:
        later = {"by": upgrade.MIX_BY, **upgrade.LATER_STAGES, **json.loads(settings["rows"] or "{}")}
        by, stages = later.pop("by"), map(json.loads, state["stages"])
        cuts = [_cut(stage["seq_len"], _read_rows(stage["rows"])) for stage in stages]
        return Choices(order=order, cuts=cuts, later_rows=later, by=by)
    if settings["rows"] is None:  # records
        return Choices(order=order)
    options = dict(settings["rows"])
    kind, _, others = options.pop("kind").partition(" ")
    options |= json.loads(others or "{}")
    by = options.pop("by", None)
    if by is None and isinstance(data, Mix):
        has_weights = any(part[0] == WEIGHTS for part in state.get("parts", ()))
        by = upgrade.unlisted_by(has_weights, data.by_default("rows").quotas is not None)
    return Choices(order=order, cuts=[_cut(settings["seq_len"], _rows(kind, options))], by=by)


def _cut(length: int | str, rows: Rows) -> dict[str, Any]:
    """A length that is given in tokens of text can't be taken for a `seq_len`, only compared."""
    return {"rows": rows} if isinstance(length, str) else {"rows": rows, "seq_len": length}


def check_settings(state: Mapping[str, Any], saved: Choices, recipe: Recipe, length: int | str | None) -> None:
    """Refuse a state whose rows are not this recipe's. Stages compare their own."""
    was = {**saved.order, "seq_len": state["settings"].get("seq_len")}
    now = {name: getattr(recipe, name) for name in saved.order} | {"seq_len": length}
    if recipe.stages is None:
        was["rows"], now["rows"] = _described(saved.cuts[0]["rows"] if saved.cuts else None), _described(recipe.rows)
    if differences := list(_differences(was, now)):
        raise StateError(
            f"this state is of another stream of rows: {'; '.join(differences)}. Use the saved settings, or start "
            "the new stream without loading it."
        )


def checked_position(position: object) -> int:
    if isinstance(position, bool) or not isinstance(position, int | np.integer) or not 0 <= position <= MAX_POSITION:
        raise StateError(f"the state's position, {position!r}, is not a whole number of rows. The state is damaged.")
    return int(position)


def written_rows(rows: Rows) -> str:
    """`rows` as a stage's entry in a state holds them."""
    options = ", ".join(f"{name}={value!r}" for name, value in _listed(rows).items())
    return f"{_kind_of(rows).capitalize()}({options})"


def _read_rows(written: str) -> Rows:
    kind, _, listed = written.lower().removesuffix(")").partition("(")
    options = re.findall(r"(\w+)=([^,]+)", listed.replace("'", '"'))
    return _rows(kind, {name: json.loads(value) for name, value in options})


def _rows(kind: str, options: Mapping[str, Any]) -> Rows:
    rows: Rows = KINDS["rows"][kind](**{**upgrade.ROWS_BY_KIND[kind], **options})
    return rows


def _kind_of(rows: Rows) -> str:
    return next(kind for kind, options in KINDS["rows"].items() if isinstance(rows, options))


def _options_of(rows: Rows) -> dict[str, Any]:
    return {name: np.asarray(value).item() for name, value in asdict(rows).items()}


def _listed(rows: Rows) -> dict[str, Any]:
    unlisted = upgrade.ROWS_BY_KIND[_kind_of(rows)]
    return {name: value for name, value in _options_of(rows).items() if (name, value) not in unlisted.items()}


def _described(rows: Rows | None) -> dict[str, Any] | None:
    return None if rows is None else {"kind": _kind_of(rows), **_options_of(rows)}


def _differences(saved: Mapping[str, Any], current: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    names = ["kind"] if saved.get("kind") != current.get("kind") else dict.fromkeys([*current, *saved])
    for name in names:
        was, now = saved.get(name), current.get(name)
        if isinstance(was, Mapping) and isinstance(now, Mapping):
            yield from _differences(was, now, f"{name}.")
        elif was != now:
            yield f"{prefix}{name} was {was!r} and is now {now!r}"
