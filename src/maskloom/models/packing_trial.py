"""Tries a real model on a few packed sequences. It takes about ten forward passes, and changes no weight or seed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch

from maskloom.batch import Batch, Examples, RowShape
from maskloom.frameworks import from_numpy
from maskloom.models.calling import inference
from maskloom.models.kinds import Config, Model, config_of, max_tokens, text_config

CHECK_LENGTH = 128
SHORTEST = 12

TAKES_NO_PACKED_BATCH = "it does not take a packed batch"
MIXES = "a sequence's logits change with its neighbours"
DIFFERS = "a sequence gets other logits than it does alone"
ONE_WAY = "a first token does not see later ones"


class LaysOut(Protocol):
    """What the trial needs of a layout."""

    def batches(self, examples: Examples, batch_size: int) -> list[Batch]: ...

    def finishes(self, shape: RowShape) -> bool: ...

    def finish(self, batch: Batch, shape: RowShape) -> Batch: ...


@dataclass(frozen=True)
class Finding:
    fault: str | None = None
    doubt: str | None = None
    """Why the check was inconclusive, if it was."""
    detail: str = ""

    def __str__(self) -> str:
        found = self.fault or self.doubt or "no fault"
        return f"{found} ({self.detail})" if self.detail else found


def try_packing(
    model: Model,
    layout: LaysOut,
    seq_len: int,
    causal: bool | None = None,
    next_token: bool = False,
    is_strict: bool = False,
) -> Finding:
    """Compare sequences' logits when packed in `layout`, when their neighbours change, and when run alone.

    With `causal=None`, the direction of attention is detected from the model. With `is_strict`, half precision
    excuses no change with the neighbours: a new model's whole leak is smaller than its rounding.
    """
    seq_len = max(SHORTEST, min(seq_len, max_tokens(model) or seq_len))
    # A leak through a convolution or a recurrent state shows most in the short middle sequence.
    bounds = np.array([[0, seq_len // 3, seq_len // 3 + 3, seq_len], [0, 2, seq_len // 2, seq_len - 2]], np.int32)
    spans = [(row, slice(*ends)) for row in range(2) for ends in pairwise(bounds[row])]
    tokens, others = np.random.default_rng(0).choice(_ordinary_ids(model), (2, 2, seq_len)).astype(np.int32)
    device = next(model.parameters()).device

    def alone(ids: np.ndarray) -> torch.Tensor:
        return _logits(model(input_ids=torch.tensor(ids[None], dtype=torch.int64, device=device)))[0]

    def packed(ids: np.ndarray) -> torch.Tensor:
        shape = RowShape(seq_len=seq_len, max_per_row=3, packed=True, causal=bool(causal), next_token=next_token)
        examples = Examples.filler(shape, 2)
        examples.inputs[:], examples.bounds[:] = ids, bounds
        batch = from_numpy(layout.batches(examples, 2)[0])
        batch = {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
        batch = layout.finish(batch, shape) if layout.finishes(shape) else batch
        del batch["labels"]
        cast_masks(batch, model)
        return _logits(model(**batch)).reshape(2, seq_len, -1)

    with _trial(model) as roundings:
        # The model is someone else's code, and may fail in any way.
        try:
            expected = [alone(tokens[span]) for span in spans]
            other_end = alone(np.append(tokens[spans[0]][:2], others[spans[0]][2:]))
            hides_later = _gap(other_end[:2], expected[0][:2]) <= max(roundings)
        except Exception as error:
            expected, hides_later, failure = [], None, error
        causal = hides_later if causal is None else causal
        try:
            found = packed(tokens)
        except Exception as error:
            if not expected:
                return Finding(doubt="it does not run on input_ids", detail=brief(failure))
            return Finding(TAKES_NO_PACKED_BATCH, detail=brief(error))
        middles = [spans[1], spans[4]]
        for span in middles:
            others[span] = tokens[span]
        among_others = packed(others)
        # A control: change the sequence's own first token. If the logits don't move, a leak would not show either.
        others[1, 2] = next(token for token in tokens[1] if token != tokens[1, 2])
        changed = packed(others)
        signal = _gap(changed[1, 3:5], among_others[1, 3:5])
        others[1, 3] = next(token for token in tokens[1] if token != tokens[1, 3])
        ahead = _gap(packed(others)[1, 2], changed[1, 2]) if next_token else np.inf
    rounding = max(roundings)
    gap = max(_gap(among_others[span], found[span]) for span in middles)
    leeway = min(roundings) if is_strict else rounding
    if not gap <= leeway:
        return Finding(MIXES, detail=f"by {gap:.2g} of their size")
    # If the objective changes the direction of attention, the logits are meant to differ.
    if expected and causal == hides_later:
        gap = max(_gap(found[span], own) for span, own in zip(spans, expected, strict=True))
        if not gap <= 10 * rounding:
            return Finding(DIFFERS, detail=f"by {gap:.2g} of their size")
    if not expected and config_of(model):  # a model of the user's own may need the layout's other arrays
        return Finding(doubt="it does not run on input_ids", detail=brief(failure))
    if not signal > leeway:
        return Finding(doubt="its logits hardly depend on other tokens, so a leak would not show")
    if not ahead > rounding:
        return Finding(ONE_WAY)
    return Finding()


def cast_masks(batch: Batch, model: Model) -> None:
    """Give dense masks the model's dtype, which `model.to` changes without telling the config."""
    dtype, masks = getattr(model, "dtype", None), batch.get("attention_mask")
    if masks is None or not isinstance(dtype, torch.dtype):
        return

    def cast(mask: torch.Tensor) -> torch.Tensor:
        if mask.dtype == dtype or not mask.is_floating_point():
            return mask
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask != 0, torch.finfo(dtype).min)

    batch["attention_mask"] = {kind: cast(masks[kind]) for kind in masks} if isinstance(masks, dict) else cast(masks)


@contextmanager
def _trial(model: Model) -> Iterator[set[float]]:
    """Evaluation mode. Yields the rounding errors of the dtypes that layers are seen to use, as under autocast."""
    roundings = {2e-5}
    if next(model.parameters()).is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        roundings.add(torch.finfo(torch.float16).eps)

    def note(module: Model, inputs: tuple[torch.Tensor, ...], output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.dtype in (torch.float16, torch.bfloat16):
            roundings.add(torch.finfo(output.dtype).eps)

    with ExitStack() as stack, inference(model), torch.random.fork_rng(devices=[]):
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(note))
        yield roundings


def _ordinary_ids(model: Model) -> list[int]:
    """Token ids to test with. Some models treat padding and image tokens specially, so those are left out."""
    config: Config = getattr(model, "config", None)
    text = text_config(config)
    settings = {**getattr(config, "__dict__", {}), **getattr(text, "__dict__", {})}
    special = [value for name, value in settings.items() if name.endswith(("_token_id", "_token_index"))]
    return [token for token in range(4, min(getattr(text, "vocab_size", None) or 32, 1000)) if token not in special]


def _logits(output: Any) -> torch.Tensor:
    """The output's logits or, for a model without a head, its hidden states."""
    if isinstance(output, torch.Tensor):
        output = [output]
    values = output.values() if isinstance(output, dict) else output
    return next(value for value in values if isinstance(value, torch.Tensor) and value.ndim >= 2).float()


def _gap(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The difference, relative to the logits' size. Skips the minus infinity of tokens that are never predicted."""
    usable = expected.abs() < 1e4
    gap = ((found - expected)[usable].norm() / expected[usable].norm().clamp(min=1e-30)).item()
    return float(np.nan_to_num(gap, nan=np.inf))


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
