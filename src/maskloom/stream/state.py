"""A loader's saved state: plain values that say which stream of rows, and how far.

Its keys never depend on the data or on options added after the first release. Some checkpointers flatten a state and
load only the keys that the receiving loader has, so a key that came and went would be missed or refused.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, asdict, fields
from typing import Any, Protocol

import numpy as np

from maskloom.errors import StateError
from maskloom.recipe import STREAM_OPTIONS, Recipe
from maskloom.rows.windows import STREAM_VERSION
from maskloom.stream.stream import MAX_POSITION

_ROW_KEYS = ("pack", "max_per_row", "tail", "across_documents", "frame", "min_tokens", "short_prob", "task")
"""The row options with a key of their own. Any other is written after `kind`, and only where it is not the default."""


class Resumable(Protocol):
    """A stream, or a run of stages."""

    def identity(self, position: int) -> dict[str, Any]: ...

    def resumed(self, state: dict[str, Any]) -> Any: ...


def save(stream: Resumable, recipe: Recipe, length: int | str | None, position: int) -> dict[str, Any]:
    """The state to save. `length` is `Reader.length`, or None where each stage has its own."""
    settings = _settings(recipe, length)
    if (rows := settings["rows"]) is not None:
        defaults, later = _defaults(recipe.rows), [name for name in rows if name not in ("kind", *_ROW_KEYS)]
        changed = {name: value for name in later if (value := rows.pop(name)) != defaults.get(name)}
        rows["kind"] += f" {json.dumps(changed)}" if changed else ""
    return {"stream_version": STREAM_VERSION, "position": position, **stream.identity(position), "settings": settings}


def restore(stream: Resumable, recipe: Recipe, length: int | str | None, state: Mapping[str, Any]) -> tuple[Any, int]:
    """The stream that goes on from a state, and its position. A state of another stream is a StateError."""
    if not (isinstance(state, Mapping) and isinstance(state.get("settings"), Mapping) and "stream_version" in state):
        raise StateError("this is not a loader's state. Pass what loader.state_dict() returned.")
    if state["stream_version"] != STREAM_VERSION:
        raise StateError(
            f"this state has stream_version {state['stream_version']!r}, and this maskloom makes version "
            f"{STREAM_VERSION}. Upgrade maskloom."
        )
    position = checked_position(state.get("position"))
    if ("stages" in state) != (recipe.stages is not None):
        raise StateError(
            f"this state is of a loader {'with' if 'stages' in state else 'without'} stages, and this one is not. "
            "Their rows come in other orders, so use the saved recipe, or start without loading the state."
        )
    if differences := list(_differences(_with_defaults(state["settings"], recipe), _settings(recipe, length))):
        raise StateError(
            f"this state is of another stream of rows: {'; '.join(differences)}. Use the saved settings, or start "
            "the new stream without loading it."
        )
    return stream.resumed({**state, "position": position}), position


def checked_position(position: object) -> int:
    if isinstance(position, bool) or not isinstance(position, int | np.integer) or not 0 <= position <= MAX_POSITION:
        raise StateError(f"the state's position, {position!r}, is not a whole number of rows. The state is damaged.")
    return int(position)


def _settings(recipe: Recipe, length: int | str | None) -> dict[str, Any]:
    settings = {name: getattr(recipe, name) for name in STREAM_OPTIONS} | {"seq_len": length}
    if recipe.stages is not None:  # each begun stage has its own
        return settings | {"rows": None}
    if recipe.rows is not None:
        rows = {name: _plain(value) for name, value in asdict(recipe.rows).items()}
        settings["rows"] = {"kind": type(recipe.rows).__name__.lower(), **rows}
    return settings


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _defaults(options: Any) -> dict[str, Any]:
    return {field.name: field.default for field in fields(options) if field.default is not MISSING}


def _with_defaults(saved: Mapping[str, Any], recipe: Recipe) -> dict[str, Any]:
    """An option that a state does not list is at its default, since the release that saved it had no other value."""
    settings = {**{name: _defaults(recipe)[name] for name in STREAM_OPTIONS}, **saved}
    if isinstance(rows := settings["rows"], Mapping) and recipe.rows is not None:
        kind, _, later = str(rows.get("kind")).partition(" ")
        try:
            settings["rows"] = {**_defaults(recipe.rows), **rows, **json.loads(later or "{}"), "kind": kind}
        except (ValueError, TypeError, RecursionError):
            raise StateError(f"the state's kind of rows, {rows['kind']!r:.100}, is damaged.") from None
    return settings


def _differences(saved: Mapping[str, Any], current: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    names = ["kind"] if saved.get("kind") != current.get("kind") else dict.fromkeys([*current, *saved])
    for name in names:
        was, now = saved.get(name), current.get(name)
        if isinstance(was, Mapping) and isinstance(now, Mapping):
            yield from _differences(was, now, f"{name}.")
        elif was != now:
            yield f"{prefix}{name} was {was!r} and is now {now!r}"
