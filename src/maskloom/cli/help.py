"""What `--help` prints."""

import inspect
from collections.abc import Container, Iterator
from dataclasses import MISSING, fields
from typing import Any

from typer.core import TyperCommand


def recipe_keys() -> Iterator[tuple[str, str]]:
    """Groups of keys, with their defaults, as the classes declare them."""
    from maskloom import formats
    from maskloom.loader.config_data import VIEW_KEYS
    from maskloom.recipe import KINDS, Recipe

    yield "loader", f"{_keys('', Recipe, KINDS)} stages.0.tokens (and so on, after a --config)"
    for name in ("rows", "objective"):
        for kind, options in KINDS[name].items():
            yield f"{name}={kind}", f"{name}.kind={kind} {_keys(f'{name}.', options, {})}"
    yield "layout", f"layout={', '.join(KINDS['layout'])}"
    yield "model", "for train and plan: model.name or model.type, and keys of its config, such as model.hidden_size"
    yield "train", "for train and plan: the options of `maskloom train`, such as train.learning_rate"
    opening = list(inspect.signature(formats.open).parameters)
    yield "data", " ".join(f"data.{key}" for key in (*opening, *VIEW_KEYS, "mix", "by"))


def _keys(prefix: str, options: type, left_out: Container[str]) -> str:
    keys = []
    for field in fields(options):
        default = "" if field.default in (None, MISSING) else f"={str(field.default).lower()}"
        if field.name not in left_out:
            keys.append(f"{prefix}{field.name}{default}")
    return " ".join(keys)


class Command(TyperCommand):
    """Shows each argument as its metavar. Typer 0.30 would add brackets and a Python type."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(each.metavar) for each in self.params if each.param_type_name == "argument")]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters: list[Any] = self.get_params(ctx)
        arguments = [each for each in parameters if each.param_type_name == "argument"]
        with formatter.section("Arguments"):
            # Typer before 0.26 loses an argument's help under Click 8.5.
            formatter.write_dl([(each.metavar, each.help or "") for each in arguments])
        with formatter.section("Options"):
            formatter.write_dl([each.get_help_record(ctx) for each in parameters if each.param_type_name == "option"])


class RecipeCommand(Command):
    """Lists the recipe's keys too. They are imported only now, so that other help stays quick."""

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Recipe keys, as KEY=VALUE or in a --config file. The first kinds are the defaults"):
            formatter.write_dl(list(recipe_keys()))
        super().format_epilog(ctx, formatter)
