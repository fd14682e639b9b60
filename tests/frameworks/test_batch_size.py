from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import maskloom as ml
from maskloom.frameworks import from_numpy, infer_batch_size
from tests import toy


@dataclass
class Holder:
    first: object
    second: object = None


def rows(count, framework="numpy"):
    return from_numpy(np.zeros((count, 7), np.int32), framework)


def test_it_looks_through_containers_at_any_frameworks_arrays():
    pair = namedtuple("Pair", "left right")(rows(3, "jax"), "a text")
    batch = {"a": [rows(3), (Holder(rows(3, "torch"), pair),)], "b": rows(3, "paddle"), "step": np.array(9), "n": 5}
    batch["itself"] = batch
    assert infer_batch_size(batch) == infer_batch_size(batch, expected=3) == infer_batch_size(rows(3)) == 3


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("batch_size", [1, 5, 8])
@pytest.mark.parametrize("layout", ml.layouts.BY_NAME)
def test_it_understands_every_layout(layout, batch_size, framework):
    pairs = ml.Pairs(pack=layout in ("segments", "varlen"))
    batch = ml.Loader(toy.sample(), 61, batch_size, rows=pairs, layout=layout, framework=framework).batch_at(0)
    assert infer_batch_size(batch, batch_size) == batch_size
    if layout != "varlen":
        assert infer_batch_size(batch) == batch_size
    if layout == "static":
        assert infer_batch_size(list(batch.values())) == batch_size


def test_expected_decides_between_the_ways_to_read_a_varlen_batch():
    halves = toy.corpus([[[5, 6]]] * 8)
    batch = ml.Loader(halves, 8, 3, layout="varlen").batch_at(0)
    with pytest.raises(ml.Error, match=r"6 rows or fewer.*expected="):
        infer_batch_size(batch)
    with pytest.warns(ml.DataWarning, match="Going on with 6"):
        assert infer_batch_size(batch, strict=False) == 6
    assert infer_batch_size(batch, expected=3) == 3
    with pytest.raises(ml.Error, match="4 were expected"):
        infer_batch_size(batch, expected=4)


def test_a_static_batch_with_the_wrong_number_of_slots_is_uneven():
    batch = ml.Loader(toy.sample(), 32, 4, layout="static").batch_at(0)
    with pytest.raises(ml.Error, match="masked_lm_labels"):
        infer_batch_size({**batch, "masked_lm_labels": batch["masked_lm_labels"][1:]})


@pytest.mark.parametrize(
    ("batch", "expected", "message"),
    [
        ({"a": rows(3), "b": Holder(rows(2))}, None, r"batch\['a'\] has 3 rows, but batch\['b'\].first has 2"),
        ([rows(3)], 4, "3 rows, but 4 were expected"),
    ],
)
def test_a_mismatch_raises_or_warns(batch, expected, message):
    with pytest.raises(ml.Error, match=message):
        infer_batch_size(batch, expected)
    with pytest.warns(ml.DataWarning, match=message):
        assert infer_batch_size(batch, expected, strict=False) == 3


@pytest.mark.parametrize("batch", [None, {}, "text", [1, 2], {"loss": np.float32(1)}, Holder])
def test_no_arrays_is_an_error_even_when_lenient(batch):
    with pytest.raises(ml.Error, match="no array"):
        infer_batch_size(batch, strict=False)
