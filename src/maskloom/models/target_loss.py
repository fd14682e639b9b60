"""A batch's loss, without logits for the places that are not scored.

A masked model scores about 15% of its places, yet its own forward pass makes a whole vocabulary of logits for every
one. A hook hands its head the targets' hidden states alone. The model is still called through all its wrappers, so
DDP, FSDP, autocast and adapters work as usual.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from maskloom.batch import IGNORE, Batch
from maskloom.errors import OptionError
from maskloom.models.kinds import PAIR_HEADS, PAIR_LOGITS, Model, config_of, is_causal, nesting, stock_class
from maskloom.models.replicas import count_targets, whole_batch_loss

_FAMILIES = (
    "Albert",
    "Bert",
    "Camembert",
    "Deberta",
    "DebertaV2",
    "DistilBert",
    "Electra",
    "ModernBert",
    "Roberta",
    "XLMRoberta",
)
_PAIR_MODELS = {head.model_class for head in PAIR_HEADS.values()}
_KNOWN = {*(f"{family}ForMaskedLM" for family in _FAMILIES), *_PAIR_MODELS}
"""Forward passes whose head treats each place by itself, and whose loss is plain cross-entropy."""
_FOR_THE_LOSS = {"labels", "cls_positions", "loss_weights", "loss_denominator", *PAIR_LOGITS}
_FOR_THE_LOSS |= {"target_places", "target_labels", "pair_weight"}  # which a run adds on the host


def loss_size(batch: Batch, causal: bool) -> Tensor:
    """How many tokens the batch's loss is a mean over."""
    return batch["loss_denominator"] if "loss_denominator" in batch else count_targets(batch["labels"], causal)


def unchecked_loss(model: Model, batch: Batch) -> Tensor:
    """`ml.hf.loss`, for a caller that has checked the batch's loader against the model."""
    inner = known_model(model)
    if inner is None:
        return weighted_loss(model, batch)[0] if "loss_weights" in batch else _own_loss(model, batch)
    has_pair_head, (places, targets) = stock_class(inner) in _PAIR_MODELS, _targets_of(batch)
    firsts = batch.get("cls_positions") if has_pair_head else None
    with inner.base_model.register_forward_hook(partial(_keep_targets, places, firsts)):
        token_logits, *others = model(**inputs_of(batch), return_dict=True).values()
    total = _token_loss(token_logits, batch, places, targets)
    if has_pair_head:
        labels = next((batch[name] for name in PAIR_LOGITS if name in batch), None)
        # Without pairs the head still joins the graph, or DDP would wait for its gradient.
        pair_loss = 0 * others[0].sum() if labels is None else mean_loss(others[0], labels)
        total = total + batch.get("pair_weight", 1) * pair_loss
    return total


def _targets_of(batch: Batch) -> tuple[Tensor, Tensor]:
    """The targets' places in the flattened batch, and their labels. Finding them here makes the host wait."""
    if "target_places" in batch:
        return batch["target_places"], batch["target_labels"]
    labels = batch["labels"].flatten()
    places = (labels != IGNORE).nonzero()[:, 0]
    return places, labels[places]


def _at(values: Tensor, places: Tensor) -> Tensor:
    return values.flatten(0, 1).index_select(0, places.to(values.device))


def weighted_loss(model: Model, batch: Batch) -> tuple[Tensor, Any]:
    """The loss, and the model's output. No model's own loss reads `loss_weights`, so all logits are computed."""
    pair_labels = [name for name in PAIR_LOGITS if name in batch]
    if pair_labels:
        raise OptionError(f"{type(model).__name__} can't score {pair_labels[0]} beside loss_weights. Leave pairs out.")
    (places, targets), output = _targets_of(batch), model(**inputs_of(batch))
    logits = output
    if not isinstance(output, Tensor):
        logits = output["logits" if isinstance(output, Mapping) else 0]
    return _token_loss(_at(logits, places), batch, places, targets), output


def inputs_of(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name not in _FOR_THE_LOSS}


def known_model(model: Model) -> "Model | None":
    """The model inside wrappers that only pass a call on, or None if its head is not known."""
    *wrappers, inner = nesting(model)
    # Compiled code would keep the first batch's hook.
    compiled = any(getattr(each, "_compiled_call_impl", None) for each in (*wrappers, inner))
    return inner if stock_class(inner) in _KNOWN and all(map(_passes_on, wrappers)) and not compiled else None


def _passes_on(wrapper: Model) -> bool:
    if type(wrapper).__module__.startswith("peft."):
        return not wrapper.active_peft_config.is_prompt_learning
    return type(wrapper).__name__ in ("DistributedDataParallel", "FullyShardedDataParallel")


def _keep_targets(places: Tensor, firsts: Tensor | None, encoder: Model, _: Any, output: Any) -> None:
    hidden = output.last_hidden_state
    if firsts is not None:  # the model's pooler has read only each row's first token
        output.pooler_output = pooled(encoder, hidden, firsts)
    output.last_hidden_state = _at(hidden, places)[None]


def pooled(encoder: Model, hidden: Tensor, firsts: Tensor) -> Tensor:
    """[B·K, H]: the pooler's output for each of a row's sequences."""
    states = hidden.gather(1, firsts[..., None].expand(-1, -1, hidden.shape[-1])).flatten(0, 1)
    if hasattr(encoder, "pooler_activation"):  # ALBERT
        return encoder.pooler_activation(encoder.pooler(states))
    return encoder.pooler(states[:, None])


def _token_loss(logits: Tensor, batch: Batch, places: Tensor, targets: Tensor) -> Tensor:
    """The loss, from the logits of the targets only."""
    if "loss_weights" not in batch:
        return mean_loss(logits, targets)
    total = (_losses(logits, targets) * _at(batch["loss_weights"], places).to(logits.device)).sum()
    return total / batch["loss_denominator"].clamp(min=1).to(logits.device)


def mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return _losses(logits, labels).sum() / (labels != IGNORE).sum().clamp(min=1).to(logits.device)


def _losses(logits: Tensor, labels: Tensor) -> Tensor:
    logits, labels = logits.flatten(0, -2), labels.flatten().to(logits.device, torch.int64)
    return cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels, reduction="none")


def _own_loss(model: Model, batch: Batch) -> Tensor:
    if "cls_positions" in batch:
        raise OptionError(
            f"{type(model).__name__} is called as it is, and so can't score packed pairs. Use pack=False, or a "
            "BertForPreTraining or AlbertForPreTraining that is not compiled."
        )
    config = next(filter(None, map(config_of, model.modules())), None)  # it may be part of the user's own module
    causal, labels = bool(config and is_causal(config)), batch["labels"]
    has_targets = (labels[:, int(causal) :] != IGNORE).any()
    # A mean over no targets is NaN, so such a batch gets a dummy target, and its loss is multiplied by 0.
    lent = {name: batch[name].clone() for name in ("labels", *PAIR_LOGITS) if name in batch}
    for values in lent.values():
        values.view(-1)[-1:].masked_fill_(~has_targets, 0)
    splits = isinstance(model, torch.nn.DataParallel) and len(model.device_ids) > 1
    with whole_batch_loss(model, causal, []) if splits else nullcontext():
        output = model(**{**batch, **lent})
    if isinstance(output, Mapping) and output.get("loss") is None:
        raise OptionError(f"{type(model).__name__} gives no loss. Load it with a head, as AutoModelForMaskedLM does.")
    own: Tensor = output["loss" if isinstance(output, Mapping) else 0]
    return own * has_targets.to(own.device)
