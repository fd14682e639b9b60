"""What a run chooses where the user has not. docs/reference/training-recipe.md has the experiments behind it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from transformers import PretrainedConfig

from maskloom.errors import OptionError
from maskloom.formats.records import Records
from maskloom.loader.for_model import USUAL_LENGTH
from maskloom.models.kinds import max_tokens
from maskloom.objectives import MLM
from maskloom.recipe import Options, Recipe
from maskloom.stream.mix import Data, corpora_of
from maskloom.training.data import first_part
from maskloom.training.model import ModelSource
from maskloom.training.muon import hidden_matrices
from maskloom.training.options import TrainOptions
from maskloom.training.run_state import Method

MASK_RATE, DECAY_SHARE, BETAS = 0.3, 0.3, (0.9, 0.98)
LEAST_STEP_TOKENS, ENOUGH_STEPS = 512, 2000
PRETRAINED_RATE, FULL_RATE_TOKENS = 5e-5, 4096
_PRE_NORM = {"modernbert", "modernbert-decoder", "megatron-bert", "roberta-prelayernorm", "xlm-roberta-xl", "esm"}
_PRE_NORM |= {"gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode", "bloom", "falcon", "mpt", "olmo", "phi"}
"""Besides those with RMSNorm. Any other model gets the lower rate that a post-norm one needs."""


def choose_method(
    options: TrainOptions, source: ModelSource, data: Data, recipe: Options, ranks: int, begun: Method | None
) -> Method:
    """Each choice is the user's, or else that of the run that has `begun`, or else the default. No weights are read."""
    usual = begun or _usual_method(options, source, data, recipe, ranks)
    given = {name: getattr(options, name, None) for name in Method.__struct_fields__}
    chosen = {name: getattr(usual, name) if value is None else value for name, value in given.items()}
    if _sizes_are_given(options, recipe):
        chosen["step_tokens"] = options.step_tokens
    method = Method(**chosen)
    if options.decay_share is not None and method.schedule != "wsd":
        raise OptionError(f"decay_share has no effect on a {method.schedule} schedule. Leave it out, or use wsd.")
    if method.optimizer == "muon" and not hidden_matrices(source.module):
        raise OptionError("Muon trains the linear layers in a stack of layers, and this model has none. Use adamw.")
    return method


def _usual_method(options: TrainOptions, source: ModelSource, data: Data, recipe: Options, ranks: int) -> Method:
    config, is_new = source.config.get_text_config(), source.is_untrained
    width = getattr(config, "hidden_size", None) or 768
    optimizer = options.optimizer or ("muon" if is_new and hidden_matrices(source.module) else "adamw")
    masks_itself = is_new and source.kind == "masked" and bool(corpora_of(data))
    # Muon's own work in a step is that of a batch of about four times the width.
    least = max(LEAST_STEP_TOKENS, 4 * width) if optimizer == "muon" else LEAST_STEP_TOKENS
    step_tokens = _step_tokens(_run_tokens(options, data, recipe), least, ranks * _device_tokens())
    if not is_new:
        # At the full rate, the noise of a small step can undo more than the step teaches.
        batch = min(_batches(_shapes(source, data, recipe), ranks))
        if not batch and options.grad_accum_steps > 1:  # each batch then fills its device
            batch = ranks * _device_tokens()
        given = options.step_tokens or batch * options.grad_accum_steps
        rate = round(PRETRAINED_RATE * math.sqrt(min(1, int(given or step_tokens) / FULL_RATE_TOKENS)), 6)
    elif config.model_type in _PRE_NORM or hasattr(config, "rms_norm_eps"):
        rate = min(3e-3, (0.8 if optimizer == "muon" else 0.4) / width)
    else:
        rate = min(1e-3, 0.2 / width)
    return Method(
        optimizer=optimizer,
        weight_decay=0.1 if optimizer == "muon" else 0.01,
        betas=BETAS,
        learning_rate=(rate,),
        schedule="wsd",
        decay_share=DECAY_SHARE,
        step_tokens=step_tokens,
        dropout=0.0 if is_new and not _sets_dropout(config, source.changes) else None,
        mask_rate=MASK_RATE if masks_itself else None,
    )


def _run_tokens(options: TrainOptions, data: Data, recipe: Options) -> float | None:
    """Roughly. None if the length is given in steps."""
    if recipe.get("stages"):
        return sum(int(stage.tokens) for stage in Recipe(stages=recipe["stages"]).stages or ())
    if options.steps or options.tokens:
        return int(options.tokens) if options.tokens else None
    first = first_part(data)
    return (options.epochs or 1) * (
        len(first) * first.shape.seq_len if isinstance(first, Records) else first.num_tokens
    )


