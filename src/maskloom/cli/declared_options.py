"""Gives a command the options that a dataclass declares."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Annotated

from typer import Option

from maskloom.declared import Usage


def options_of(options: type) -> list[inspect.Parameter]:
    parameters = []
    for field in fields(options):
        usage: Usage | None = field.metadata.get("usage")
        if usage is not None:
            flag = f"--{field.name.replace('_', '-')}"
            shown = Option(flag, metavar=usage.metavar, help=usage.help, show_default=bool(field.default))
            annotation = Annotated[usage.typed or field.type, shown]  # type: ignore[valid-type]
            default = None if field.default == () else field.default
            parameters.append(
                inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            )
    return parameters


def add_options(command: Callable[..., None], options: Iterable[inspect.Parameter]) -> None:
    """Put these in place of the command's `**options`, before its own keyword options."""
    own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
    first = [each for each in own if each.kind != each.KEYWORD_ONLY]
    parameters = [*first, *(each.replace(kind=each.KEYWORD_ONLY) for each in options), *own[len(first) :]]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
