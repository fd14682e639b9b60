"""`ml.train`: its arguments and its result. Importing this needs no torch."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any

from maskloom.errors import OptionError
from maskloom.loader.config import loader_arguments, read_config
from maskloom.loader.loader import Loader
from maskloom.text.reading import Reading
from maskloom.training.run_options import RunOptions


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    model: Any
    loss_before: float | None
    loss_after: float | None
    """The mean loss over the held-out targets, before and after training. None if nothing was held out."""
    part_losses: dict[str, tuple[float, float]]
    """For each part of a Mix that has held-out documents: its loss before and after."""
    steps: int
    tokens: int
    """Tokens of text trained on, over all ranks and all restarts. Padding is not counted."""
    is_main_process: bool


def train(
    model: Any,
    data: Any,
    output: str | os.PathLike[str],
    *,
    tokens: int | str | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    warmup_steps: int | None = None,
    grad_accum_steps: int = 1,
    save_every: int | None = None,
    eval_every: int | None = None,
    held_out_tokens: int | str | None = None,
    precision: str = "auto",
    from_scratch: bool = False,
    skip: Any = (),
    report_to: str | Sequence[str] | None = None,
    tokenizer: Any = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    progress: bool = True,
    **recipe: Any,
) -> TrainingResult:
    """Train a masked, causal or T5 model on `data`, and save it in the folder `output`. See docs/reference/train.md.

    `model` is a hub name, a folder, a model or a config. `data` is text, a corpus, records or a Mix; None takes the
    data of the recipe `config`. Other keywords are the Loader's, such as `seq_len`, or say how text is read, such as
    `text_field`. Calling it again goes on from the last checkpoint, on any number of ranks.
    """
    given = dict(locals())
    options = RunOptions(**{field.name: given[field.name] for field in fields(RunOptions)})
    for_text = [*(field.name for field in fields(Reading)), "words", "special_tokens"]
    reading = {name: recipe.pop(name) for name in for_text if name in recipe}
    written = read_config(config, ())
    if data is None and (data := written.get("data")) is None:
        raise OptionError("no data given. Name text, a corpus or record files, or a recipe that has `data`.")
    recipe = loader_arguments(Loader, {**written, **dict.fromkeys(recipe)}, {**recipe, "data": None})
    del recipe["data"]
    import_module("maskloom.hf")  # if the hf extra is missing, this error says how to install it
    from maskloom.training.run import carry_out

    run = carry_out(model, tokenizer, data, output, recipe, reading, options, progress)
    return TrainingResult(
        model=run.bare.eval(),
        loss_before=run.state.loss_before,
        loss_after=run.state.loss_after,
        part_losses=run.state.part_losses,
        steps=run.state.step,
        tokens=run.state.tokens,
        is_main_process=run.accelerator.is_main_process,
    )
