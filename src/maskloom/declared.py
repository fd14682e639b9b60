"""Options that are declared once, as a dataclass's fields. Functions, commands and their help derive from those."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from maskloom.errors import suggest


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


def no_option() -> Any:
    """A field that the package fills in. It starts as None."""
    return field(default=None, metadata={"is_option": False})


def parameters_of(options: type) -> list[inspect.Parameter]:
    """The options as keyword parameters."""
    return [
        inspect.Parameter(each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default, annotation=each.type)
        for each in fields(options)
        if each.metadata.get("is_option", True)
    ]


def names_of(options: type) -> list[str]:
    return [each.name for each in parameters_of(options)]


def check_keywords(function: str, given: Iterable[str], options: type) -> None:
    known = names_of(options)
    for name in given:
        if name not in known:
            raise TypeError(f"{function} got an unexpected keyword argument {name!r}. {suggest(name, known)}")


def show_options(
    function: Callable[..., object], options: Iterable[inspect.Parameter], keeps_rest: bool = False
) -> None:
    """Put these into the signature that `help` and the command line read, in place of its `**options`."""
    own = inspect.signature(function).parameters
    *named, rest = own.values()
    parameters = [*named, *(each for each in options if each.name not in own)]
    function.__signature__ = inspect.Signature([*parameters, rest] if keeps_rest else parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {each.name: each.annotation for each in parameters}
