"""A loader's saved state: plain values that say which stream, and how far."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from maskloom.errors import StateError
from maskloom.loader.stream import Settings, Stream
from maskloom.rows.windows import STREAM_VERSION

MAX_POSITION = 2**62


def save(stream: Stream, settings: Settings, position: int) -> dict[str, Any]:
    identity = stream.identity(position)
    return {"stream_version": STREAM_VERSION, "position": position, **identity, "settings": _plain(stream, settings)}


def restore(stream: Stream, settings: Settings, state: Mapping[str, Any]) -> int:
    """The saved position, if the state is of this stream."""
    if (
        not isinstance(state, Mapping)
        or not isinstance(state.get("settings"), Mapping)
        or "stream_version" not in state
    ):
        raise StateError("this is not a loader's state. Pass what loader.state_dict() returned.")
    if state["stream_version"] != STREAM_VERSION:
        raise StateError(
            f"this state has stream_version {state['stream_version']!r}, and this maskloom makes version "
            f"{STREAM_VERSION}. Upgrade maskloom."
        )
    position = saved_position(state)
    if differences := list(_differences(state["settings"], _plain(stream, settings))):
        raise StateError(
            f"this state is of another stream of rows: {'; '.join(differences)}. Use the saved settings, or start "
            "the new stream without loading it."
        )
    stream.restore(dict(state))
    return position


def saved_position(state: object) -> int:
    position = state.get("position") if isinstance(state, Mapping) else None
    if isinstance(position, bool) or not isinstance(position, int | np.integer) or not 0 <= position <= MAX_POSITION:
        raise StateError(f"the state's position, {position!r}, is not a whole number of rows. The state is damaged.")
    return int(position)


def check_digest(saved: object, current: str) -> None:
    if saved != current:
        raise StateError(
            f"this state is for other data: its digest is {saved or 'of a Mix'}, and this data's is {current}. "
            "Open the same data, with the same tokenizer and split, or start without loading the state."
        )


def _plain(stream: Stream, settings: Settings) -> dict[str, Any]:
    values = {**asdict(settings), "seq_len": stream.shape.seq_len}
    if settings.rows is not None:
        rows = {
            name: value.item() if isinstance(value, np.generic) else value for name, value in values["rows"].items()
        }
        values["rows"] = {"kind": type(settings.rows).__name__.lower(), **rows}
    return values


def _differences(saved: Mapping[str, Any], current: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    names = ["kind"] if saved.get("kind") != current.get("kind") else dict.fromkeys([*current, *saved])
    for name in names:
        was, now = saved.get(name), current.get(name)
        if isinstance(was, Mapping) and isinstance(now, Mapping):
            yield from _differences(was, now, f"{name}.")
        elif was != now:
            yield f"{prefix}{name} was {was!r} and is now {now!r}"
