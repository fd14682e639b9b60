"""Scoring a model on the ends of passages."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from maskloom.batch import IGNORE, Batch
from maskloom.errors import Error, OptionError
from maskloom.evaluation.last_token import LastTokenLoader
from maskloom.frameworks.convert import Array
from maskloom.models import kinds
from maskloom.models.calling import argument_names, inference, scored_logits
from maskloom.models.kinds import Config, Model


class Passage(NamedTuple):
    """The result for one passage."""

    passage: int
    """Its place in the input, from 0."""
    correct: bool
    target: tuple[int, ...]
    predicted: tuple[int, ...]
    """The likeliest id at each of the target's places."""
    log_probability: float
    """The log probability of the whole target."""


@dataclass(frozen=True, repr=False)
class Evaluation:
    """What `evaluate` found."""

    passages: list[Passage] = field(hash=False)
    """In input order."""
    skipped: int = 0
    truncated: int = 0

    @property
    def count(self) -> int:
        return len(self.passages)

    @property
    def correct(self) -> int:
        return sum(passage.correct for passage in self.passages)

    @property
    def accuracy(self) -> float:
        return self.correct / self.count

    @property
    def standard_error(self) -> float:
        """The accuracy's standard error, from the sample variance. NaN for one passage."""
        return math.sqrt(self.accuracy * (1 - self.accuracy) / (self.count - 1)) if self.count > 1 else math.nan

    @property
    def perplexity(self) -> float:
        """Per target: a word counts once, however many tokens it has."""
        with np.errstate(over="ignore"):
            return float(np.exp(-np.mean([passage.log_probability for passage in self.passages])))

    def __repr__(self) -> str:
        error = f" ± {self.standard_error:.2%}" if self.count > 1 else ""
        counts = f"{self.correct:,} of {self.count:,}"
        return f"accuracy {self.accuracy:.2%}{error} ({counts}), perplexity {self.perplexity:,.2f}"


def evaluate(
    model: "Model | Callable[[Batch], Array]",
    loader: LastTokenLoader,
    *,
    progress: Callable[[int], object] | None = None,
) -> Evaluation:
    """How often the model's likeliest tokens are the target.

    `model` is a torch module, which runs without dropout or gradients, or a function from a batch to logits [B, L, V].
    `progress` is told how many passages each batch scored.
    """
    if not isinstance(loader, LastTokenLoader):
        raise OptionError(f"evaluate needs a LastTokenLoader, not a {type(loader).__name__}. Give the loader itself.")
    if not callable(model):
        raise OptionError(f"model={model!r} can't be called. Load it, or give a function from a batch to logits.")
    config = None
    if kinds.is_module(model):
        config = kinds.config_of(kinds.unwrapped(model))
        if config is not None:
            _check_config(kinds.unwrapped(model), config, loader)
        if loader.masked and "attention_mask" not in argument_names(model) and loader._has_padding():
            raise OptionError(
                f"{type(model).__name__} takes no attention_mask, so it would attend to padding. "
                "Use batch_size=1 without pad_to, or give a function that passes the mask on."
            )
    # A decoder that was made an encoder predicts a masked token from the place before it.
    early = bool(config and loader.masked and kinds.kind_of(config) == "causal")
    passages: list[Passage] = []
    with inference(model):
        for number in range(len(loader)):
            arrays = loader._batch(number)
            arrays["label_indices"] -= early
            scored = list(_score(model, arrays, loader._deliver(loader._batch(number))))
            passages += scored
            if progress:
                progress(len(scored))
    return Evaluation(sorted(passages), len(loader.skipped), loader.truncated)


def _score(model: Model, arrays: Batch, delivered: Batch) -> Iterator[Passage]:
    labels = arrays["labels"].reshape(len(arrays["passages"]), -1)
    rows, slots = np.nonzero(labels != IGNORE)
    targets = labels[rows, slots]
    logits = scored_logits(model, delivered, rows, arrays["label_indices"].reshape(labels.shape)[rows, slots])
    if targets.max() >= logits.shape[1]:
        raise OptionError(
            f"the model scores {logits.shape[1]:,} tokens, and a target has id {targets.max()}. "
            "Give the loader the model's own tokenizer."
        )
    best = logits.max(axis=1)
    if not np.isfinite(best).all():
        passage = arrays["passages"][rows[~np.isfinite(best)][0]]
        raise Error(f"the model's logits for passage {passage} are NaN or infinite. Check its weights and precision.")
    shifted = logits - best[:, None]
    scores = shifted[np.arange(len(rows)), targets] - np.log(np.exp(shifted).sum(axis=1, dtype=np.float64))
    guesses = logits.argmax(axis=1)
    for row in np.unique(rows):
        here = rows == row
        target, predicted = tuple(targets[here].tolist()), tuple(guesses[here].tolist())
        yield Passage(int(arrays["passages"][row]), target == predicted, target, predicted, float(scores[here].sum()))


def _check_config(model: Model, config: Config, loader: LastTokenLoader) -> None:
    """Refuse rows on which a torch module would crash, or get a score that means nothing."""
    name, causal = type(model).__name__, kinds.is_causal(config)
    if kinds.kind_of(config) == "encoder-decoder":
        raise OptionError(f"{name} is an encoder-decoder. Give a causal or a masked language model.")
    if causal == loader.masked:
        own, other = ("causal", "masked") if causal else ("masked", "causal")
        raise OptionError(
            f"{name} is a {own} model, and this loader makes {other} rows. "
            f"Give the loader masked={not causal} and the model's own tokenizer."
        )
    limit, width = kinds.max_tokens(model), loader.pad_to or loader.longest
    if limit and width > limit:
        raise OptionError(f"{name} takes {limit} tokens, and rows have {width}. Set seq_len and pad_to to {limit}.")
    size = getattr(kinds.text_config(config), "vocab_size", None)
    highest = max(int(loader._batch(number)["input_ids"].max()) for number in range(len(loader)))
    if size and highest >= size:
        raise OptionError(
            f"{name} knows {size:,} tokens, and a row has id {highest}. Use the model's own tokenizer and pad_id."
        )
