import json
import pickle
import socket

import jax
import numpy as np
import paddle
import pytest
import torch

import maskloom as ml
from maskloom.frameworks import to_numpy
from tests import toy
from tests.training.processes import run_pair

TYPES = {"torch": torch.Tensor, "jax": jax.Array, "paddle": paddle.Tensor}


def make(batch_size=4, **options):
    return ml.Loader(toy.sample(30), 32, batch_size, **options)


def plain(batch):
    return {name: np.asarray(value).tolist() for name, value in to_numpy(batch).items()}


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("layout", ml.layouts.BY_NAME)
@pytest.mark.parametrize("framework", TYPES)
def test_every_framework_gets_the_values_that_numpy_does(framework, layout, device):
    options = {"rows": ml.Pairs(), "layout": layout, "last": "pad"}
    batches, expected = list(make(framework=framework, device=device, **options)), list(make(**options))
    assert list(map(plain, batches)) == list(map(plain, expected))
    assert list(batches[0]) == list(expected[0])
    for name, value in expected[0].items():
        assert isinstance(batches[0][name], TYPES[framework] if isinstance(value, np.ndarray) else type(value))


@pytest.mark.parametrize("framework", TYPES)
def test_a_loader_of_any_framework_can_be_pickled(framework):
    loader = make(framework=framework, device="cpu")
    assert plain(pickle.loads(pickle.dumps(loader)).batch_at(8)) == plain(loader.batch_at(8))


def test_torch_batches_go_to_any_device():
    assert {value.device.type for value in make(framework="torch", device="meta").batch_at(0).values()} == {"meta"}


@pytest.mark.parametrize(
    ("framework", "device"),
    [("numpy", "cpu"), ("torch", "gpu"), ("torch", "cuda:99"), ("torch", 1.5), ("paddle", "gpu:99"), ("paddle", 1.5)]
    + [("jax", device) for device in ("abacus", "cpu:99", "cpu:x", 0, "")],
)
def test_a_device_that_is_not_there_is_refused_at_once(framework, device):
    with pytest.raises(ml.OptionError, match="device="):
        make(framework=framework, device=device)


@pytest.mark.parametrize("placed", [False, True])
def test_a_jitted_step_compiles_once_in_an_epoch(placed):
    traces, device = [], jax.devices("cpu")[0] if placed else None

    @jax.jit
    def step(batch):
        traces.append(None)
        return (batch["segment_ids"] > 0).sum()

    loader = make(7, rows=ml.Sentences(pack=True), layout="segments", last="pad", framework="jax", device=device)
    assert loader.num_rows % 7
    assert sum(int(step(batch)) for batch in loader) == loader.account.used + loader.account.framing
    assert len(traces) == 1


def test_a_document_id_that_jax_would_wrap_is_refused(tmp_path):
    documents = [{"text": "w5 w6", "id": 2**32 + 5}]
    corpus = ml.build(documents, tmp_path / "corpus", tokenizer=toy.tokenizer(), id_field="id", workers=1)
    with pytest.raises(ml.Error, match=r"'meta' holds 4,294,967,301.*jax_enable_x64"):
        list(ml.Loader(corpus, 8, 1, layout="triple", framework="jax"))


def test_a_jax_sharding_spreads_the_global_batch_over_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    run_pair("tests.frameworks.jax_rank", tmp_path, port, toy.sample(30).path, JAX_PLATFORMS="cpu")
    ranks = [json.loads((tmp_path / f"results{rank}.json").read_text()) for rank in range(2)]
    whole = make(8, rows=ml.Pairs())
    expected = [whole.batch_at(position) for position in (0, 8)]
    for mesh, places in {"data": [0, 1], "reversed": [1, 0], "interleaved": [0, 1], "model": [0, 0]}.items():
        assert [rank[mesh]["rank"] for rank in ranks] == places
        for step, batch in enumerate(expected):
            for name, array in batch.items():
                assert all(rank[mesh]["shapes"][name] == list(array.shape) for rank in ranks)
                shards = [shard for rank in ranks for shard in rank[mesh]["shards"][step][name]]
                if mesh != "interleaved":
                    assert all(values == array[first : first + len(values)].tolist() for first, values in shards)
                by_place = [row for _, values in sorted(dict(shards).items()) for row in values]
                assert sorted(by_place) == sorted(array.tolist())
    assert [rank["local"] for rank in ranks] == [[0, 2, 2], [1, 2, 2]]
    assert all("can't be spread" in rank["indivisible"] and "Leave both out" in rank["other rank"] for rank in ranks)
    assert {address for rank in ranks for address in rank["listening"]} == {"127.0.0.1"}


@pytest.fixture
def static_mode():
    paddle.enable_static()
    with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        yield
    paddle.disable_static()


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 2, "int_dtype": "int32", "float_dtype": "float16"}])
def test_specs_and_placeholders_are_those_of_a_micro_batch(static_mode, options):
    layout = ml.layouts.Static(**options)
    loader = make(6, layout=layout)
    parts, specs, placeholders = 3 if options else 1, layout.specs(loader), layout.placeholders(loader)
    feed = {name: np.split(array, parts)[-1] for name, array in loader.batch_at(0).items()}
    assert list(specs.items()) == [(name, (array.shape, array.dtype.name)) for name, array in feed.items()]
    assert [(value.name, tuple(value.shape)) for value in placeholders.values()] == [
        (name, spec.shape) for name, spec in specs.items()
    ]
    fetched = paddle.static.Executor(paddle.CPUPlace()).run(feed=feed, fetch_list=list(placeholders.values()))
    for array, expected in zip(fetched, feed.values(), strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)


def test_paddle_tensors_are_refused_in_static_mode(static_mode):
    with pytest.raises(ml.OptionError, match='framework="numpy"'):
        make(framework="paddle")


def test_placeholders_need_static_mode_and_this_layouts_loader():
    loader = make(layout="static")
    with pytest.raises(ml.OptionError, match="enable_static"):
        loader.layout.placeholders(loader)
    with pytest.raises(ml.OptionError, match="this layout"):
        ml.layouts.Static(micro_batch_size=2).specs(loader)
