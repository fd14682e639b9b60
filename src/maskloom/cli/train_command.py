"""`maskloom train`."""

from typing import Annotated, Any

from typer import Argument, Option

from maskloom.cli.arguments import BatchSize, Config, SeqLen, is_override, with_sizes
from maskloom.cli.build_commands import TypedPath, log_to_terminal
from maskloom.errors import import_extra
from maskloom.markup import printable
from maskloom.text.reading import FORMATS


def _option(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, show_default=False)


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
    tokens: Annotated[str | None, _option("N", "Train on so many tokens, such as 50M.")] = None,
    epochs: Annotated[float | None, _option("N", "Or for so many epochs.  [default: 1]")] = None,
    steps: Annotated[int | None, _option("N", "Or for so many optimizer steps.")] = None,
    learning_rate: Annotated[
        float | None, _option("RATE", "The peak learning rate.  [default: 5e-5; more from scratch]")
    ] = None,
    warmup_steps: Annotated[int | None, _option("N", "Steps until the peak.  [default: 6% of the run]")] = None,
    grad_accum_steps: Annotated[int, _option("N", "Batches in an optimizer step.  [default: 1]")] = 1,
    save_every: Annotated[int | None, _option("N", "Steps between checkpoints.  [default: 15 minutes]")] = None,
    eval_every: Annotated[int | None, _option("N", "Steps between held-out losses.  [default: first and last]")] = None,
    held_out_tokens: Annotated[
        str | None, _option("N", "Tokens to evaluate on, or 0.  [default: 2%, up to 200K]")
    ] = None,
    precision: Annotated[str, _option("NAME", "fp32, bf16 or fp16.  [default: bf16 on a GPU that has it]")] = "auto",
    from_scratch: Annotated[bool, Option("--from-scratch", help="Take the model's shape, not its weights.")] = False,
    skip: Annotated[list[str] | None, _option("FROM:TO", "Pass over these positions. May be repeated.")] = None,
    report_to: Annotated[list[str] | None, _option("NAME", "A tracker, such as tensorboard or wandb.")] = None,
    tokenizer: Annotated[str | None, _option("NAME_OR_PATH", "[default: the model's]")] = None,
    seq_len: SeqLen = None,
    batch_size: BatchSize = None,
    config: Config = None,
    text_field: Annotated[
        str | None, _option("FIELD", "The field that holds a record's text.  [default: text]")
    ] = None,
    tokens_field: Annotated[
        str | None, _option("FIELD", "The field that holds a record's ids, if it is tokenized.")
    ] = None,
    dtype: Annotated[str | None, _option("NAME", "The type of ids in a file with no header, such as uint16.")] = None,
    format: Annotated[str | None, _option("NAME", f"The text's format: {', '.join(FORMATS)}.")] = None,
    document_per: Annotated[
        str | None,
        _option("UNIT", "What makes a document in plain text: file, paragraph, line or auto.  [default: auto]"),
    ] = None,
    encoding: Annotated[str | None, _option("NAME", "The text's encoding.  [default: utf-8]")] = None,
    special_tokens: Annotated[
        str | None, _option("text|keep", "A special token that the text spells stays text, or becomes that token.")
    ] = None,
    words: Annotated[str | None, _option("icu|spaces", "Find words in text without spaces, for word masks.")] = None,
    on_error: Annotated[str | None, _option("fail|skip", "Stop at a bad record, or leave it out.")] = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
) -> None:
    """Train a model on text, a corpus or records. Rerun it to resume."""
    options = {name: value for name, value in locals().items() if value is not None}
    for name in ("model", "output", "arguments", "config", "quiet", "seq_len", "batch_size"):
        options.pop(name, None)
    from maskloom.loader.config import read_config
    from maskloom.training.train import train as run

    import_extra("transformers", "hf").logging.disable_progress_bar()
    if not quiet:
        log_to_terminal()
    recipe = read_config(config, with_sizes(list(filter(is_override, arguments or ())), seq_len, batch_size))
    paths = [TypedPath(word) for word in arguments or () if not is_override(word)]
    data: Any = paths or None
    if paths and isinstance(recipe.get("data"), dict) and (keys := recipe["data"].keys() - {"path", "mix", "by"}):
        data = {"path": paths, **{key: recipe["data"][key] for key in keys}}
    result = run(model, data, output, config=recipe, progress=not quiet, **options)
    if result.is_main_process:
        print(f"{result.steps:,} steps, {result.tokens:,} tokens")
        if result.loss_after is not None:
            print(f"held-out loss {result.loss_before:.3f} before, {result.loss_after:.3f} after")
        for name, (before, after) in result.part_losses.items():
            print(printable(f"  {name}: {before:.3f} before, {after:.3f} after"))
        print(printable(f"the model is in {output}, and its loss curve in report.html there"))
