"""Gives a command the options that a dataclass declares."""

import inspect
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
            if field.type == bool | None:  # its default is neither
                flag += f"/--no-{flag[2:]}"
            shown = Option(flag, metavar=usage.metavar, help=usage.help, show_default=bool(field.default))
            annotation = Annotated[usage.typed or field.type, shown]  # type: ignore[valid-type]
            default = None if field.default == () else field.default
            parameters.append(
                inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            )
    return parameters
