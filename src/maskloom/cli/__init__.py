"""The command line: it parses, calls and prints. Commands import their work late, to keep `--help` quick."""

import io
import sys
import warnings
from typing import Any

import typer

from maskloom.cli import bench, build, evaluate, export, plan, show, stats, verify
from maskloom.errors import Error
from maskloom.markup import printable

app = typer.Typer(
    help="Text in, training batches out, for masked and causal language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("build")(build.build)
app.command("merge")(build.merge)
app.command("show")(show.show)
app.command("stats")(stats.stats)
app.command("plan")(plan.plan)
app.command("export")(export.export)
app.command("verify")(verify.verify)
app.command("bench")(bench.bench)
app.command("eval")(evaluate.evaluate)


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
