"""The commands that look at a recipe: `maskloom show`, `stats`, `plan` and `bench`."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maskloom.cli.arguments import ANY_ROWS, Json, RecipeArguments, takes_recipe
from maskloom.cli.scan_command import show_cluster
from maskloom.errors import DataError, OptionError, check_int, check_number, import_extra
from maskloom.markup import printable

if TYPE_CHECKING:
    from maskloom.batch import Examples
    from maskloom.display import StyledText
    from maskloom.loader import Loader
    from maskloom.recipe import Options
    from maskloom.stream.readers import Source


_STYLES = {
    "masked": "black on yellow",
    "replaced": "black on magenta",
    "kept": "black on green",
    "special": "dim",
    "note": "cyan",
}
_BRACKETS = {"masked": ("⟦", "⟧"), "replaced": ("⟦", "⟧"), "kept": ("⟨", "⟩")}


@takes_recipe
def show(
    position: Annotated[
        int, typer.Option(metavar="N", help="The first row to show. A step starts at the loader.position before it.")
    ] = 0,
    count: Annotated[int, typer.Option("--count", "-n", metavar="N", help="How many rows.")] = 4,
    cluster: Annotated[
        int | None, typer.Option(metavar="DOCUMENT", help="Instead of rows, show this document's near-copies.")
    ] = None,
    as_json: Json = False,
    **recipe: Any,
) -> None:
    """Print decoded rows, with their targets and sources."""
    first, count = check_int("--position", position, 0, 2**62), check_int("--count", count, 1, 1 << 20)
    if cluster is not None:
        return show_cluster(RecipeArguments(**recipe).open_data(), cluster, count, as_json)
    loader = RecipeArguments(**recipe).loader(ANY_ROWS)
    (_print_json if as_json else print_rows)(loader, range(first, first + count))


def _rows_at(loader: "Loader", positions: range) -> "Iterator[tuple[int, int | None, Examples, int, list[Source]]]":
    """Each row's position and stage, the Examples that hold it and its number there, and its sources."""
    import numpy as np

    from maskloom.report.source_lines import with_real_lines

    run = loader.run
    run.check_within(positions.start)
    for number, (first, end) in enumerate(pairwise([*run.starts, run.end])):
        own, maker = np.arange(max(first, positions.start), min(end, positions.stop)), run.stages[number].row_maker
        if len(own):
            examples, stage = maker.at(own), None if loader.stage is None else number
            for row, sources in enumerate(maker.sources(own)):
                yield int(own[row]), stage, examples, row, with_real_lines(sources, loader.data)


def print_rows(loader: "Loader", positions: range) -> None:
    """In colour on a terminal; elsewhere, with targets in brackets."""
    from rich.console import Console
    from rich.text import Text

    from maskloom.display import StyledText, styled_row

    console = Console(highlight=False, soft_wrap=True)
    coloured = console.color_system is not None and not console.no_color

    def styled(parts: "Iterable[StyledText]") -> Text:
        text = Text()
        for part in parts:
            word = printable(part.text).lstrip(" ")
            opening, closing = ("", "") if coloured else _BRACKETS.get(part.kind, ("", ""))
            if part.kind == "note":
                opening, closing = "‹", "›"
            text.append(" " if part.kind == "note" else part.text[: len(part.text) - len(part.text.lstrip(" "))])
            text.append(opening + word + closing, _STYLES.get(part.kind, "blue" if part.second else ""))
        return text

    if not (loader.shape.causal or loader.shape.target_len):
        legend = {"masked": "masked", "replaced": " replaced→by", "kept": " kept"}
        console.print(styled(StyledText(text, kind) for kind, text in legend.items()))
    for position, stage, examples, row, sources in _rows_at(loader, positions):
        in_stage = "" if stage is None else f", stage {stage}"
        console.print(Text(f"\nposition {position}{in_stage}", "bold"))
        for source in sources:
            console.print(Text(f"  {printable(str(source))}", "dim"))
        console.print(styled(styled_row(examples, row, loader.tokenizer)))


