"""Checking a recipe's keys."""

import dataclasses
from collections.abc import Iterable

from maskloom.errors import OptionError, suggest
from maskloom.recipe import KINDS


def field_names(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def check_keys(values: Iterable[str], known: Iterable[str], prefix: str) -> None:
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
            if key in field_names(options) and prefix in ("", f"{name}."):
                return f"It needs {name}.kind={kind}." if prefix else f"Did you mean '{name}.{key}'?"
    return None
