"""`ml.hf.loss` and `ml.hf.check_packing`, which refuse a batch or a model whose loss would mean nothing."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

import torch

from maskloom.batch import IGNORE, Batch, RowShape
from maskloom.errors import OptionError, check_int
from maskloom.layouts import HuggingFace, Layout, Segments, Varlen
from maskloom.loader.suitability import check_apart
from maskloom.models import configs
from maskloom.models.fit import check_objective
from maskloom.models.kinds import Config, Model, config_of, first_position, is_causal, is_module, kind_of, unwrapped
from maskloom.models.packing_trial import CHECK_LENGTH, SHORTEST, Finding, try_packing
from maskloom.models.target_loss import unchecked_loss

_FEW_TARGETS = 8

_passed: WeakKeyDictionary[Model, set[tuple[object, ...]]] = WeakKeyDictionary()
"""For each model, the kinds of batch that it has been found to suit."""


def loss(model: Model, batch: Batch) -> torch.Tensor:
    """The mean loss over the batch's targets, as `model(**batch).loss` is, but 0 where there are none.

    With `loss_weights`, it is the weighted sum over the targets, divided by `loss_denominator`.
    A model with a pair head adds its mean over the batch's pairs, packed or not. A model that is not known, or is
    compiled, is simply called. A batch is refused if its objective does not suit the model, or if it would leak.
    """
    if not isinstance(batch.get("labels"), torch.Tensor):
        raise OptionError('this takes a batch whose `labels` are a tensor. Use layout="hf" and framework="torch".')
    _check_batch(model, batch)
    return unchecked_loss(model, batch)


def _check_batch(model: Model, batch: Batch) -> None:
    """Each kind of batch is checked once. On the CPU, where reading labels stalls nothing, they are read every time."""
    inner = unwrapped(model)
    config = config_of(inner)
    if config is None or "input_ids" not in batch:
        return
    labels, mask = batch["labels"], batch.get("attention_mask")
    kind = *batch, labels.shape[1:], getattr(mask, "ndim", None), config._attn_implementation
    is_new = kind not in _passed.setdefault(inner, set())
    if not (is_new or labels.is_cpu):
        return
    shape = _shape_of(batch, config)
    if shape is not None:
        check_objective(inner, shape)
        layout = _joining_layout(batch, config, shape) if is_new else None
        if layout is not None:
            check_apart(inner, layout, shape)
        _passed[inner].add(kind)


def _shape_of(batch: Batch, config: Config) -> RowShape | None:
    """A batch is a plain dict, so its labels must show the objective. None if they are too few to show it."""
    inputs, labels, mask = batch["input_ids"], batch["labels"], batch.get("attention_mask")
    seq_len = batch.get("max_length_q", inputs.shape[1])
    if labels.shape != inputs.shape:
        return RowShape(seq_len=seq_len, target_len=labels.shape[1])
    targets = labels != IGNORE
    count, hidden = int(targets.sum()), int((targets & (labels != inputs)).sum())
    if kind_of(config) == "encoder-decoder":  # its labels may be as wide as its inputs by chance
        is_own_text = 2 * hidden > count and bool(targets[:, 0].any())
        return RowShape(seq_len=seq_len, target_len=seq_len * is_own_text) if count else None
    if hidden:
        return RowShape(seq_len=seq_len, next_token=batch.get("use_cache") is False)
    tokens = int(mask.sum()) if isinstance(mask, torch.Tensor) and mask.ndim == 2 else labels.numel()
    if is_causal(config) or (count >= _FEW_TARGETS and 2 * count > tokens):
        return RowShape(seq_len=seq_len, causal=True) if count else None
    return None


def _joining_layout(batch: Batch, config: Config, shape: RowShape) -> Layout | None:
    """The layout that this batch has, if that leaves it to the model to keep sequences apart."""
    mask = batch.get("attention_mask")
    if "segment_ids" in batch:
        return Segments()
    if "cu_seq_lens_q" in batch:
        if shape.causal and len(batch["cu_seq_lens_q"]) == 2:  # a single sequence
            return None
        # The hf layout's arrays are the same, but for where some models' positions start.
        suits = configs.reads_lengths(config)
        if suits and first_position(config):
            suits = bool(batch["position_ids"][batch["input_ids"] != config.pad_token_id].all())
        return HuggingFace(config) if suits else Varlen()
    if isinstance(mask, Mapping) or (isinstance(mask, torch.Tensor) and mask.ndim == 4):
        return HuggingFace(config)
    return None


def check_packing(model: Model, *, seq_len: int = CHECK_LENGTH) -> None:
    """Raise an `OptionError` unless the model gives packed sequences the logits that they get alone.

    After that, loaders in this process may pack for the model's config. The check sees no further than
    `seq_len`, so give your own if the model has windows or chunks that its config does not name in the usual way.
    """
    config = config_of(model)
    if config is None or not is_module(model):
        raise OptionError(f"check_packing takes a Hugging Face model, not a {type(model).__name__}.")
    seq_len = check_int("seq_len", seq_len, SHORTEST)
    feature = configs.leaky_feature(config, seq_len)
    finding = Finding(feature) if feature else try_packing(model, HuggingFace(config), seq_len)
    if finding.doubt:
        raise OptionError(f"{type(model).__name__} can't be checked: {finding}. Use pack=False.")
    if finding.fault:
        raise OptionError(f"{type(model).__name__} can't keep packed sequences apart: {finding}. Use pack=False.")
    configs.record_check(config)
