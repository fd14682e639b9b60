"""`ml.hf.loss` and `ml.hf.check_packing`, which refuse a batch or a model whose loss would mean nothing."""

import math
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import torch
from torch.nn.functional import pad

from maskloom.batch import IGNORE, Batch, RowShape
from maskloom.errors import OptionError, check_int
from maskloom.layouts import HuggingFace, Layout, Segments, Varlen
from maskloom.loader.suitability import check_apart
from maskloom.models import configs
from maskloom.models.fit import check_objective
from maskloom.models.kinds import (
    Config,
    Model,
    config_of,
    first_position,
    is_causal,
    is_module,
    kind_of,
    text_config,
    unwrapped,
)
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
    """Each kind of batch is tried once. On the CPU, where reading labels stalls nothing, they are read every time."""
    inner = unwrapped(model)
    config = config_of(inner)
    # A Hugging Face model may lie inside a module of the user's own.
    may_join = "cu_seq_lens_q" in batch and is_module(inner) and any(map(config_of, inner.modules()))
    if "input_ids" not in batch or not (config or may_join):
        return
    labels, mask = batch["labels"], batch.get("attention_mask")
    settings = [getattr(config, name, None) for name in ("_attn_implementation", "use_cache")]
    kind = *batch, labels.shape[1:], getattr(mask, "ndim", None), len(batch.get("cu_seq_lens_q", ())) == 2, *settings
    is_new = kind not in _passed.setdefault(inner, set())
    if is_new or labels.is_cpu:
        shape = _shape_of(batch, config) if config else None
        if shape is not None:
            check_objective(inner, shape)
        rows = shape or RowShape(seq_len=labels.shape[1], causal=bool(config and is_causal(config)))
        layout = _joining_layout(batch, config, rows) if is_new else None
        if layout is not None:
            check_apart(inner, layout, rows, knows_direction=config is not None)
        if shape is not None or config is None:
            _passed[inner].add(kind)
    if config is not None and "position_ids" in batch and ("cu_seq_lens_q" in batch or _has_dense_masks(batch)):
        _check_made_for(config, batch)


def _check_made_for(config: Config, batch: Batch) -> None:
    """Batches for two models can be of one kind, and short sequences hide a wrong window. So every batch is read."""
    positions, mask, first = batch["position_ids"], batch.get("attention_mask"), first_position(config)
    if positions.shape != batch["input_ids"].shape or positions.shape[1] < 2:
        return
    goes_on = positions.diff() == 1
    faults = {f"its positions don't start at {first}": (goes_on[:, 0] & (positions[:, 0] != first)).any()}
    if _has_dense_masks(batch):
        # A window or a chunk shows in whether a token sees the first of its sequence.
        places = torch.arange(positions.shape[1], device=positions.device)
        starts = pad(torch.where(goes_on, 0, places[1:]), (1, 0)).cummax(1).values
        for layers, reach in _reaches(config, "use_cache" in batch or bool(is_causal(config))).items():
            own = mask.get(layers) if isinstance(mask, Mapping) and configs.layer_kinds(text_config(config)) else mask
            if not isinstance(own, torch.Tensor) or configs.uses_flash(config):
                raise _other_model(config, "it takes no such masks")
            if own.shape == (len(positions), 1, len(places), len(places)):
                entries = own[:, 0].gather(2, starts[..., None].to(own.device))[..., 0].to(starts.device)
                sees = entries > -1e4 if entries.is_floating_point() else entries.bool()
                is_wrong = (
                    (sees != (places - starts <= reach)) & (starts < places) & (positions - first == places - starts)
                )
                faults[f"its masks reach otherwise than the model's {layers} layers"] = is_wrong.any()
    for fault, is_found in zip(faults, torch.stack(list(faults.values())).tolist(), strict=True):
        if is_found:
            raise _other_model(config, fault)


def _reaches(config: Config, of_decoder: bool) -> dict[str, float]:
    """For each kind of attention layer that the model has, how far into a sequence a token still sees its first."""
    text = text_config(config)
    sliding, kinds = configs.sliding_reach(text, of_decoder), configs.layer_kinds(text)
    reaches = {"full_attention": math.inf, "sliding_attention": math.inf if sliding is None else sliding}
    if "chunked_attention" in kinds:
        reaches["chunked_attention"] = text.attention_chunk_size - 1
    kinds = kinds & reaches.keys() or {"full_attention" if sliding is None else "sliding_attention"}
    return {kind: reaches[kind] for kind in sorted(kinds)}


def _has_dense_masks(batch: Batch) -> bool:
    mask = batch.get("attention_mask")
    return isinstance(mask, Mapping) or getattr(mask, "ndim", None) == 4


def _other_model(config: Config, fault: str) -> OptionError:
    return OptionError(
        f"this packed batch was not made for this {config.model_type} model: {fault}. Give its Loader model=model. "
        "If you changed the batch on purpose, take model(**batch).loss."
    )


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
    if "segment_ids" in batch:
        return Segments()
    if "cu_seq_lens_q" in batch:
        if shape.causal and len(batch["cu_seq_lens_q"]) == 2:  # a single sequence
            return None
        # The hf layout's arrays are the same, but for where some models' positions start.
        suits = config is not None and configs.reads_lengths(config)
        if suits and first_position(config):
            suits = bool(batch["position_ids"][batch["input_ids"] != config.pad_token_id].all())
        return HuggingFace(config) if suits else Varlen()
    return HuggingFace(config) if _has_dense_masks(batch) else None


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
