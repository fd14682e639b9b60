"""Options that are declared once, as a dataclass's fields. Functions, commands and their help derive from those."""

import inspect
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class Usage:
    """How an option appears on the command line."""

    metavar: str | None
    help: str
    typed: type | None
    """What is typed there, where that is narrower than what Python takes."""


def option(default: Any, metavar: str | None, help: str, typed: type | None = None) -> Any:
    """A field with its help. A flag has no `metavar`."""
    return field(default=default, metadata={"usage": Usage(metavar, help, typed)})


def parameters_of(options: type) -> list[inspect.Parameter]:
    """The fields as keyword parameters, for the signature that `help` shows."""
    kind = inspect.Parameter.KEYWORD_ONLY
    return [inspect.Parameter(each.name, kind, default=each.default, annotation=each.type) for each in fields(options)]
