import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from maskloom.storage.parallel import FETCHING, about_to_wait, in_parallel, start_thread


def fetching_threads():
    return sum(thread.name == FETCHING for thread in threading.enumerate())


@pytest.mark.parametrize("lazily", [False, True])
def test_nested_calls_from_many_threads_share_64_threads_and_all_end(lazily):
    counts = []

    def nested(path):
        if len(path) < 4:
            return in_parallel(nested, [(*path, number) for number in range(6)], 64, lazily=lazily)
        about_to_wait()
        time.sleep(0.005)
        counts.append(fetching_threads())
        return path

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(nested, [(number,) for number in range(4)]))
    assert answers[3][5][0][2] == (3, 5, 0, 2) and len(counts) == 4 * 6**3
    assert 32 < max(counts) <= 64


def test_with_no_thread_free_the_caller_works_and_a_forked_child_has_its_own():
    done, threads = threading.Event(), []
    try:
        while thread := start_thread(done.wait):
            threads.append(thread)
        assert len(threads) <= 64
        assert in_parallel(str, range(3), 8) == ["0", "1", "2"]
        if not (child := os.fork()):
            try:
                signal.alarm(30)
                together = threading.Barrier(64)
                in_parallel(lambda _: together.wait(), range(64), 64)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
        for thread in threads:
            thread.join()
