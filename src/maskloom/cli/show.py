"""`maskloom show`: decoded rows, and where each came from."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from maskloom.cli.recipe import ANY_ROWS, Config, Data, Format, Json, Overrides, TokenizerName, open_loader
from maskloom.errors import check_int
from maskloom.markup import printable

if TYPE_CHECKING:
    from maskloom.display import Run
    from maskloom.loader import Loader

_STYLES = {
    "masked": "black on yellow",
    "replaced": "black on magenta",
    "kept": "black on green",
    "special": "dim",
    "note": "cyan",
}
_BRACKETS = {"masked": ("⟦", "⟧"), "replaced": ("⟦", "⟧"), "kept": ("⟨", "⟩")}


def show(
    data: Data = None,
    overrides: Overrides = None,
    position: Annotated[int, typer.Option(help="Of the first row: loader.position before a batch is taken.")] = 0,
    count: Annotated[int, typer.Option("--count", "-n", help="How many rows.")] = 4,
    config: Config = None,
    tokenizer: TokenizerName = None,
    format: Format = None,
    as_json: Json = False,
) -> None:
    """Print decoded rows, with their targets and sources."""
    first, count = check_int("--position", position, 0, 2**62), check_int("--count", count, 1, 1 << 20)
    loader = open_loader(data, config, [*(overrides or ()), ANY_ROWS], tokenizer, format)
    (_print_json if as_json else print_rows)(loader, range(first, first + count))


def print_rows(loader: "Loader", positions: range) -> None:
    """In colour on a terminal; elsewhere, with targets in brackets."""
    import numpy as np
    from rich.console import Console
    from rich.text import Text

    from maskloom.display import Run, row_runs

    console = Console(highlight=False, soft_wrap=True)
    coloured = console.color_system is not None and not console.no_color

    def styled(runs: "Iterable[Run]") -> Text:
        text = Text()
        for run in runs:
            word = printable(run.text).lstrip(" ")
            opening, closing = (
                ("‹", "›") if run.kind == "note" else ("", "") if coloured else _BRACKETS.get(run.kind, ("", ""))
            )
            text.append(" " if run.kind == "note" else run.text[: len(run.text) - len(run.text.lstrip(" "))])
            text.append(opening + word + closing, _STYLES.get(run.kind, "blue" if run.second else ""))
        return text

    if not loader.shape.causal:
        console.print(styled([Run("masked", "masked"), Run(" replaced→by", "replaced"), Run(" kept", "kept")]))
    examples = loader.row_maker.at(np.array(positions))
    for row, sources in enumerate(loader.row_maker.sources(np.array(positions))):
        console.print(Text(f"\nposition {positions[row]}", "bold"))
        for source in sources:
            console.print(Text(f"  {printable(str(source))}", "dim"))
        console.print(styled(row_runs(examples, row, loader.tokenizer)))


def _print_json(loader: "Loader", positions: range) -> None:
    import numpy as np

    from maskloom.examples import IGNORE

    examples, rows = loader.row_maker.at(np.array(positions)), []
    for row, sources in enumerate(loader.row_maker.sources(np.array(positions))):
        length, pair_labels = examples.lengths[row], examples.pair_labels[row]
        inputs = examples.inputs[row, :length]
        rows.append(
            {
                "position": positions[row],
                "sources": [asdict(source) for source in sources],
                "text": loader.tokenizer.decode(inputs) if loader.tokenizer else None,
                "input_ids": inputs.tolist(),
                "labels": examples.labels[row, :length].tolist(),
                "sequence_starts": np.unique(examples.bounds[row])[:-1].tolist(),
                "pair_labels": pair_labels[pair_labels != IGNORE].tolist(),
            }
        )
    print(json.dumps(rows))
