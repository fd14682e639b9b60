"""`maskloom plan`: how long a run of a recipe is."""

import dataclasses
import json
from typing import Annotated

import typer

from maskloom.cli.recipe import Config, Data, Format, Json, Overrides, TokenizerName, open_loader


def plan(
    data: Data = None,
    overrides: Overrides = None,
    num_steps: Annotated[int | None, typer.Option(help="Optimizer steps, counted from now.")] = None,
    num_epochs: Annotated[int | None, typer.Option(help="Epochs, counted from now.")] = None,
    max_steps: Annotated[int | None, typer.Option(help="The step at which the whole run ends.")] = None,
    initial_step: Annotated[int, typer.Option(help="Steps taken so far.")] = 0,
    steps_per_epoch: Annotated[int | None, typer.Option(help="Batches in an epoch, if not all.")] = None,
    grad_accum_steps: Annotated[int, typer.Option(help="Batches in an optimizer step.")] = 1,
    config: Config = None,
    tokenizer: TokenizerName = None,
    format: Format = None,
    as_json: Json = False,
) -> None:
    """Count a run's optimizer steps, epochs, rows and tokens. Give the number of ranks as world_size=N."""
    from maskloom.loader import plan_steps

    loader = open_loader(data, config, overrides, tokenizer, format)
    planned = plan_steps(loader, initial_step, num_steps, max_steps, num_epochs, steps_per_epoch, grad_accum_steps)
    figures = dataclasses.asdict(planned)
    if as_json:
        print(json.dumps(figures))
        return
    step_rows = loader.batch_size * loader.world_size * grad_accum_steps
    print(
        f"a step is {step_rows:,} rows of {loader.seq_len:,} tokens: batch_size {loader.batch_size} × "
        f"world_size {loader.world_size} × grad_accum_steps {grad_accum_steps}"
    )
    notes = {"dropped_batches": " in each epoch", "tokens": ", padding included"}
    for name, figure in figures.items():
        if figure is not None:
            print(f"{name.replace('_', ' '):17}{figure:,}{notes.get(name, '')}")
