"""torch's flash operator for the CPU, written plainly, so that the GPU's path runs without one."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch

from maskloom.models import attention


def _sequences(query, key, edges, longest, dropout, causal, seed, scale, left, right):
    """Each one's rows, its probabilities [heads, L, L], and the factors that dropout gives them."""
    assert edges.dtype == torch.int32 and edges[0] == 0 and edges[-1] == len(query) and edges.diff().max() <= longest
    random = torch.Generator().manual_seed(int(seed[0]))
    for start, end in pairwise(edges.unique().tolist()):
        rows, places = slice(start, end), torch.arange(end - start)
        behind = places[:, None] - places
        seen = (behind <= (longest if left is None else left)) & (-behind <= (longest if right is None else right))
        scores = torch.einsum("qhd,khd->hqk", query[rows], key[rows]) * scale
        shares = scores.masked_fill(~(seen & (behind >= 0) if causal else seen), -torch.inf).softmax(-1)
        yield rows, shares, (torch.rand(shares.shape, generator=random) >= dropout) / (1 - dropout) if dropout else 1


def _for_each_head(states, query):
    return states.float().repeat_interleave(query.shape[1] // states.shape[1], 1)


def _settings(query, scale=None, window_size_left=None, window_size_right=None):
    return scale or query.shape[-1] ** -0.5, window_size_left, window_size_right


def forward(query, key, value, edges, _, longest, __, dropout, causal, ___, **options):
    assert query.dtype == key.dtype == value.dtype and query.stride(-1) == 1
    output, seed = torch.zeros_like(query), torch.randint(1 << 62, (2,))
    key, value, settings = _for_each_head(key, query), _for_each_head(value, query), _settings(query, **options)
    for rows, shares, kept in _sequences(query.float(), key, edges, longest, dropout, causal, seed, *settings):
        output[rows] = torch.einsum("hqk,khd->qhd", shares * kept, value[rows])
    return output, torch.zeros(query.shape[1], len(query)), seed, torch.zeros(()), torch.zeros(0)


def backward(above, query, key, value, _, __, edges, ___, longest, ____, dropout, causal, seed, _____, **options):
    given, settings = (query, key, value), _settings(query, **options)
    above, query, key, value = (_for_each_head(states, query) for states in (above, *given))
    gradients = torch.zeros(3, *query.shape)
    for rows, shares, kept in _sequences(query, key, edges, longest, dropout, causal, seed, *settings):
        of_shares = torch.einsum("qhd,khd->hqk", above[rows], value[rows]) * kept
        of_scores = shares * (of_shares - (shares * of_shares).sum(-1, keepdim=True)) * settings[0]
        gradients[0, rows] = torch.einsum("hqk,khd->qhd", of_scores, key[rows])
        gradients[1, rows] = torch.einsum("hqk,qhd->khd", of_scores, query[rows])
        gradients[2, rows] = torch.einsum("hqk,qhd->khd", shares * kept, above[rows])
    pairs = zip(gradients, given, strict=True)
    return tuple(each.unflatten(1, (own.shape[1], -1)).sum(2).to(own.dtype) for each, own in pairs)


@contextmanager
def flash_on_the_cpu(forward=forward, backward=backward):
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    try:
        with mock.patch.object(attention, "has_flash", lambda *_: True):
            yield
    finally:
        library._destroy()
