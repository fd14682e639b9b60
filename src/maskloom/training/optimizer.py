"""A run's optimizer, and its state as a file with no pickle."""

from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from maskloom.training.muon import hidden_matrices, muon_step
from maskloom.training.run_state import Method

_FILE = "optimizer.safetensors"


def new_optimizer(model: torch.nn.Module, method: Method) -> torch.optim.Optimizer:
    trained = [weights for weights in model.parameters() if weights.requires_grad]
    groups = [
        {"params": [weights for weights in trained if weights.ndim > 1], "weight_decay": method.weight_decay},
        {"params": [weights for weights in trained if weights.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=method.betas, eps=1e-6, fused=True)
    if method.optimizer == "muon":
        optimizer.register_step_pre_hook(partial(muon_step, hidden_matrices(model)))
    return optimizer


def save_optimizer(folder: Path, optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
    """Each tensor is named for its weights and its part, as in `bert.pooler.dense.bias/exp_avg`."""
    names, states = _names(optimizer, model), optimizer.state_dict()["state"]
    tensors = {f"{names[number]}/{part}": values for number, state in states.items() for part, values in state.items()}
    save_file({name: values.contiguous() for name, values in tensors.items()}, folder / _FILE)


def load_optimizer(folder: Path, optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
    numbers = {name: number for number, name in enumerate(_names(optimizer, model))}
    states: dict[int, dict[str, torch.Tensor]] = {}
    for key, values in load_file(folder / _FILE).items():
        name, _, part = key.rpartition("/")
        states.setdefault(numbers[name], {})[part] = values.clone()  # or it would change the mapped file's pages
    optimizer.load_state_dict({**optimizer.state_dict(), "state": states})


def _names(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> list[str]:
    """Of the weights, in the order in which the optimizer numbers them."""
    names = {weights: name for name, weights in model.named_parameters()}
    return [names[weights] for group in optimizer.param_groups for weights in group["params"]]
