"""A loader's saved state: plain values that say which stream of rows, and how far.

Its keys never depend on the data's content, or on options that came later. Some checkpointers flatten a state and load
only the keys that the receiving loader has, so a key that came and went would be missed or refused.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from maskloom.errors import StateError
from maskloom.recipe import Options, Recipe
from maskloom.rows.windows import STREAM_VERSION
from maskloom.stream import saved_settings, upgrade
from maskloom.stream.mix import Mix, weights_of
from maskloom.stream.run import PlannedStage, Run, SavedPart
from maskloom.stream.saved_settings import WEIGHTS
from maskloom.stream.stream import MAX_POSITION, Stream

State = dict[str, Any]

_ONLY_LATER = "Only later stages may change. To go on longer, add a stage; to end one early, seek to the next."


def save(run: Run, position: int) -> State:
    data, recipe = run.data, run.recipe
    stream = run.stages[0].stream
    by = data.by if isinstance(data, Mix) else None
    state: State = {"stream_version": STREAM_VERSION, "position": position}
    if recipe.stages is not None:
        # Each is a string, because checkpointers flatten lists of dicts and then need the same keys.
        state["stages"] = [json.dumps(_identity(stage)) for stage in run.stages if stage.stream.start < position]
        state["tokenizer"] = stream.reader.identity(0)["tokenizer"]
    elif isinstance(data, Mix):
        state["parts"] = _part_lists(stream, position, run.absent)
        by = by if stream.weights_digest else None
    else:
        state |= stream.reader.identity(0)
    return state | {"settings": saved_settings.settings_of(recipe, _length(run), by, run.loaded)}


def checked(state: Options, recipe: Recipe) -> State:
    """The state in today's form. What is not a state of this kind of loader is a StateError."""
    if not (isinstance(state, Mapping) and isinstance(state.get("settings"), Mapping) and "stream_version" in state):
        raise StateError("this is not a loader's state. Pass what loader.state_dict() returned.")
    if state["stream_version"] != STREAM_VERSION:
        raise StateError(
            f"this state has stream_version {state['stream_version']!r}, and this maskloom makes version "
            f"{STREAM_VERSION}. Upgrade maskloom."
        )
    position = _checked_position(state.get("position"))
    if ("stages" in state) != (recipe.stages is not None):
        raise StateError(
            f"this state is of a loader {'with' if 'stages' in state else 'without'} stages, and this one is not. "
            "Their rows come in other orders, so use the saved recipe, or start without loading the state."
        )
    return upgrade.upgraded({**state, "position": position})


def resumed(fresh: Run, state: State) -> Run:
    """What goes on from a `checked` state, whose choices `fresh` has. A state of other rows is a StateError."""
    saved_settings.check_settings(state, fresh.loaded, fresh.recipe, _length(fresh))
    first = fresh.stages[0]
    if "stages" in state:
        _check_stages(fresh, state)
    elif isinstance(fresh.data, Mix):
        stream, absent = _resumed_mix(first.stream, fresh.data, state)
        return replace(fresh, stages=[first.on(stream)], absent=absent)
    else:
        _check_identity(state, first.stream.reader.identity(0))
    return fresh


def _length(run: Run) -> int | str | None:
    return run.stages[0].stream.reader.length if run.repeats else None


def _check_identity(saved: Options, own: Options) -> None:
    if saved.get("data") != own.get("data"):
        raise StateError(
            f"this state is for other data: its digest is {saved.get('data') or 'of a Mix'}, and this data's is "
            f"{own.get('data')}. Open the same data, with the same tokenizer, selection and split, or start without "
            "loading the state."
        )
    if saved.get("tokenizer") != own.get("tokenizer"):  # special tokens decide where rows are cut
        raise StateError("this state was saved with another tokenizer or other special tokens. Give the same ones.")


def _checked_position(position: object) -> int:
    if isinstance(position, bool) or not isinstance(position, int | np.integer) or not 0 <= position <= MAX_POSITION:
        raise StateError(f"the state's position, {position!r}, is not a whole number of rows. The state is damaged.")
    return int(position)


