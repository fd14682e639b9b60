"""One pass of the model over some rows. All that it takes to count is counted on the host, so no pass waits."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from maskloom.batch import IGNORE, Batch, Examples
from maskloom.frameworks.delivery import converted
from maskloom.layouts import Layout
from maskloom.models.calling import argument_names
from maskloom.models.configs import PACKED_ATTENTION
from maskloom.models.kinds import Model
from maskloom.models.target_loss import known_model, unchecked_loss


def targets_in(rows: Examples) -> int:
    """What the loss of these rows is a mean over."""
    if rows.loss_counts is not None:
        return int(rows.loss_counts.sum())
    return int(np.count_nonzero(rows.labels[:, int(rows.shape.causal) :] != IGNORE))


def blanked(rows: Examples, chosen: np.ndarray) -> Examples:
    """Turn the chosen rows into padding. Inputs are cleared too: NaNs would spoil the gradient even with no targets."""
    rows.inputs[chosen], rows.labels[chosen], rows.pair_labels[chosen] = rows.shape.pad_id, IGNORE, IGNORE
    if rows.loss_counts is not None:
        rows.loss_counts[chosen] = 0
    return rows


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy to CUDA waits for all queued work, unless it is from pinned memory."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(kw_only=True)
class Passes:
    module: Model
    layout: Layout
    device: torch.device
    dtype: torch.dtype
    """For autocast."""
    has_fixed_shapes: bool = False
    """Whether all passes of one size get arrays of the same shapes, for compiled code and for a device's caches."""

    def __post_init__(self) -> None:
        self._options: Batch = {"use_cache": False} if "use_cache" in argument_names(self.module) else {}

    def cut(self, rows: Examples, size: int) -> list[Examples]:
        """Passes of `size` rows. Those without targets are left out, but one always stays."""
        parts = [rows[start : start + size] for start in range(0, len(rows), size)]
        if self.has_fixed_shapes and len(parts[-1]) < size:
            places = np.arange(size)
            parts[-1] = blanked(parts[-1][places % len(parts[-1])], places >= len(parts[-1]))
        return [part for part in parts if targets_in(part)] or parts[:1]

    def summed_loss(self, model: Model, rows: Examples, whole: Examples | None = None, edges: int = 1) -> torch.Tensor:
        """These rows' share of the mean loss of the batch `whole`, times that batch's targets.

        `model` is the module or its wrapper. Fixed shapes have `edges` for sequences, or twice as many until they fit.
        """
        batch, targets = self._batch(rows, edges), targets_in(rows)
        if whole is not None and rows.shape.pair_task and known_model(model):
            own, all_pairs = (int((each.pair_labels != IGNORE).sum()) for each in (rows, whole))
            batch["pair_weight"] = own / max(1, all_pairs) * targets_in(whole) / max(1, targets)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return unchecked_loss(model, batch).float() * targets

    def _batch(self, rows: Examples, edges: int) -> Batch:
        shape, has_known_head = rows.shape, known_model(self.module) is not None
        reads_edges = self.module.config._attn_implementation == PACKED_ATTENTION
        if self.has_fixed_shapes and reads_edges and (has_known_head or not shape.pair_task):
            shape = replace(shape, packed=True)  # so that unpacked rows get the kernel too
        batch = self.layout.batches(replace(rows, shape=shape), len(rows))[0] | self._options
        if has_known_head or shape.weighted:
            labels = batch["labels"].ravel()
            places = np.flatnonzero(labels != IGNORE)
            spare = _target_room(rows, len(places), edges) - len(places) if self.has_fixed_shapes else 0
            batch["target_places"] = np.pad(places, (0, spare))
            batch["target_labels"] = np.pad(labels[places], (0, spare), constant_values=IGNORE)
        if self.has_fixed_shapes and "cu_seq_lens_q" in batch:
            own = batch["cu_seq_lens_q"]
            while edges < len(own):
                edges *= 2
            batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = np.pad(own, (0, edges - len(own)), "edge")
            batch["max_length_q"] = batch["max_length_k"] = shape.seq_len
        if reads_edges and "cu_seq_lens_q" in batch:
            # Without a mask, transformers reads the positions on the host to make one, and warns of padding.
            batch["attention_mask"] = np.zeros((1, 1, 1, 1), np.float32)
        batch = converted(batch, lambda array, _: to_device(array, self.device))
        return self.layout.finish(batch, shape) if self.layout.finishes(shape) else batch


def _target_room(rows: Examples, targets: int, sequences: int) -> int:
    """A packed row's limit has a spare target for each sequence that it could hold, and most rows hold far fewer."""
    shape = rows.shape
    most = max(targets, len(rows) * min(shape.seq_len, shape.max_predictions or shape.seq_len))
    if not (shape.packed and shape.max_predictions) or shape.max_predictions == shape.seq_len:
        return most
    usual = len(rows) * (shape.max_predictions - shape.max_per_row) + sequences
    return usual if targets <= usual < most else most