def _print_json(loader: "Loader", positions: range) -> None:
    import numpy as np

    from maskloom.batch import IGNORE

    rows = []
    for position, stage, examples, row, sources in _rows_at(loader, positions):
        length, pair_labels = examples.lengths[row], examples.pair_labels[row]
        inputs, labels, weights = examples.inputs[row, :length], examples.labels[row], examples.loss_weights
        rows.append(
            {
                "position": position,
                "stage": stage,
                "sources": [asdict(source) for source in sources],
                "text": loader.tokenizer.decode(inputs) if loader.tokenizer else None,
                "input_ids": inputs.tolist(),
                "labels": (labels[labels != IGNORE] if examples.shape.target_len else labels[:length]).tolist(),
                **({} if weights is None else {"loss_weights": weights[row, :length].tolist()}),
                "sequence_starts": np.unique(examples.bounds[row])[:-1].tolist(),
                "pair_labels": pair_labels[pair_labels != IGNORE].tolist(),
            }
        )
    print(json.dumps(rows))


@takes_recipe
def stats(
    as_json: Json = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a report, as one self-contained page.")
    ] = None,
    df: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write how many documents hold each word, as JSON.")
    ] = None,
    stage: Annotated[int, typer.Option(metavar="N", help="The stage to sample, if the recipe has stages.")] = 0,
    **recipe: Any,
) -> None:
    """Measure data under a recipe, and say what looks wrong."""
    from maskloom.corpus import Corpus
    from maskloom.report.findings import findings, summary
    from maskloom.report.page import page
    from maskloom.report.statistics import measure

    if df is not None:
        corpus = RecipeArguments(**recipe).open_data()
        if not isinstance(corpus, Corpus):
            raise OptionError("--df counts documents, so it needs one corpus, not records or a mix.")
        _write(df, json.dumps(corpus.document_frequencies(), ensure_ascii=False, indent=0))
        if not as_json and html is None:
            return
    loader = RecipeArguments(**recipe).loader("shuffle=true", ANY_ROWS)
    starts = (loader.stage_positions or [0, 0])[:-1]
    if check_int("--stage", stage, 0, len(starts) - 1):
        loader.seek(starts[stage])
    statistics = measure(loader)
    if html is not None:
        _write(html, page(loader, statistics))
    if as_json:
        print(json.dumps({**statistics, "findings": findings(statistics)}))
        return
    for name, value in summary(statistics):
        print(printable(f"{name:<25} {value}"))
    _print_run(statistics["stages"], statistics["parts"])
    for finding in findings(statistics):
        print(f"\n! {printable(finding)}")


def _print_run(stages: list[dict[str, Any]], parts: dict[str, Any]) -> None:
    from maskloom.report.run_summary import part_table, stage_table, table_lines

    for table in (stage_table(stages), part_table(parts)):
        if table[1:]:
            print("", *map(printable, table_lines(table)), sep="\n")


def _write(path: Path, text: str) -> None:
    from maskloom.storage.files import atomic_path

    try:
        # A pipe or a device is written to, and a link is followed; neither is replaced.
        with nullcontext(path) if path.exists() and not path.is_file() else atomic_path(path.resolve()) as target:
            target.write_text(text, encoding="utf-8")
    except (OSError, ValueError) as error:
        raise DataError(
            f"{path}: can't be written ({getattr(error, 'strerror', error)}). Choose another file."
        ) from error
    print(f"wrote {printable(str(path))}", file=sys.stderr)


