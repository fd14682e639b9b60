"""Scoring a model on the ends of passages."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from maskloom.errors import Error, OptionError
from maskloom.evaluation.batches import Batch
from maskloom.evaluation.last_token import LastTokenLoader
from maskloom.evaluation.models import argument_names, inference, is_module, scored_logits, unwrapped
from maskloom.examples import IGNORE


class Passage(NamedTuple):
    """The result for one passage."""

    passage: int
    """Its place in the input, from 0."""
    correct: bool
    target: tuple[int, ...]
    predicted: tuple[int, ...]
    """The likeliest id at each of the target's places."""
    log_probability: float
    """Of the whole target."""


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
        """Of the accuracy, from the sample variance. NaN for one passage."""
        return math.sqrt(self.accuracy * (1 - self.accuracy) / (self.count - 1)) if self.count > 1 else math.nan

    @property
    def perplexity(self) -> float:
        """Per target: a word counts once, however many tokens it has."""
        with np.errstate(over="ignore"):
            return float(np.exp(-np.mean([passage.log_probability for passage in self.passages])))

    def __repr__(self) -> str:
        error = f" ± {self.standard_error:.2%}" * (self.count > 1)
        counts = f"{self.correct:,} of {self.count:,}"
        return f"accuracy {self.accuracy:.2%}{error} ({counts}), perplexity {self.perplexity:,.2f}"


def evaluate(model: Any, loader: LastTokenLoader, *, progress: Callable[[int], object] | None = None) -> Evaluation:
    """How often the model's likeliest tokens are the target.

    `model` is a torch module, which runs without dropout or gradients, or a function from a batch to logits [B, L, V].
    `progress` is told how many passages each batch scored.
    """
    if not isinstance(loader, LastTokenLoader):
        raise OptionError(f"evaluate needs a LastTokenLoader, not a {type(loader).__name__}. Give the loader itself.")
    if not callable(model):
        raise OptionError(f"model={model!r} can't be called. Load it, or give a function from a batch to logits.")
    if is_module(model):
        _check_fit(unwrapped(model), loader)
        if loader.masked and "attention_mask" not in argument_names(model) and loader._has_padding():
            raise OptionError(
                f"{type(model).__name__} takes no attention_mask, so it would attend to padding. "
                "Use batch_size=1 without pad_to, or give a function that passes the mask on."
            )
    passages: list[Passage] = []
    with inference(model):
        for number in range(len(loader)):
            arrays = loader._batch(number)
            scored = list(_score(model, arrays, loader._deliver(loader._batch(number))))
            passages += scored
            if progress:
                progress(len(scored))
    return Evaluation(sorted(passages), len(loader.skipped), loader.truncated)


def _score(model: Any, arrays: Batch, delivered: Batch) -> Iterator[Passage]:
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


def _check_fit(model: Any, loader: LastTokenLoader) -> None:
    """A Hugging Face model says enough about itself to refuse rows on which its score would mean nothing."""
    config, name = getattr(model, "config", None), type(model).__name__
    if not hasattr(config, "model_type"):
        return
    if getattr(config, "is_encoder_decoder", False):
        raise OptionError(f"{name} is an encoder-decoder. Give a causal or a masked language model.")
    masked = is_masked(config)
    if masked != loader.masked:
        kinds = ("causal", "masked")
        raise OptionError(
            f"{name} is a {kinds[masked]} model, and this loader makes {kinds[loader.masked]} rows. "
            f"Give the loader masked={masked} and the model's own tokenizer."
        )
    limit, width = max_tokens(model), loader.pad_to or loader.longest
    if limit and width > limit:
        raise OptionError(f"{name} takes {limit} tokens, and rows have {width}. Set seq_len and pad_to to {limit}.")
    size = getattr(config, "vocab_size", None)
    if size and (highest := max(int(loader._batch(n)["input_ids"].max()) for n in range(len(loader)))) >= size:
        raise OptionError(
            f"{name} knows {size:,} tokens, and a row has id {highest}. Use the model's own tokenizer and pad_id."
        )


def is_masked(config: Any) -> bool:
    """Whether a Hugging Face model of this configuration attends both ways."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not decoder


def max_tokens(model: Any) -> int | None:
    """The longest row that a Hugging Face model has positions for."""
    limit = getattr(model.config, "max_position_embeddings", None)
    if not isinstance(limit, int) or limit < 1:
        return None
    # RoBERTa's positions start after its pad id.
    embeddings = getattr(getattr(model, "base_model", None), "embeddings", None)
    reserved = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return limit if reserved is None else limit - reserved - 1
