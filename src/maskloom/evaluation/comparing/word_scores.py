"""The log-probability of each token of some words. A masked model sees neither it nor the rest of its word."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from maskloom.evaluation.comparing.candidates import Candidate
from maskloom.models.kinds import stock_class

NOT_SCORED = -1
_MOST_LOGITS = 1 << 25
_LIKE_BERT = {f"{family}ForMaskedLM" for family in ("Bert", "Camembert", "Electra", "Roberta", "XLMRoberta")}
"""After their last attention, these treat each place by itself."""

Advance = Callable[[int], None]
"""Takes the number of tokens that have just gone through a model."""


class Question(NamedTuple):
    """A text's ids, unframed, and for each the number of its word, or `NOT_SCORED`."""

    ids: np.ndarray
    words: np.ndarray


def batch_tokens(model: PreTrainedModel) -> int:
    return 2048 if model.device.type == "cpu" else 8192


def tokens_needed(candidate: Candidate, questions: Sequence[Question]) -> int:
    frame = len(candidate.prefix) + len(candidate.suffix)
    if candidate.is_masked:
        return sum((len(ids) + frame) * int((words != NOT_SCORED).sum()) for ids, words in questions)
    return sum(len(ids) + frame for ids, _ in questions)


@torch.no_grad()
def log_probabilities(
    model: PreTrainedModel, candidate: Candidate, questions: Sequence[Question], advance: Advance
) -> list[np.ndarray]:
    """For each question, a number for each token: 0 where it is not scored."""
    by_length = defaultdict(list)  # with no padding, a score can't depend on the rest of its batch
    for number, question in enumerate(questions):
        by_length[len(question.ids)].append(number)
    answers: dict[int, np.ndarray] = {}
    first, shift = len(candidate.prefix), int(candidate.kind == "causal")
    for length, numbers in sorted(by_length.items(), reverse=True):
        ids = np.stack([candidate.framed(questions[number].ids) for number in numbers])
        words, scores = np.full(ids.shape, NOT_SCORED), np.zeros(ids.shape)
        words[:, first : first + length] = [questions[number].words for number in numbers]
        for inputs, rows, texts, places in _batches(candidate, ids, words, batch_tokens(model)):
            logits = _logits_at(model, inputs, rows, places - shift)
            targets = torch.as_tensor(ids[texts, places], device=logits.device)
            scores[texts, places] = -torch.nn.functional.cross_entropy(logits, targets, reduction="none").cpu().numpy()
            advance(inputs.size)
        answers.update(zip(numbers, scores[:, first : first + length], strict=True))
    return [answers[number] for number in range(len(questions))]


def _batches(
    candidate: Candidate, ids: np.ndarray, words: np.ndarray, tokens: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
    """The inputs, and for each token that they score: its row in them, its row in `ids`, and its place."""
    length, most_places = ids.shape[1], _MOST_LOGITS // candidate.vocab_size
    if candidate.is_masked:
        size = max(1, min(tokens // length, most_places))
        mask = candidate.tokenizer.require("mask", "scoring a masked model")
        scored = np.argwhere(words != NOT_SCORED)
        for start in range(0, len(scored), size):
            texts, places = scored[start : start + size].T
            is_hidden = (words[texts] == words[texts, places][:, None]) & (np.arange(length) >= places[:, None])
            yield np.where(is_hidden, mask, ids[texts]), np.arange(len(texts)), texts, places
    else:
        size = max(1, min(tokens, most_places) // length)
        for start in range(0, len(ids), size):
            rows, places = np.nonzero(words[start : start + size] != NOT_SCORED)
            yield ids[start : start + size], rows, start + rows, places


def _logits_at(model: PreTrainedModel, inputs: np.ndarray, rows: np.ndarray, places: np.ndarray) -> Tensor:
    """[N, V]. A hook drops the other places as early as is safe; a head that has no module to hook makes them all."""
    ids, *at = (torch.as_tensor(each, device=model.device) for each in (inputs, rows, places))
    narrowed = False

    def narrow(values: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        nonlocal narrowed
        if narrowed or not values or values[0].shape[:-1] != ids.shape:
            return values
        narrowed = True
        return values[0][tuple(at)][None], *values[1:]

    with ExitStack() as hooks:
        if stock_class(model) in _LIKE_BERT and not model.config.chunk_size_feed_forward:
            attention = model.base_model.encoder.layer[-1].attention
            hooks.enter_context(attention.register_forward_hook(lambda module, given, output: narrow(output)))
        elif isinstance(model.get_output_embeddings(), torch.nn.Module):
            hooks.enter_context(model.get_output_embeddings().register_forward_pre_hook(lambda _, given: narrow(given)))
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), return_dict=True)[0]
    return logits[0] if narrowed else logits[tuple(at)]