@takes_recipe
def plan(
    num_steps: Annotated[int | None, typer.Option(metavar="N", help="Run so many more optimizer steps.")] = None,
    num_epochs: Annotated[int | None, typer.Option(metavar="N", help="Run so many more epochs.")] = None,
    max_steps: Annotated[int | None, typer.Option(metavar="N", help="The step at which the whole run ends.")] = None,
    initial_step: Annotated[int, typer.Option(metavar="N", help="Steps taken so far.")] = 0,
    steps_per_epoch: Annotated[
        int | None, typer.Option(metavar="N", help="End each epoch after so many batches.")
    ] = None,
    grad_accum_steps: Annotated[int, typer.Option(metavar="N", help="Batches in an optimizer step.")] = 1,
    as_json: Json = False,
    save_counts: Annotated[
        bool, typer.Option("--save-counts", help="Store the counts of rows with the corpus, so that runs start sooner.")
    ] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the code that comes with the recipe's model.")
    ] = False,
    **recipe: Any,
) -> None:
    """Print the run of a recipe that has a model, or count a loader's steps. Give the ranks as world_size=N."""
    from maskloom.corpus.saved_counts import saving_counts
    from maskloom.loader import plan_steps
    from maskloom.report.run_summary import parts_of_run, stages_of

    written = RecipeArguments(**recipe).read()
    if written.keys() & {"model", "train"}:
        if any((num_steps, num_epochs, max_steps, initial_step, steps_per_epoch, grad_accum_steps > 1)):
            raise OptionError(
                "these flags count a loop of your own, and this recipe is for `maskloom train`. Give its options as "
                "keys, such as train.steps=1000 or train.grad_accum_steps=4."
            )
        with saving_counts() if save_counts else nullcontext():
            return _print_outline(written, trust_remote_code, as_json)
    with ExitStack() as stack:
        saved = stack.enter_context(saving_counts()) if save_counts else ()
        loader = RecipeArguments(**recipe).loader()
    if save_counts:
        note = "saved 1 file of counts" if len(saved) == 1 else f"saved {len(saved):,} files of counts"
        print(note if saved else "this data is so small that it needs no saved counts", file=sys.stderr)
        if num_steps is None and max_steps is None and num_epochs is None:
            return
    planned = plan_steps(loader, initial_step, num_steps, max_steps, num_epochs, steps_per_epoch, grad_accum_steps)
    figures = asdict(planned)
    stages, parts = stages_of(loader, grad_accum_steps), parts_of_run(loader, planned.rows)
    if as_json:
        print(json.dumps(figures | {name: found for name, found in (("stages", stages), ("parts", parts)) if found}))
        return
    step_rows = loader.batch_size * loader.world_size * grad_accum_steps
    print(
        f"{'the first' if stages else 'a'} step is {step_rows:,} rows of {loader.seq_len:,} tokens: batch_size "
        f"{loader.batch_size} × world_size {loader.world_size} × grad_accum_steps {grad_accum_steps}"
    )
    notes = {"dropped_batches": " in each epoch", "tokens": ", padding included"}
    for name, figure in figures.items():
        if figure is not None:
            print(f"{name.replace('_', ' '):17}{figure:,}{notes.get(name, '')}")
    _print_run(stages, parts)


def _print_outline(recipe: "Options", trust_remote_code: bool, as_json: bool) -> None:
    from maskloom.training.run_file import read_run

    request = read_run(None, None, recipe, {"trust_remote_code": trust_remote_code})
    import_extra("transformers", "hf")
    from maskloom.training.preview import preview

    figures, lines = preview(request)
    print(json.dumps(figures) if as_json else "\n".join(map(printable, lines)))


@takes_recipe
def bench(
    seconds: Annotated[float, typer.Option(metavar="N", help="How long to measure.")] = 3.0,
    as_json: Json = False,
    **recipe: Any,
) -> None:
    """Measure how fast this recipe's NumPy batches come on this machine."""
    seconds = check_number("--seconds", seconds, 0)
    print_speed(RecipeArguments(**recipe).loader("epoch=null", last="wrap"), seconds, as_json)


def print_speed(loader: "Loader", seconds: float, as_json: bool = False) -> None:
    from maskloom.report.speed import measure_speed

    speed = measure_speed(loader, seconds)
    if as_json:
        print(json.dumps(speed))
        return
    print(
        f"batches of {loader.batch_size} × {loader.seq_len}, {speed['real_token_share']:.1%} real tokens, "
        f"in the {type(loader.layout).__name__} layout\n"
        f"first batch   {speed['first_batch_seconds']:.2f} s\n"
        f"batches       {speed['batches_per_second']:,.0f} a second (±{speed['spread']:.0%})\n"
        f"rows          {speed['rows_per_second']:,.0f} a second\n"
        f"tokens        {speed['tokens_per_second'] / 1e6:,.1f} M a second, "
        f"{speed['tokens_per_cpu_second'] / 1e6:,.1f} M per CPU-second, padding included"
    )
