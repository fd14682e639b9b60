"""A run's options. `ml.train`, `maskloom train` and its help all derive from these."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from maskloom.declared import option
from maskloom.errors import OptionError, check_choice, check_count, check_flag, check_int, check_number


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    tokens: int | str | None = option(None, "N", "Train on so many tokens, such as 50M.", str)
    epochs: float | None = option(None, "N", "Or for so many epochs.  [default: 1]")
    steps: int | None = option(None, "N", "Or for so many optimizer steps.")
    step_tokens: int | str | None = option(None, "N", "Tokens in an optimizer step.  [default: by the length]", str)
    optimizer: str | None = option(None, "adamw|muon", "[default: muon for new weights, else adamw]")
    learning_rate: float | Sequence[float] | str | None = option(
        None, "RATE", "The peak, or one for each stage, as in 8e-4,3e-4.  [default: by the model and the step]", str
    )
    schedule: str | None = option(None, "wsd|linear|cosine", "wsd warms up, holds and decays.  [default: wsd]")
    decay_share: float | None = option(None, "SHARE", "The share of the run over which wsd decays.  [default: 0.3]")
    warmup_steps: int | None = option(None, "N", "Steps until the peak.  [default: 6% of the run]")
    weight_decay: float | None = option(None, "RATE", "Of matrices.  [default: 0.01; with muon, 0.1]")
    betas: Sequence[float] | str | None = option(None, "B1,B2", "AdamW's.  [default: 0.9,0.98]", str)
    dropout: float | None = option(None, "RATE", "For this run alone.  [default: the model's; 0 from scratch]")
    branch_from: Any = option(None, "CHECKPOINT", "Go on from another run's weights, optimizer and position.", str)
    grad_accum_steps: int = option(1, "N", "Batches in an optimizer step.")
    save_every: int | None = option(None, "N", "Steps between checkpoints.  [default: 15 minutes]")
    eval_every: int | None = option(None, "N", "Steps between held-out losses.  [default: a tenth of the run]")
    held_out_tokens: int | str | None = option(
        None, "N", "Tokens to evaluate on, or 0.  [default: 2%, up to 200K]", str
    )
    eval_data: Any = option(None, "NAME=PATH", "More text or a corpus to evaluate on. May be repeated.", list[str])
    keep_model: str = option("best", "best|last", "With best, an earlier model is kept if its held-out loss was lower.")
    precision: str = option("auto", "NAME", "fp32, bf16 or fp16; auto is bf16 on a GPU that has it.")
    compile: bool | None = option(None, None, "Compile the model's layers.  [default: in a long run on CUDA]")
    gradient_checkpointing: bool = option(False, None, "Save memory by running each layer twice.")
    from_scratch: bool = option(False, None, "Take the model's shape, not its weights.")
    add_words: int | str | None = option(None, "N", "Add so many of the text's tokens to the vocabulary first.", str)
    clean: bool = option(False, None, "Scan the text, and leave out copies, loops and overlap with tests.")
    trust_remote_code: bool = option(False, None, "Run the code that comes with the model.")
    skip: Any = option((), "FROM:TO", "Pass over these positions. May be repeated.", list[str])
    report_to: str | Sequence[str] | None = option(None, "NAME", "A tracker, such as tensorboard or wandb.", list[str])
    tokenizer: Any = option(None, "NAME_OR_PATH", "[default: the model's]", str)

    def __post_init__(self) -> None:
        lengths = [name for name in ("tokens", "epochs", "steps") if getattr(self, name) is not None]
        if len(lengths) > 1:
            raise OptionError(f"{' and '.join(lengths)} each set the run's length. Give one of them.")
        for name, least in (("tokens", 1), ("step_tokens", 1), ("held_out_tokens", 0), ("add_words", 0)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_count(name, getattr(self, name), least))
        for name, least in (("steps", 1), ("warmup_steps", 0), ("save_every", 1), ("eval_every", 1)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_int(name, getattr(self, name), least, 1 << 40))
        if self.epochs is not None and check_number("epochs", self.epochs, 0) == 0:
            raise OptionError("epochs=0 would train nothing. Give a number above 0.")
        self._check_method()
        check_int("grad_accum_steps", self.grad_accum_steps, 1, 1 << 16)
        check_choice("keep_model", self.keep_model, ("best", "last"))
        check_choice("precision", self.precision, ("auto", "fp32", "bf16", "fp16"))
        if self.compile is not None:
            check_flag("compile", self.compile)
        check_flag("gradient_checkpointing", self.gradient_checkpointing)
        check_flag("from_scratch", self.from_scratch)
        check_flag("clean", self.clean)
        check_flag("trust_remote_code", self.trust_remote_code)
        several = isinstance(self.skip, Iterable) and not isinstance(self.skip, str | range)
        object.__setattr__(self, "skip", tuple(map(_positions, self.skip if several else [self.skip])))
        object.__setattr__(self, "eval_data", _by_name(self.eval_data))

    def _check_method(self) -> None:
        for name, choices in (("optimizer", ("adamw", "muon")), ("schedule", ("wsd", "linear", "cosine"))):
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name), choices)
        for name, most in (("decay_share", 1), ("weight_decay", 100), ("dropout", 0.99)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_number(name, getattr(self, name), 0, most))
        rates, betas = _numbers("learning_rate", self.learning_rate), _numbers("betas", self.betas)
        if rates is not None and min(rates, default=0) == 0:
            raise OptionError("learning_rate=0 would train nothing. Give a number above 0.")
        if betas is not None and (len(betas) != 2 or max(betas) >= 1):
            raise OptionError(f"betas={self.betas!r} must be two numbers below 1, such as 0.9,0.98.")
        object.__setattr__(self, "learning_rate", rates)
        object.__setattr__(self, "betas", betas)
        if not isinstance(self.branch_from, str | os.PathLike | None):
            raise OptionError(f"branch_from={self.branch_from!r:.80} must be the path of a checkpoint.")


def _numbers(name: str, given: Any) -> tuple[float, ...] | None:
    if given is None:
        return None
    if isinstance(given, str):
        with suppress(ValueError):
            given = [float(word) for word in given.strip("[]()").split(",")]
    return tuple(check_number(name, each, 0) for each in (given if isinstance(given, list | tuple) else [given]))


def _by_name(given: Any) -> dict[str, Any]:
    if given is None:
        return {}
    named = dict(given) if isinstance(given, Mapping) else {"eval": given}
    for name in named:
        if not (isinstance(name, str) and re.fullmatch(r"[\w .+-]{1,64}", name)):
            raise OptionError(
                f'{name!r} is no name for eval_data. Give a short one, as in {{"general": "wiki.jsonl"}}.'
            )
    return named


def _positions(given: Any) -> range:
    if isinstance(given, str) and (found := re.fullmatch(r"([0-9]{1,18}):([0-9]{1,18})", given)):
        given = range(int(found[1]), int(found[2]))
    elif isinstance(given, tuple | list) and len(given) == 2:
        given = range(*(check_int("skip", end, 0, 2**62) for end in given))
    if not isinstance(given, range) or not given or given.step != 1:
        raise OptionError(
            f'skip={given!r} must be ranges of positions, as in skip=["4096:4160"] or [(4096, 4160)]. '
            "In YAML, put quotes around FROM:TO."
        )
    return given