def _step_tokens(run_tokens: float | None, least: int, busy: int) -> int:
    """A power of two that grows with the root of the length. `busy` tokens keep every device at work."""
    if run_tokens is None:
        return busy
    wanted = max(least, 0.7 * math.sqrt(run_tokens), min(busy, run_tokens / ENOUGH_STEPS))
    return 1 << round(math.log2(wanted))


def _device_tokens() -> int:
    return 16_384 if torch.cuda.is_available() or torch.backends.mps.is_available() else 4096


def _sizes_are_given(options: TrainOptions, recipe: Options) -> bool:
    stages = Recipe(stages=recipe.get("stages")).stages
    in_stages = stages is not None and all(stage.batch_size for stage in stages)
    return in_stages or recipe.get("batch_size") is not None or options.grad_accum_steps > 1


def apply_method(
    method: Method, options: TrainOptions, source: ModelSource, data: Data, recipe: Options, ranks: int
) -> tuple[TrainOptions, Options]:
    """The options and the loader's recipe, with the masks, the batch sizes and the accumulation that follow."""
    if method.mask_rate and recipe.get("objective") is None:
        recipe = {**recipe, "objective": MLM(rate=method.mask_rate)}
    shapes = _shapes(source, data, recipe)
    if all(rows is not None for rows, _ in shapes):
        return _with_accumulation(options, shapes, ranks), recipe
    tokens = method.step_tokens // (ranks * options.grad_accum_steps) if method.step_tokens else _device_tokens()
    stages = [
        replace(stage, batch_size=rows or max(1, tokens // seq_len))
        for stage, (rows, seq_len) in zip(Recipe(stages=recipe.get("stages")).stages or (), shapes, strict=False)
    ]
    batch_size = max(1, tokens // _row_length(source, data, recipe))
    return options, {**recipe, "batch_size": batch_size, "stages": stages or None}


def _row_length(source: ModelSource, data: Data, recipe: Options) -> int:
    first, usual = first_part(data), min(USUAL_LENGTH, max_tokens(source.module) or USUAL_LENGTH)
    given = Recipe(seq_len=recipe.get("seq_len")).seq_len
    return given or (first.shape.seq_len if isinstance(first, Records) else usual)


def _shapes(source: ModelSource, data: Data, recipe: Options) -> list[tuple[Any, int]]:
    """Each stage's batch size, which is None unless it is given, and its length of rows."""
    size, length = recipe.get("batch_size"), _row_length(source, data, recipe)
    stages = Recipe(stages=recipe.get("stages")).stages or ()
    return [(stage.batch_size or size, stage.seq_len or length) for stage in stages] or [(size, length)]


def _batches(shapes: list[tuple[Any, int]], ranks: int) -> set[int]:
    """The tokens in a batch of each shape, over all ranks. 0 where its size is not a given number."""
    return {rows * seq_len * ranks if isinstance(rows, int) and rows > 0 else 0 for rows, seq_len in shapes}


def _with_accumulation(options: TrainOptions, shapes: list[tuple[Any, int]], ranks: int) -> TrainOptions:
    """Where every batch size is given, `step_tokens` decides how many batches make a step."""
    if options.step_tokens is None:
        return options
    batches = _batches(shapes, ranks)
    count = round(int(options.step_tokens) / max(1, *batches))
    if len(batches) > 1 or 0 in batches or count < 1 or options.grad_accum_steps not in (1, count):
        raise OptionError(
            f"step_tokens={options.step_tokens} can't be met with these batch sizes and grad_accum_steps. Leave those "
            "out, and they follow from it. Or leave out step_tokens."
        )
    return replace(options, grad_accum_steps=count)


def _is_dropout(name: str, value: object) -> bool:
    return isinstance(value, float) and ("dropout" in name or name.endswith("pdrop"))


def _sets_dropout(config: PretrainedConfig, keys: Options) -> bool:
    """Whether some rate is among the recipe's keys, or is not the usual one of its type of model, and so was chosen."""
    rates = {name: value for name, value in vars(config).items() if _is_dropout(name, value)}
    return any(name in keys or value not in (0, getattr(type(config), name, None)) for name, value in rates.items())


@contextmanager
def dropping(module: torch.nn.Module, rate: float | None) -> Iterator[None]:
    """Give the module's dropout this rate for a while. Its config keeps its own, which fine-tuning will need."""
    places = [(each, "p") for each in module.modules() if isinstance(each, torch.nn.Dropout)]
    places += [(each, name) for each in module.modules() for name in vars(each) if _is_dropout(name, vars(each)[name])]
    earlier = [getattr(*place) for place in places]
    try:
        for place in places if rate is not None else ():
            setattr(*place, rate)
        yield
    finally:
        for place, own in zip(places, earlier, strict=True):
            setattr(*place, own)
