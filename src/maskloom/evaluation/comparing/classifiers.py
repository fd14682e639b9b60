"""Classifiers on a model's mean-pooled states. Every type of model gets the same head, so none has a head start."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, get_linear_schedule_with_warmup

from maskloom.evaluation.batches import padded
from maskloom.evaluation.comparing.word_scores import Advance, batch_tokens

STEP_EXAMPLES = 16
_HEAD_RATE = 1e-3
"""The head starts at 0, and has much further to go than the body."""

Rows = Sequence[np.ndarray]


def _pooled(
    model: PreTrainedModel, rows: Rows, chosen: np.ndarray, advance: Advance
) -> Iterator[tuple[list[int], Tensor]]:
    """Batches of about equal tokens: the numbers of some chosen rows, and the mean of each one's last states."""
    body = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    waiting = sorted(chosen.tolist(), key=lambda number: -len(rows[number]))
    while waiting:
        width = len(rows[waiting[0]])
        # A row that would be half padding waits for a narrower batch.
        numbers = [each for each in waiting[: max(1, batch_tokens(model) // width)] if 2 * len(rows[each]) > width]
        del waiting[: len(numbers)]
        pad = getattr(model.config, "pad_token_id", None) or 0
        ids = torch.as_tensor(padded([rows[each] for each in numbers], (len(numbers), width), pad), device=model.device)
        lengths = torch.tensor([[len(rows[each])] for each in numbers], device=model.device)
        mask = (torch.arange(width, device=model.device) < lengths).long()
        states = body(input_ids=ids, attention_mask=mask)[0]
        yield numbers, (states * mask[..., None]).sum(1) / lengths
        advance(sum(len(rows[each]) for each in numbers))


@torch.no_grad()
def _features(model: PreTrainedModel, rows: Rows, advance: Advance) -> Tensor:
    numbers, states = zip(*_pooled(model.eval(), rows, np.arange(len(rows)), advance), strict=True)
    return torch.cat(states)[np.argsort(np.concatenate(numbers)).tolist()]


def probed(model: PreTrainedModel, train: Rows, labels: np.ndarray, test: Rows, advance: Advance) -> np.ndarray:
    """The test rows' classes, by logistic regression. It has one best fit, so it needs no seed."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=2000))
    probe.fit(_features(model, train, advance).cpu().numpy(), labels)
    return probe.predict(_features(model, test, advance).cpu().numpy())


def fine_tuned(
    model: PreTrainedModel,
    train: Rows,
    labels: np.ndarray,
    test: Rows,
    epochs: int,
    rate: float,
    seed: int,
    advance: Advance,
) -> np.ndarray:
    """The test rows' classes, after the last step. `model` is trained in place."""
    width = _features(model, train[:1], lambda tokens: None).shape[1]
    random, targets = np.random.default_rng(seed), torch.as_tensor(labels, device=model.device)
    steps = math.ceil(len(train) / STEP_EXAMPLES)
    gpus = [model.device] if model.device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.enable_grad():
        torch.manual_seed(seed)
        head = torch.nn.Linear(width, int(labels.max()) + 1, device=model.device)
        torch.nn.init.zeros_(head.weight)
        weights = list(model.train().requires_grad_().parameters())
        groups = [{"params": weights}, {"params": head.parameters(), "lr": _HEAD_RATE}]
        optimizer = torch.optim.AdamW(groups, lr=rate, fused=True)
        schedule = get_linear_schedule_with_warmup(optimizer, epochs * steps // 10, epochs * steps)
        for _ in range(epochs):
            for chosen in np.array_split(random.permutation(len(train)), steps):
                for numbers, states in _pooled(model, train, chosen, advance):
                    loss = torch.nn.functional.cross_entropy(head(states), targets[numbers], reduction="sum")
                    (loss / len(chosen)).backward()
                torch.nn.utils.clip_grad_norm_([*weights, *head.parameters()], 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
    return head(_features(model, test, advance)).argmax(-1).cpu().numpy()
