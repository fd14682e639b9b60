"""`maskloom eval`: a model's accuracy on the ends of passages."""

import json
import math
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from maskloom.cli.arguments import Json
from maskloom.cli.declared_options import options_of
from maskloom.declared import show_options
from maskloom.errors import DataError, InputError, OptionError, check_choice, import_extra
from maskloom.inputs.reading import Reading
from maskloom.progress import progress_bar

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from maskloom.evaluation import Evaluation
    from maskloom.tokenizer import Tokenizer


def evaluate(
    model: Annotated[str, Argument(metavar="MODEL", help="A causal or masked model: a hub name or a folder.")],
    file: Annotated[str, Argument(metavar="FILE", help="Passages: text with one a line, records, or a corpus.")],
    target: Annotated[str, Option(metavar="token|word", help="What to predict at each passage's end.")] = "token",
    ending: Annotated[
        str | None, Option(metavar="TEXT", help="For a masked model: text after the target.  [default: . after words]")
    ] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Use only the first N passages.")] = None,
    batch_size: Annotated[int, Option(metavar="N", help="Passages at a time.")] = 8,
    seq_len: Annotated[int, Option(metavar="N", help="Cut longer passages from the left.")] = 512,
    device: Annotated[str | None, Option(metavar="NAME", help="[default: cuda if there is one, else cpu]")] = None,
    dtype: Annotated[str, Option(metavar="NAME", help="float32, bfloat16, float16, or auto: as saved.")] = "float32",
    tokenizer: Annotated[str | None, Option(metavar="NAME_OR_PATH", help="[default: the model's]")] = None,
    document_per: Annotated[
        str, Option(metavar="UNIT", help="What makes a passage in plain text: line, paragraph or file.")
    ] = "line",
    passages: Annotated[Path | None, Option(metavar="FILE", help="Write each passage's result, as JSON Lines.")] = None,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Let the model run its own code.")] = False,
    as_json: Json = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
    **reading: Any,
) -> None:
    """Score a model on each passage's last token or word."""
    check_choice("--target", target, ("token", "word"))
    check_choice("--dtype", dtype, ("float32", "bfloat16", "float16", "auto"))
    if passages and passages.exists() and Path(file).exists() and passages.samefile(file):
        raise OptionError(f"--passages {passages} would overwrite the input. Name another file.")
    from maskloom import evaluation
    from maskloom.models.kinds import max_tokens

    network, masked = _load(model, dtype, device, trust_remote_code)
    seq_len = min(seq_len, max_tokens(network) or seq_len)
    options = {"masked": masked, "ending": ending, "limit": limit, "document_per": document_per, **reading}
    loader = evaluation.LastTokenLoader(file, tokenizer or model, batch_size, seq_len, target, **options)
    if passages:
        write_text(passages, "", "a")  # A path that can't be written should not cost a whole evaluation.
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        report(done, loader.num_rows)

    with progress_bar("evaluating", unit="passages", say=partial(print, file=sys.stderr), enabled=not quiet) as report:
        result = evaluation.evaluate(network, loader, progress=advance)
    if as_json:
        names = ("accuracy", "standard_error", "perplexity", "correct", "count", "skipped", "truncated")
        figures = {name: _finite(getattr(result, name)) for name in names}
        print(json.dumps({"model": model, "target": target, **figures}))
    else:
        print(f"last {target}: {result}")
        if result.skipped or result.truncated:
            print(f"{result.skipped:,} left out; {result.truncated:,} cut from the left to {loader.seq_len} tokens")
    if passages:
        write_text(passages, "".join(_passage_lines(result, loader.tokenizer)), "w")


_FOR_READING = ("text_field", "format", "encoding", "on_error")
show_options(evaluate, [each for each in options_of(Reading) if each.name in _FOR_READING])


def _load(name: str, dtype: str, device: str | None, trust_remote_code: bool) -> tuple["PreTrainedModel", bool]:
    """The model, and whether it is a masked one."""
    for module in ("torch", "transformers"):
        import_extra(module, "hf")
    from maskloom.models.kinds import is_causal
    from maskloom.models.loading import HEADS, language_model_kind, load_config, load_model, usable_device

    device = usable_device(device)
    config = load_config(name, trust_remote_code)
    kind = language_model_kind(config)
    model, missing = load_model(name, HEADS[kind], dtype, trust_remote_code)
    if missing:
        raise InputError(
            f"{name}: has no weights for {missing[0]}, so its predictions would be random. "
            "Give a model that has a language-model head, or train one with `maskloom train`."
        )
    return model.to(device), kind == "masked" or is_causal(config) is False


def _finite(number: float) -> float | None:
    """JSON has no NaN or infinity."""
    return number if math.isfinite(number) else None


def _passage_lines(result: "Evaluation", tokenizer: "Tokenizer") -> Iterator[str]:
    for passage in result.passages:
        # A model's vocabulary may be padded beyond its tokenizer's.
        known = [id for id in passage.predicted if id < tokenizer.vocab_size]
        texts = {"target_text": tokenizer.decode(passage.target), "predicted_text": tokenizer.decode(known)}
        yield json.dumps({**passage._asdict(), "log_probability": _finite(passage.log_probability), **texts}) + "\n"


def write_text(path: Path, text: str, mode: str) -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise DataError(f"{path}: can't be written ({error.strerror}). Name another file.") from error
