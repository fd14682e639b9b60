from types import SimpleNamespace

import numpy as np
import pytest
import torch

import maskloom as ml
from maskloom.evaluation import CalibrationLoader, LastTokenLoader, measure
from maskloom.evaluation import timing as timing_module
from tests.evaluation.tiny import TEXTS, tiny, tokenizer
from tests.support import BERT, GPT2


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only when a test says so."""
    clock = SimpleNamespace(now=0.0)
    clock.spend = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(timing_module, "perf_counter", lambda: clock.now)
    return clock


def test_neither_warming_up_nor_making_batches_is_timed_and_no_batch_is_lost(clock):
    costs = iter([100, 100, 100, 4, 2])

    def batches():
        for rows in (4, 1):
            clock.spend(1000)
            yield np.zeros((rows, 3))

    timing = measure(lambda batch: clock.spend(next(costs)), batches())
    assert (timing.batches, timing.samples, timing.seconds, timing.tokens) == (2, 5, 6, None)
    assert (timing.per_batch.mean, timing.per_sample.mean, timing.per_sample.p50) == (3, 6 / 5, 1.5)


def test_padding_is_no_token_and_filler_no_sample(clock):
    loader = LastTokenLoader([[1] * 3, [1] * 11, [1] * 5], tokenizer(GPT2), 2, pad_to=16)
    timing = measure(lambda batch: clock.spend(len(batch.pop("input_ids"))), loader)
    assert (timing.samples, timing.tokens, timing.samples_per_second, timing.tokens_per_second) == (3, 16, 0.75, 4)


@pytest.mark.parametrize("layout", ["hf", "bert", "segments"])
def test_a_training_loaders_rows_and_tokens_are_counted(tmp_path, layout):
    corpus = ml.build(TEXTS, tmp_path / "corpus", tokenizer=tokenizer(BERT), workers=1)
    loader = ml.Loader(corpus, seq_len=128, batch_size=5, last="pad", layout=layout)
    timing = measure(len, loader)
    assert (timing.samples, timing.tokens) == (len(TEXTS), corpus.num_tokens + 2 * len(TEXTS))


def test_work_queued_on_a_device_is_timed_and_work_queued_earlier_is_not(clock, monkeypatch):
    queue = [50]

    def synchronize(device):
        assert device == 1
        clock.spend(sum(queue))
        queue.clear()

    cuda = {"is_initialized": lambda: True, "device_count": lambda: 2, "memory_reserved": bool}
    monkeypatch.setattr(torch, "cuda", SimpleNamespace(**cuda, synchronize=synchronize))
    assert measure(lambda batch: queue.append(7), [np.zeros((1, 1))], warmup=0).seconds == 7


def test_a_jax_result_is_waited_for():
    import jax

    power, results = jax.jit(lambda matrix: jax.numpy.linalg.matrix_power(matrix, 64)), []
    measure(lambda batch: results.append(power(batch)) or results[-1], [jax.numpy.eye(500)], warmup=0)
    assert results[0].is_ready()


def test_a_module_runs_on_batches_or_tuples_without_dropout_or_gradients():
    model, name = tiny("gpt2")
    modes = []
    model.train().register_forward_hook(lambda module, _, out: modes.append(module.training or out[0].requires_grad))
    loader = CalibrationLoader(TEXTS, tokenizer(name), 3, 3, 2, pad=True)
    passages = LastTokenLoader(TEXTS[:3], tokenizer(name), 2)
    counts = [measure(model, batches, 1) for batches in (loader, loader.as_tuples(), passages.as_tuples())]
    assert [(timing.samples, timing.tokens) for timing in counts] == [(3, 9), (3, 9), (3, None)]
    assert modes == [False] * 9 and model.training


@pytest.mark.parametrize(
    ("function", "batches", "message"),
    [(len, [], "no batches"), (len, {"input_ids": np.zeros((1, 1))}, "list, even of one"), (None, [], "be called")],
)
def test_nothing_to_time_is_refused(function, batches, message):
    with pytest.raises(ml.OptionError, match=message):
        measure(function, batches)
