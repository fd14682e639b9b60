"""The command line: it parses, calls and prints. Commands import their work late, to keep `--help` quick."""

import io
import sys
import warnings
from typing import Annotated, Any

import typer

from maskloom.__about__ import __version__
from maskloom.cli import (
    build_commands,
    compare_command,
    eval_command,
    file_commands,
    recipe_commands,
    scan_command,
    train_command,
)
from maskloom.cli.help import Command, RecipeCommand
from maskloom.errors import Error
from maskloom.markup import printable

app = typer.Typer(
    help="Pretrain language models on your own text. Start with `maskloom train --help`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_TRAINING_KEYS = "Training has its own defaults for the size, the rows and the objective, to suit the model."
app.command("train", cls=RecipeCommand, epilog=_TRAINING_KEYS)(train_command.train)
app.command("compare", cls=Command)(compare_command.compare)
app.command("build", cls=Command)(build_commands.build)
app.command("merge", cls=Command)(build_commands.merge)
app.command("scan", cls=Command)(scan_command.scan)
app.command("show", cls=RecipeCommand)(recipe_commands.show)
app.command("stats", cls=RecipeCommand)(recipe_commands.stats)
app.command("plan", cls=RecipeCommand)(recipe_commands.plan)
app.command("export", cls=RecipeCommand)(file_commands.export)
app.command("verify", cls=Command)(file_commands.verify)
app.command("bench", cls=RecipeCommand)(recipe_commands.bench)
app.command("eval", cls=Command)(eval_command.evaluate)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"maskloom {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"warning: {printable(str(message), keep_lines=True)}", file=sys.stderr)


def main() -> None:
    warnings.showwarning = _show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack the data's characters
    try:
        app(prog_name="maskloom")
    except Error as error:
        sys.exit(f"error: {printable(str(error), keep_lines=True)}")
