"""Muon for a model's hidden matrices. It runs inside AdamW's step, so a run has one optimizer to scale and to save."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim._muon import DEFAULT_A, DEFAULT_B, DEFAULT_C, DEFAULT_NS_STEPS, EPS, muon
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

MOMENTUM = 0.95
_QUERY_KEY_VALUE = ("Wqkv", "c_attn", "qkv", "qkv_proj", "in_proj", "query_key_value")
_GATE_AND_INPUT = ("Wi", "gate_up_proj")

Cuts = dict[torch.Tensor, tuple[list[int], int]]
"""For each matrix, the sizes of the projections that are fused in it, and the axis along which they lie."""


def hidden_matrices(model: torch.nn.Module) -> Cuts:
    """The trained weights of linear layers in the model's stacks of layers. No embedding or head is in one."""
    shared = {each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)}
    stacks = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    found: Cuts = {}
    for name, layer in (named for stack in stacks for named in stack.named_modules()):
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer.weight.requires_grad and layer.weight not in shared:
            axis = int(isinstance(layer, Conv1D))
            outputs, inputs = layer.weight.shape[axis], layer.weight.shape[1 - axis]
            found[layer.weight] = _fused_sizes(name.rpartition(".")[2], outputs, inputs), axis
    return found


def _fused_sizes(name: str, outputs: int, inputs: int) -> list[int]:
    if name in _QUERY_KEY_VALUE and outputs > inputs and (outputs - inputs) % 2 == 0:
        return [inputs, *[(outputs - inputs) // 2] * 2]  # heads may share their keys and values
    if name in _GATE_AND_INPUT and outputs % 2 == 0:
        return [outputs // 2] * 2
    return [outputs]


@torch.no_grad()
def muon_step(cuts: Cuts, optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Update the matrices, which are in the first group, and take their gradients away so that AdamW skips them."""
    pieces: tuple[list[torch.Tensor], ...] = [], [], []
    for weights, (sizes, axis) in cuts.items():
        if weights.grad is None:
            continue
        state = optimizer.state[weights]
        if not state:  # AdamW loads no state that lacks a step
            state.update(momentum_buffer=torch.zeros_like(weights), step=torch.zeros((), device=weights.device))
        for listed, whole in zip(pieces, (weights, weights.grad, state["momentum_buffer"]), strict=True):
            listed.extend(whole.split(sizes, axis))
        weights.grad = None
    group = optimizer.param_groups[0]
    with _Float32WhereFaster():
        muon(
            *pieces,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            momentum=MOMENTUM,
            nesterov=True,
            ns_coefficients=(DEFAULT_A, DEFAULT_B, DEFAULT_C),
            ns_steps=DEFAULT_NS_STEPS,
            eps=EPS,
            adjust_lr_fn="match_rms_adamw",  # so that one rate suits both optimizers
            has_complex=False,
        )


class _Float32WhereFaster(TorchFunctionMode):
    """torch's Muon iterates in bfloat16, which most CPUs and older GPUs only emulate."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> object:
        if func is torch.Tensor.bfloat16 and not (args[0].is_cuda and torch.cuda.is_bf16_supported(False)):
            return args[0]
        return func(*args, **(kwargs or {}))
