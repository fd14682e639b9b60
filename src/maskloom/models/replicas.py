"""Makes a model in `nn.DataParallel` return the loss that it would on one device.

DataParallel splits a batch by rows, as `Tensor.chunk` does, and returns one mean for each replica. Their plain mean
is wrong when replicas have unequal numbers of targets, and NaN when one has none.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from maskloom.batch import IGNORE, Batch
from maskloom.errors import OptionError
from maskloom.models.kinds import PAIR_LOGITS, Model

_Arguments = tuple[torch.Tensor, ...]


def count_targets(labels: torch.Tensor, causal: bool) -> torch.Tensor:
    """A causal model predicts nothing for a row's first place."""
    return ((labels[:, 1:] if causal else labels) != IGNORE).sum()


@contextmanager
def whole_batch_loss(model: Model, causal: bool, label_names: list[str]) -> Iterator[None]:
    """Within this, the model's `loss` is one number: the mean over the batch's targets, plus that over its pairs."""
    replicas = len(model.device_ids)
    labels: dict[str, torch.Tensor] = {}

    def before(_: Model, arguments: _Arguments, inputs: Batch) -> tuple[_Arguments, Batch]:
        if inputs.pop("num_items_in_batch", None) is not None and "labels" in inputs:
            raise _refusal("it can't tell whether this model divides its loss by num_items_in_batch")
        shapes = dict(_shapes("", {**dict(enumerate(arguments)), **inputs}))
        if len({shape[:1] for shape in shapes.values()}) > 1:
            raise _refusal(f"these arrays don't have the same rows: {shapes}")
        labels.clear()
        labels.update({name: inputs[name] for name in ("labels", *PAIR_LOGITS) if inputs.get(name) is not None})
        if "labels" in labels:
            inputs.update({name: _lend(array, replicas, causal and name == "labels") for name, array in labels.items()})
        return arguments, inputs

    def after(_: Model, arguments: _Arguments, inputs: Batch, outputs: Any) -> Any:
        named = isinstance(outputs, Mapping)
        if "labels" not in labels or (named and "loss" not in outputs):
            return outputs
        losses, pair_loss = outputs["loss" if named else 0], 0
        for name in labels.keys() & PAIR_LOGITS.keys():
            if named and PAIR_LOGITS[name] in outputs:
                # Each replica added its mean over pairs, which must not be weighed by targets.
                logits = outputs[PAIR_LOGITS[name]].float()
                parts = zip(logits.chunk(replicas), inputs[name].chunk(replicas), strict=True)
                losses = losses - torch.stack([cross_entropy(*part) for part in parts])
                pairs = (labels[name] != IGNORE).sum().clamp(min=1)
                pair_loss = cross_entropy(logits, labels[name], reduction="sum") / pairs
            elif name in label_names:
                raise _refusal(f"the model returns no {PAIR_LOGITS[name]}, so its two losses can't be told apart")
        targets = torch.stack([count_targets(part, causal) for part in labels["labels"].chunk(replicas)])
        if losses.shape != targets.shape:
            raise _refusal("the model's loss is not one number for each replica")
        loss = (losses * targets).sum() / targets.sum().clamp(min=1) + pair_loss
        if not named:
            return loss, *outputs[1:]
        outputs["loss"] = loss
        return outputs

    with (
        model.register_forward_pre_hook(before, with_kwargs=True),
        model.register_forward_hook(after, with_kwargs=True),
    ):
        yield


def _lend(labels: torch.Tensor, replicas: int, causal: bool) -> torch.Tensor:
    """Copy the labels, adding a dummy target for each replica with none. Its loss would be NaN, even at weight 0."""
    labels = labels.clone(memory_format=torch.contiguous_format)
    for part in labels.chunk(replicas):
        part.view(-1)[-1:].masked_fill_(count_targets(part, causal) == 0, 0)
    return labels


def _shapes(name: str, value: torch.Tensor | Batch) -> Iterator[tuple[str, tuple[int, ...]]]:
    if isinstance(value, torch.Tensor):
        yield name, tuple(value.shape)
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _shapes(f"{name}.{key}".lstrip("."), inner)


def _refusal(reason: str) -> OptionError:
    return OptionError(
        f"this process sees several GPUs, so Trainer splits each batch by rows with nn.DataParallel, but {reason}. "
        "Start one process for each GPU (torchrun --nproc-per-node=gpu train.py), or use one (CUDA_VISIBLE_DEVICES=0)."
    )
