import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from itertools import islice

import numpy as np
import pytest

import maskloom as ml
from tests import toy
from tests.toy import fingerprints

DIGEST = """
import hashlib, sys, maskloom as ml
batches = ml.Loader(ml.open(sys.argv[1]), 32, 4)
print(hashlib.sha256(b"".join(batch["input_ids"].tobytes() for batch in batches)).hexdigest())
"""


def prefetch_threads():
    return {thread for thread in threading.enumerate() if thread.name == "maskloom-prefetch"}


@pytest.fixture
def new_threads():
    before = prefetch_threads()
    return lambda: len(prefetch_threads() - before)


def test_threads_end_on_break_on_close_and_with_the_last_batch(new_threads):
    loader = ml.Loader(toy.sample(), 32, 4, threads=3)
    for _ in loader:
        assert new_threads() == 3
        break
    assert new_threads() == 0
    batches = iter(loader)
    next(batches)
    loader.close()
    assert new_threads() == 0
    rest = [next(batches) for _ in range(len(loader) - 2)]
    assert new_threads() == 0
    assert fingerprints(rest) == fingerprints(ml.Loader(toy.sample(), 32, 4))[8:]


def test_an_error_on_a_prefetch_thread_is_raised_by_next_and_skips_nothing(new_threads, monkeypatch):
    monkeypatch.setattr("maskloom.loader.batching.JOB_TOKENS", 1)

    def fragile(tokens, *_):
        return tokens, tokens + 0 // int(tokens[1] - 8)

    corpus = toy.corpus([[[id]] for id in range(5, 15)])
    loader = ml.Loader(corpus, 8, 1, objective=ml.Custom(fragile), shuffle=False, threads=2)
    batches = iter(loader)
    assert len(list(islice(batches, 3))) == 3
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert (loader.position, new_threads()) == (3, 0)


def test_batches_are_the_callers_to_keep_and_to_change():
    loader = ml.Loader(toy.sample(), 32, 64, last="wrap")
    kept, copies = [], []
    for step, batch in enumerate(islice(loader, 400)):
        if step % 37 == 0:
            kept.append(batch["labels"][1:])
            copies.append(batch["labels"][1:].copy())
        batch["input_ids"][:] = -1
    assert all(map(np.array_equal, kept, copies))
    assert next(iter(loader))["input_ids"].min() >= 0


def test_a_pickled_loader_carries_on_under_spawn():
    loader = ml.Loader(toy.sample().split(0.1)[0], 32, 4, rows=ml.Pairs())
    batches = iter(loader)
    next(batches)
    assert len(pickle.dumps(loader)) < 50_000
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(fingerprints, [loader]) == fingerprints(batches)


def test_a_loop_carries_on_after_a_fork():
    batches = iter(ml.Loader(toy.sample(), 512, 64, last="wrap", threads=2))
    next(batches)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(fingerprints(islice(batches, 20))))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # forking with threads is the point
        child.start()
    try:
        assert ours.poll(60)
        assert ours.recv() == fingerprints(islice(batches, 20))
    finally:
        child.kill()
        child.join()


def test_four_processes_read_one_read_only_corpus_alike_whatever_their_hash_seed():
    path = toy.corpus(toy.documents(50)).path
    next(iter(ml.Loader(ml.open(path), 32, 4)))
    files = [path, *sorted(path.rglob("*"))]
    for file in files:
        file.chmod(0o555)
    command = [sys.executable, "-c", DIGEST, path]
    readers = [
        subprocess.Popen(command, env={**os.environ, "PYTHONHASHSEED": str(seed)}, stdout=subprocess.PIPE)
        for seed in range(4)
    ]
    digests = {reader.communicate(timeout=200)[0] for reader in readers}
    assert ([reader.returncode for reader in readers], len(digests)) == ([0] * 4, 1)
    assert [path, *sorted(path.rglob("*"))] == files


def test_ctrl_c_ends_the_process():
    script = (
        "import signal, sys, maskloom as ml\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "batches = iter(ml.Loader(ml.open(sys.argv[1]), 32, 4, last='wrap', threads=2))\n"
        "next(batches); print(flush=True)\n"
        "for batch in batches: pass"
    )
    process = subprocess.Popen(
        [sys.executable, "-c", script, toy.sample().path], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    try:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
    finally:
        process.kill()
