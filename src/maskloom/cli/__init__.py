"""The command line: it parses, calls and prints. Commands import their work late, to keep `--help` quick."""

import io
import sys
import warnings
from typing import Any

import typer

from maskloom.cli import build_commands, eval_command, file_commands, recipe_commands, train_command
from maskloom.errors import Error
from maskloom.markup import printable

app = typer.Typer(
    help="Text in, training batches out, for masked and causal language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("train")(train_command.train)
app.command("build")(build_commands.build)
app.command("merge")(build_commands.merge)
app.command("show")(recipe_commands.show)
app.command("stats")(recipe_commands.stats)
app.command("plan")(recipe_commands.plan)
app.command("export")(file_commands.export)
app.command("verify")(file_commands.verify)
app.command("bench")(recipe_commands.bench)
app.command("eval")(eval_command.evaluate)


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
