import dataclasses
import json

import numpy as np
import pytest

import maskloom as ml
from maskloom.evaluation import summarize


def test_latency_per_sample_is_the_mean_over_the_batch_size_and_throughput_its_inverse():
    timing = summarize([number / 100 for number in range(101)], 4)
    assert dataclasses.astuple(timing.per_batch) == pytest.approx((0.5, 0.5, 0.95, 0.99))
    assert dataclasses.astuple(timing.per_sample) == pytest.approx((0.125, 0.125, 0.2375, 0.2475))
    assert (timing.samples, timing.samples_per_second, timing.tokens_per_second) == (404, pytest.approx(8), None)
    assert json.loads(json.dumps(dataclasses.asdict(timing)))["batches"] == 101
    assert "mean 125.000 ms" in str(timing) and "tokens" not in str(timing)


def test_neural_compressors_results_and_arrays_give_the_same_summary():
    expected = summarize([0.1, 0.3], 2)
    assert summarize({"accuracy": (0.7, 9, []), "performance": (0, 2, [0.1, 0.3])}) == expected
    assert summarize(np.array([5, 0.1, 0.3]), np.int64(2), warmup=1) == expected


@pytest.mark.parametrize(
    ("timings", "options", "message"),
    [
        ([], {"batch_size": 1}, "no timings"),
        ({"performance": (0, 1, [])}, {}, "no timings"),
        ([1], {"batch_size": 1, "warmup": 1}, "no timings after the first 1"),
        ([1], {}, "batch_size=None"),
        ([0, 0], {"batch_size": 1}, "every timing is zero"),
        ([1, -1], {"batch_size": 1}, r"timings\[1\]=-1"),
        ([float("nan")], {"batch_size": 1}, r"timings\[0\]=nan"),
        (0.5, {"batch_size": 1}, "list of seconds"),
        ({"accuracy": (1, 1, [1])}, {}, "'accuracy'.*performance"),
        ({"performance": (0, 2, [1])}, {"batch_size": 4}, "4.*say 2"),
    ],
)
def test_missing_or_impossible_timings_are_refused(timings, options, message):
    with pytest.raises(ml.OptionError, match=message):
        summarize(timings, **options)
