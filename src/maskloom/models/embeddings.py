"""Gives a model rows for new tokens. `resize_token_embeddings` misses some heads' biases, and shrinks padded tables."""

import copy
from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from maskloom.models.kinds import unwrapped
from maskloom.models.loading import quietly


def grow_vocabulary(model: PreTrainedModel, first: int, old_pieces: Sequence[Sequence[int]]) -> None:
    """In place, so tied weights stay tied. Token `first + n` starts at the mean of `old_pieces[n]`, in every table."""
    model = unwrapped(model)
    text, probe = model.config.get_text_config(), copy.deepcopy(model.config)
    # A size alone can't tell which weights go by token: a model may have as many positions as tokens.
    probe.get_text_config().vocab_size += 1
    with quietly(), torch.device("meta"):
        shapes = {name: values.shape for name, values in type(model)(probe).state_dict().items()}
    size, stored = max(text.vocab_size, first + len(old_pieces)), model.state_dict(keep_vars=True)
    tables = {values: shapes[name] for name, values in stored.items() if shapes.get(name, values.shape) != values.shape}
    for values, shape in tables.items():
        axis = int(shape[0] == values.shape[0])
        rows = values.detach().movedim(axis, 0)
        new = [rows[list(pieces)].mean(0, keepdim=True) for pieces in old_pieces]
        grown = torch.cat([rows[:first], *new, rows[first + len(new) :]]).movedim(0, axis).contiguous()
        values.data, values.grad = grown, None
    for module in model.modules():
        if getattr(module, "vocab_size", None) == text.vocab_size:
            module.vocab_size = size
        if isinstance(module, torch.nn.Embedding):
            module.num_embeddings = len(module.weight)
        elif isinstance(module, torch.nn.Linear):
            module.out_features = len(module.weight)
    text.vocab_size = size
