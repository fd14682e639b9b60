import pickle
from itertools import islice

import pytest
import torch

import maskloom as ml
from maskloom.frameworks import to_numpy
from tests import toy

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


def make(**options):
    return ml.Loader(toy.sample(), 128, 512, last="wrap", **options)


def on_gpu(device="cuda", **options):
    return make(framework="torch", device=device, **options)


@pytest.mark.parametrize("threads", [0, 1, 3])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_batch_is_whole_when_a_slow_step_reads_it_after_the_loop_has_dropped_it(threads, own_stream):
    copies = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in islice(on_gpu(threads=threads), 40):
            torch.cuda._sleep(5_000_000)
            copies.append(batch["input_ids"].clone())
    torch.cuda.synchronize()
    for copy, batch in zip(copies, islice(make(), 40), strict=True):
        assert copy.is_cuda and (to_numpy(copy) == batch["input_ids"]).all()


def test_taking_batches_does_not_wait_for_the_steps_kernels():
    batches = iter(on_gpu())
    list(islice(batches, 16))  # fills the allocators' caches: a first allocation may wait for the device
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000_000)
    step = torch.cuda.current_stream().record_event()
    list(islice(batches, 6))
    assert not step.query()
    torch.cuda.synchronize()


def test_values_that_are_not_arrays_stay_on_the_host():
    loader = on_gpu(rows=ml.Sentences(pack=True), layout="varlen")
    batch = loader.batch_at(0)
    assert batch["cu_seq_lens_q"].is_cuda and type(batch["max_length_q"]) is int
    assert torch.equal(pickle.loads(pickle.dumps(loader)).batch_at(0)["labels"], batch["labels"])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_cuda_without_a_number_is_the_device_that_is_current_when_the_loop_starts():
    loader = on_gpu()
    with torch.cuda.device(1):
        assert next(iter(loader))["input_ids"].device.index == 1
    assert next(iter(on_gpu("cuda:1")))["input_ids"].device.index == 1
    assert torch.cuda.current_device() == 0
