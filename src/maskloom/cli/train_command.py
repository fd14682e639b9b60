"""`maskloom train`."""

import glob
import os
import re
import shlex
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from maskloom.building.account import counted
from maskloom.building.settings import TextSettings
from maskloom.cli.arguments import BatchSize, Config, SeqLen, is_override, with_sizes
from maskloom.cli.build_commands import TypedPath, log_to_terminal, named_paths
from maskloom.cli.declared_options import options_of
from maskloom.declared import show_options
from maskloom.errors import import_extra
from maskloom.markup import printable
from maskloom.training.options import TrainOptions

if TYPE_CHECKING:
    from maskloom.training.train import TrainingResult

_FOR_TEXT = options_of(TextSettings)


def train(
    context: Context,
    output: Annotated[
        str, Option("--output", "-o", metavar="DIR", help="The folder for checkpoints and the trained model.")
    ],
    model: Annotated[
        str | None,
        Argument(metavar="[MODEL]", help="A masked, causal or T5 model: a hub name or a folder. Or the recipe's."),
    ] = None,
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[DATA]... [KEY=VALUE]...",
            help="Text files or folders, a corpus, or records. Then any recipe keys.",
        ),
    ] = None,
    seq_len: SeqLen = None,
    batch_size: BatchSize = None,
    config: Config = None,
    *,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
    **options: Any,
) -> None:
    """Train a model on text, a corpus or records. Rerun it to resume."""
    from maskloom.loader.config import read_config, with_paths
    from maskloom.training.train import train as run

    import_extra("transformers", "hf").logging.disable_progress_bar()
    if not quiet:
        log_to_terminal()
    typed = {name for name in options if context.get_parameter_source(name).name != "DEFAULT"}  # type: ignore[union-attr]
    options = {name: options[name] for name in typed}
    if "eval_data" in options:
        options["eval_data"] = named_paths(options["eval_data"], "eval")
    words = [*([] if model is None else [model]), *(arguments or ())]
    recipe = read_config(config, with_sizes(list(filter(is_override, words)), seq_len, batch_size))
    names = [word for word in words if not is_override(word)]
    model = names.pop(0) if names and (not recipe.get("model") or _is_a_model(names[0])) else None
    data: Any = list(map(TypedPath, names)) or None
    if data and isinstance(recipe.get("data"), dict):
        data = with_paths(recipe["data"], data)
    result = run(model, data, output, config=recipe, progress=not quiet, **options)
    if result.is_main_process:
        print(printable("\n".join(_summary(result, output)), keep_lines=True))


show_options(train, [*options_of(TrainOptions), *_FOR_TEXT])


def _is_a_model(word: str) -> bool:
    """Where the recipe names a model, the first word may be another, or the data."""
    path = os.path.expanduser(word)
    if os.path.lexists(path):
        return any(os.path.exists(os.path.join(path, name)) for name in ("config.json", "adapter_config.json"))
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", word)) and not glob.glob(f"{word}.idx")


def _summary(result: "TrainingResult", output: str) -> list[str]:
    lines = [f"{counted(result.steps, 'step')}, {result.tokens:,} tokens"]
    before, after = result.loss_before, result.loss_after
    if before is not None and after is not None:
        lines.append(f"held-out loss {before:.3f} before, {after:.3f} after")
    for name, (own_before, own_after) in result.part_losses.items():
        verdict = " (worse)" if round(own_after, 3) > round(own_before, 3) else ""
        lines.append(f"  {name}: {own_before:.3f} before, {own_after:.3f} after{verdict}")
    if result.kept_step == result.steps:
        lines.append(f"kept the last model, in {output}. Its report is report.html there")
    else:
        lines.append(f"kept the model of step {result.kept_step:,}, in {output}, as the held-out loss rose after that.")
        lines.append("Its report is report.html there. For the last model, rerun with --keep-model last")
    if result.leaked_documents:
        leaked = counted(result.leaked_documents, "held-out document")
        lines.append(f"not scored: {leaked} whose text was mostly trained on too")
    if before is None or after is None:
        lines.append("nothing was scored, so whether the model got better is not known. --eval-data would tell")
    elif round(after, 3) > round(before, 3):
        lines.append("The model got worse on the held-out text. Try a lower --learning-rate, or more text.")
    lines.append("To see what it gained and forgot, score it on text that it has not seen:")
    lines.append(f"  maskloom compare {shlex.quote(output)} --text mine=PATH --text general=PATH")
    return lines
