import weakref

import numpy as np
import pytest
import torch
from transformers import BertConfig

import maskloom as ml
from maskloom.layouts import dense_masks
from tests import toy


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
@pytest.mark.parametrize(("before", "after"), [(37, 37), (37, 0), (3, 3), (3, 0), (0, 0)])
def test_the_kernel_gives_the_mask_that_an_accelerator_would_even_in_used_memory(dtype, before, after):
    for seed, length in enumerate((37, 37, 64, 64)):
        groups = np.cumsum(np.random.default_rng(seed).random((16, length)) < 0.15, axis=1)
        expected = dense_masks.mask_on_device(torch.from_numpy(groups), before, after, getattr(torch, dtype))
        found = dense_masks._mask(torch.from_numpy(groups), before, after, dtype)
        assert found.dtype == expected.dtype and torch.equal(found, expected)
        in_numpy = dense_masks._mask(groups, before, after, dtype)
        assert in_numpy.dtype.name == dtype and np.array_equal(in_numpy.astype(float), expected.double())


def test_a_mask_is_freed_when_the_loop_drops_its_batch():
    layout = ml.layouts.HuggingFace(BertConfig())
    batches = iter(ml.Loader(toy.sample(), 32, 2, rows=ml.Sentences(pack=True), layout=layout))
    first = weakref.ref(next(batches)["attention_mask"])
    next(batches), next(batches)
    assert first() is None