def _identity(stage: PlannedStage) -> dict[str, int | str]:
    """All that decides a stage's rows, given the stages before it."""
    assert stage.recipe.stages is not None and stage.recipe.rows is not None
    return {
        "tokens": stage.recipe.stages[0].tokens,
        "seq_len": stage.stream.reader.length,
        "rows": saved_settings.written_rows(stage.recipe.rows),
        **stage.digests,
    }


def _check_stages(run: Run, state: State) -> None:
    for number, saved in enumerate(map(json.loads, state["stages"])):
        if number == len(run.stages):
            raise StateError(f"stage {number} has begun, and is now missing. {_ONLY_LATER}")
        stage = run.stages[number]
        changes = [
            f"its {name} changed" if name in stage.digests else f"its {name} was {saved.get(name)} and is now {value}"
            for name, value in _identity(stage).items()
            if saved.get(name) != value
        ]
        if changes:
            raise StateError(f"stage {number} has begun, but {'; '.join(changes)}. {_ONLY_LATER}")
    _check_identity(state, {"tokenizer": run.stages[0].stream.reader.identity(0)["tokenizer"]})
    if state["position"] > [*run.starts, run.end][len(state["stages"])]:
        raise StateError("the state's position is past the stages that it lists, so the state is damaged.")


def _part_lists(stream: Stream, position: int, absent: Mapping[str, SavedPart]) -> list[list[int | str | None]]:
    parts = dict(absent)
    for part, drawn in enumerate(stream.drawn(position).tolist()):
        own = stream.reader.identity(part)
        parts[stream.reader.names[part]] = SavedPart(
            drawn, own["data"], own.get("tokenizer"), stream.window_blocks.get(part)
        )
    if stream.weights_digest:
        parts[WEIGHTS] = SavedPart(stream.origin, stream.weights_digest, None)
    return [[name, *(part if part.window else part[:-1])] for name, part in parts.items()]


def _resumed_mix(stream: Stream, mix: Mix, state: State) -> tuple[Stream, dict[str, SavedPart]]:
    """The stream in which each part goes on from its saved position, and the saved parts that the Mix lacks."""
    try:
        saved = {str(name): SavedPart(*values) for name, *values in state.get("parts") or ()}
    except (TypeError, ValueError):
        raise StateError("the state's list of Mix parts is damaged. Load an earlier state.") from None
    weights, reader, position = saved.pop(WEIGHTS, None), stream.reader, state["position"]
    if not saved.keys() & mix.parts.keys():
        had = f"the parts {sorted(saved)!r:.300}" if saved else "data that is not a Mix"
        raise StateError(
            f"this state is for {had}, but this Mix has {reader.names!r:.300}. Keep the names of its parts."
        )
    if weights is None and mix.by == upgrade.MIX_BY:
        stream = upgrade.mix_by_rows(stream, weights_of(mix))
    windows, positions = dict(stream.window_blocks), np.zeros(len(mix.parts), np.int64)
    for part, name in enumerate(reader.names):
        if name in saved:
            with reader.naming(part):
                positions[part] = _checked_position(saved[name].position)
                # Another window would be another order, in which some of the epoch's rows came again.
                if saved[name].window:
                    windows[part] = _checked_position(saved[name].window)
                elif positions[part]:
                    windows.pop(part, None)
                _check_identity(saved[name]._asdict(), reader.identity(part))
    origin = 0
    if stream.weights_digest:
        is_same = weights is not None and weights.data == stream.weights_digest
        origin = min(position, _checked_position(weights.position)) if weights and is_same else position
    offsets = positions - stream.interleaver.drawn(position - origin)
    known_from = position if offsets.any() and not origin else origin
    stream = replace(stream, window_blocks=windows, origin=origin, offsets=offsets, known_from=known_from)
    return stream, {name: part for name, part in saved.items() if name not in mix.parts}
