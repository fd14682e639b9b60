import os
import sys

import pytest

from maskloom.loader.batching import Prefetcher


@pytest.mark.skipif(
    sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER, reason="needs Linux's default"
)
def test_only_our_own_threads_change_their_scheduling_policy():
    for threads, policy in ((1, os.SCHED_BATCH), (0, os.SCHED_OTHER)):
        assert Prefetcher(iter([lambda: os.sched_getscheduler(0)]), threads, 1).next() == policy
        assert os.sched_getscheduler(0) == os.SCHED_OTHER
