"""`ml.train`: its arguments and its result. Importing this needs no torch."""

import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from maskloom.declared import parameters_of, show_options
from maskloom.loader.config import Config
from maskloom.training.options import TrainOptions
from maskloom.training.run_file import read_run


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    model: Any
    """With the weights that were kept."""
    loss_before: float | None
    loss_after: float | None
    """The mean loss over the held-out targets, of the starting model and of the kept one. None if there are none."""
    part_losses: dict[str, tuple[float, float]]
    """For each part of a Mix that has held-out documents, and each set of `eval_data`: its loss before and after."""
    leaked_documents: int
    """Held-out documents that mostly occur in the training text, and so were not scored."""
    steps: int
    kept_step: int
    """The step whose model was kept."""
    tokens: int
    """Tokens of text trained on, over all ranks and all restarts. Padding is not counted."""
    is_main_process: bool


def train(
    model: Any,
    data: Any,
    output: str | os.PathLike[str],
    *,
    config: Config = None,
    progress: bool = True,
    **recipe: Any,
) -> TrainingResult:
    """Train a masked, causal or T5 model on `data`, and save it in the folder `output`. See docs/reference/train.md.

    `model` is a hub name, a folder, a model, a config, or a mapping as in a recipe. `data` is text, a corpus, records
    or a Mix. For either, None takes that of the recipe `config`. Other keywords are the Loader's, such as `seq_len`, or
    a build's, such as `text_field`.
    Calling it again goes on from the last checkpoint, on any number of ranks.
    """
    request = read_run(model, data, config, recipe)
    import_module("maskloom.hf")  # if the hf extra is missing, this error says how to install it
    from maskloom.training.setting_up import carry_out

    module, state, kept, is_main_process = carry_out(request, output, progress)
    before = state.before.parts if state.before else {}
    return TrainingResult(
        model=module,
        loss_before=state.before.overall if state.before else None,
        loss_after=kept.overall,
        part_losses={name: (before[name], loss) for name, loss in kept.parts.items() if name in before},
        leaked_documents=state.leaked_documents,
        steps=state.step,
        kept_step=kept.step,
        tokens=state.tokens,
        is_main_process=is_main_process,
    )


show_options(train, parameters_of(TrainOptions), keeps_rest=True)
