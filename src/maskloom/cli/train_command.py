"""`maskloom train`."""

import os
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from maskloom.building.account import counted
from maskloom.building.settings import TextSettings
from maskloom.cli.arguments import BatchSize, Config, SeqLen, is_override, with_sizes
from maskloom.cli.build_commands import TypedPath, log_to_terminal
from maskloom.cli.declared_options import options_of
from maskloom.declared import show_options
from maskloom.errors import import_extra
from maskloom.markup import printable
from maskloom.training.options import TrainOptions

if TYPE_CHECKING:
    from maskloom.training.train import TrainingResult

_FOR_TEXT = options_of(TextSettings)


def train(
    model: Annotated[str, Argument(metavar="MODEL", help="A masked, causal or T5 model: a hub name or a folder.")],
    output: Annotated[
        str, Option("--output", "-o", metavar="DIR", help="The folder for checkpoints and the trained model.")
    ],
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
    from maskloom.loader.config import read_config
    from maskloom.training.train import train as run

    import_extra("transformers", "hf").logging.disable_progress_bar()
    if not quiet:
        log_to_terminal()
    unset = {each.name for each in _FOR_TEXT if options[each.name] == each.default}
    options = {name: value for name, value in options.items() if value is not None and name not in unset}
    if "eval_data" in options:
        options["eval_data"] = _named_paths(options["eval_data"])
    recipe = read_config(config, with_sizes(list(filter(is_override, arguments or ())), seq_len, batch_size))
    paths = [TypedPath(word) for word in arguments or () if not is_override(word)]
    data: Any = paths or None
    keys = recipe["data"].keys() - {"path", "mix", "by"} if isinstance(recipe.get("data"), dict) else ()
    if paths and keys:
        data = {"path": paths, **{key: recipe["data"][key] for key in keys}}
    result = run(model, data, output, config=recipe, progress=not quiet, **options)
    if result.is_main_process:
        print(printable("\n".join(_summary(result, output)), keep_lines=True))


show_options(train, [*options_of(TrainOptions), *_FOR_TEXT])


def _named_paths(words: list[str]) -> dict[str, list[TypedPath]]:
    named: dict[str, list[TypedPath]] = {}
    for word in words:
        name, _, path = word.partition("=") if is_override(word) else ("eval", "", word)
        named.setdefault(name, []).append(TypedPath(os.path.expanduser(path)))
    return named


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
    if before is None or after is None:
        lines.append("nothing was held out, so whether the model got better is not known. --eval-data would tell")
    elif round(after, 3) > round(before, 3):
        lines.append("The model got worse on the held-out text. Try a lower --learning-rate, or more text.")
    return lines
