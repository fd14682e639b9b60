import os
import sys
import time
from itertools import islice

import pytest

import maskloom as ml
from maskloom.loader.batching import Prefetcher
from maskloom.rows.windows import RowPlan
from tests import toy


@pytest.mark.skipif(
    sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER, reason="needs Linux's default"
)
def test_only_our_own_threads_change_their_scheduling_policy():
    for threads, policy in ((1, os.SCHED_BATCH), (0, os.SCHED_OTHER)):
        assert Prefetcher(iter([lambda: os.sched_getscheduler(0)]), threads, 1).next() == policy
        assert os.sched_getscheduler(0) == os.SCHED_OTHER


def test_the_next_window_is_cut_ahead_of_need(monkeypatch):
    loader, cut = ml.Loader(toy.sample(4000, 4), 16, 4, shuffle_window=2, threads=1), []
    expected = toy.fingerprints(ml.Loader(toy.sample(4000, 4), 16, 4, shuffle_window=2, threads=0))
    real = RowPlan.cut
    monkeypatch.setattr(RowPlan, "cut", lambda *given, **named: cut.append(given[2]) or real(*given, **named))
    batches = iter(loader)
    taken = list(islice(batches, len(loader) * 3 // 8))  # three quarters of the first window
    deadline = time.monotonic() + 30
    while len(set(cut)) < 4 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert set(cut) == {0, 1, 2, 3}
    assert toy.fingerprints([*taken, *batches]) == expected
