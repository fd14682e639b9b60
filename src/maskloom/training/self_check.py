"""Holds a run's fast path to the plain one, on the user's own device. It changes no weight, and keeps no gradient."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from maskloom.batch import IGNORE, Examples
from maskloom.models.configs import PACKED_ATTENTION_TYPES
from maskloom.models.kinds import Model
from maskloom.models.packing_trial import brief
from maskloom.training.passes import Passes

LENGTH = 256
"""Rows are cut to this, since the plain path's memory grows with the square."""


class SelfCheck:
    """A path may be a few times as far from the plain path in float32 as that path is itself in the run's precision."""

    def __init__(self, passes: Passes, rows: Examples) -> None:
        module = passes.module
        is_known = module.config.model_type in PACKED_ATTENTION_TYPES  # others may need their rows whole
        self._passes, self._rows = passes, _shortened(rows) if is_known else rows[:1]
        plain = replace(passes, has_fixed_shapes=False)
        with attending(module, "eager" if is_known else module.config._attn_implementation):
            self._exact = self._results(replace(plain, dtype=torch.float32))
            rounding = self._gaps(plain)
        floor = 1e-3 if passes.dtype == torch.float32 else 0.02
        self._allowed = (4 * rounding + floor * _norms(self._exact.values())).nan_to_num(torch.inf)

    def fault(self) -> str | None:
        """What is wrong with the path that the module has now, if anything."""
        gaps = self._gaps(self._passes)
        wrong = (~(gaps <= self._allowed)).nonzero().flatten().tolist()
        if not wrong:
            return None
        name, exact = list(self._exact.items())[wrong[0]]
        return f"{name} is {float(gaps[wrong[0]]) / max(float(exact.norm()), 1e-30):.1%} off the plain path's"

    def _gaps(self, passes: Passes) -> torch.Tensor:
        return _norms(found - self._exact[name] for name, found in self._results(passes).items())

    def _results(self, passes: Passes) -> dict[str, torch.Tensor]:
        module = passes.module.eval()
        trained = {name: weights for name, weights in module.named_parameters() if weights.requires_grad}
        loss = passes.summed_loss(module, self._rows)
        gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
        matrices = {f"the gradient of {name}": each for name, each in zip(trained, gradients, strict=True)}
        # Vectors are judged together, since a key's bias has no gradient but rounding.
        vectors = [matrices.pop(name).flatten() for name in list(matrices) if matrices[name].ndim < 2]
        others = torch.cat(vectors) if vectors else loss.new_zeros(1)
        return {"the loss": loss.detach(), **matrices, "the gradient of the biases and norms": others}


def failure_of(attempt: Callable[[], str | None]) -> str | None:
    """A kernel, a compiler or a user's model may fail in any way."""
    try:
        return attempt()
    except Exception as error:
        return brief(error)


@contextmanager
def attending(module: Model, attention: str) -> Iterator[None]:
    own = module.config._attn_implementation
    try:
        if attention != own:
            module.set_attn_implementation(attention)
        yield
    finally:
        if module.config._attn_implementation != own:
            module.set_attn_implementation(own)


def _norms(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.stack([each.float().norm() for each in tensors]).cpu()


def _shortened(rows: Examples) -> Examples:
    length = min(LENGTH, rows.shape.seq_len)
    rows = rows[: 2 * LENGTH // length]
    return replace(
        rows,
        shape=replace(rows.shape, seq_len=length),
        inputs=rows.inputs[:, :length].copy(),
        labels=rows.labels[:, :length].copy(),
        bounds=rows.bounds.clip(max=length),
        second_starts=rows.second_starts.clip(max=length),
        pair_labels=np.where(rows.bounds[:, :-1] < length, rows.pair_labels, IGNORE),
        loss_weights=None if rows.loss_weights is None else rows.loss_weights[:, :length].copy(),
    )
