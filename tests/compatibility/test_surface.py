"""Programs written against a release keep working: every line of surface.txt must stay true.

To add what is new, run `python -m tests.compatibility.test_surface`. It removes nothing: take a line out by hand,
once CHANGELOG.md has its upgrade step.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import typer

import maskloom as ml
from maskloom.cli import app

SURFACE = Path(__file__).with_name("surface.txt")
API = Path(__file__).parents[2] / "docs" / "reference" / "api.md"


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        kind = parameter.kind.description + (f" {place}" if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else "")
        if parameter.name != "self":
            yield f"{name}({parameter.name}) {kind}, " + (
                "required" if parameter.default is parameter.empty else f"= {parameter.default!r}"
            )


def members(name, kind, documented):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in sorted({*fields, *dir(kind)} & documented):
        yield f"{name}.{member}"
        value = getattr(kind, member, None)
        if callable(value) and inspect.isroutine(value) and getattr(value, "__module__", "").startswith("maskloom"):
            yield from parameters(f"{name}.{member}", value)


def surface():
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]*`", API.read_text("utf-8")))))
    for module in (ml, ml.layouts, ml.frameworks, ml.evaluation, ml.hf):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            yield name
            if inspect.isfunction(value):
                yield from parameters(name, value)
            elif inspect.isclass(value) and issubclass(value, BaseException):
                yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
            elif inspect.isclass(value) and module is not ml.hf and value.__module__.startswith("maskloom"):
                if short not in ("Corpus", "Records"):  # these are opened, not constructed
                    yield from parameters(name, value)
                yield from members(name, value, documented - set(vars(ml.layouts.Layout)))
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            default = "required" if option.required else f"= {option.default!r}"
            yield from (f"maskloom {name} {flag} {default}" for flag in option.opts)


def test_nothing_public_has_gone_or_changed():
    today = set(surface())
    given_a_default = {re.sub(r"= .*", "required", line) for line in today}  # every call that worked still does
    assert sorted(set(SURFACE.read_text().splitlines()) - today - given_a_default) == []


def test_everything_public_is_pinned():
    assert sorted(set(surface()) - set(SURFACE.read_text().splitlines())) == []


if __name__ == "__main__":
    known = SURFACE.read_text().splitlines() if SURFACE.exists() else []
    SURFACE.write_text("".join(f"{line}\n" for line in sorted({*known, *surface()})))
