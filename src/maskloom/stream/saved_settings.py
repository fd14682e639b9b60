"""The `settings` of a saved state: the choices that decide its rows, written and read."""

import json
import re
from dataclasses import asdict

import numpy as np

from maskloom.errors import OptionError, StateError, check_choice
from maskloom.recipe import KINDS, STREAM_OPTIONS, Options, Recipe
from maskloom.rows.row_kinds import Rows
from maskloom.stream import upgrade
from maskloom.stream.choices import Choices
from maskloom.stream.mix import Data, Mix, weights_of

WEIGHTS = ""
"""Names an extra part of a Mix: the position at which its weights were set, and their digest."""

_ROW_KEYS = ("pack", "max_per_row", "tail", "across_documents", "frame", "min_tokens", "short_prob", "task")
"""The row options with a key of their own. Other choices are written after `kind`, as JSON."""


def settings_of(recipe: Recipe, length: int | str | None, by: str | None, loaded: Choices) -> Options:
    """A choice is left out only where `upgrade` says what that means, so no default of today bears on a state.

    `length` is `Reader.length`, or None where each stage has its own.
    """
    settings = {name: getattr(recipe, name) for name in STREAM_OPTIONS} | {"seq_len": length}
    mixing = {"by": by} if by else {}
    if recipe.stages is not None:  # each begun stage has its own rows
        later = {name: loaded.later_rows.get(name) for name in upgrade.LATER_STAGES}
        settings["rows"] = json.dumps(later | mixing)
    elif recipe.rows is not None:
        options = _options_of(recipe.rows)
        others = {name: value for name, value in _listed(recipe.rows).items() if name not in _ROW_KEYS} | mixing
        kind = f"{_kind_of(recipe.rows)} {json.dumps(others)}" if others else _kind_of(recipe.rows)
        settings["rows"] = {"kind": kind, **{name: options[name] for name in options if name in _ROW_KEYS}}
    return settings


def choices_in(state: Options, data: Data) -> Choices:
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


def _read_choices(state: Options, data: Data) -> Choices:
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
        by = upgrade.unlisted_by(has_weights, weights_of(data))
    return Choices(order=order, cuts=[_cut(settings["seq_len"], _rows(kind, options))], by=by)


def _cut(length: int | str, rows: Rows) -> Options:
    """A length that is given in tokens of text can't be taken for a `seq_len`, only compared."""
    return {"rows": rows} if isinstance(length, str) else {"rows": rows, "seq_len": length}


def check_settings(state: Options, saved: Choices, recipe: Recipe, length: int | str | None) -> None:
    """Refuse a state whose rows are not this recipe's. Stages compare their own."""
    was = {**saved.order, "seq_len": state["settings"].get("seq_len")}
    now = {name: getattr(recipe, name) for name in saved.order} | {"seq_len": length}
    if recipe.stages is None:
        was |= _described(saved.cuts[0]["rows"] if saved.cuts else None)
        now |= _described(recipe.rows)
    differences = [
        f"{name} was {was[name]!r} and is now {now[name]!r}" for name in now if name in was and was[name] != now[name]
    ]
    if differences:
        raise StateError(
            f"this state is of another stream of rows: {'; '.join(differences)}. Use the saved settings, or start "
            "the new stream without loading it."
        )


def written_rows(rows: Rows) -> str:
    """`rows` as a stage's entry in a state holds them."""
    options = ", ".join(f"{name}={value!r}" for name, value in _listed(rows).items())
    return f"{_kind_of(rows).capitalize()}({options})"


def _read_rows(written: str) -> Rows:
    kind, _, listed = written.lower().removesuffix(")").partition("(")
    options = re.findall(r"(\w+)=([^,]+)", listed.replace("'", '"'))
    return _rows(kind, {name: json.loads(value) for name, value in options})


def _rows(kind: str, options: Options) -> Rows:
    return KINDS["rows"][kind](**{**upgrade.ROWS_BY_KIND[kind], **options})


def _kind_of(rows: Rows) -> str:
    return next(kind for kind, options in KINDS["rows"].items() if isinstance(rows, options))


def _options_of(rows: Rows) -> Options:
    return {name: np.asarray(value).item() for name, value in asdict(rows).items()}


def _listed(rows: Rows) -> Options:
    unlisted = upgrade.ROWS_BY_KIND[_kind_of(rows)]
    return {name: value for name, value in _options_of(rows).items() if (name, value) not in unlisted.items()}


def _described(rows: Rows | None) -> Options:
    options = {"kind": None} if rows is None else {"kind": _kind_of(rows), **_options_of(rows)}
    return {f"rows.{name}": value for name, value in options.items()}
