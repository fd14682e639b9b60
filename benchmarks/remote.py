"""Corpora on a server that adds 30 ms to each request. It shares this machine's cores with its clients."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import deque
from functools import partial
from itertools import islice

import numpy as np

import maskloom as ml
from benchmarks import peers
from benchmarks.harness import Figure, Result, race
from benchmarks.loader import FULL, UNIT, resharded, stored_rows
from benchmarks.scale import write_sparse_corpus
from maskloom.corpus.saved_counts import saving_counts
from maskloom.storage.cache import cache_folder
from tests.array_corpora import write_corpus
from tests.servers import FolderServer, s3_environment

DELAY, COPIES = 0.03, 20

FIRST_BATCH = """
import os, sys, maskloom as ml
loader = ml.Loader(ml.open(sys.argv[1]), 512, 64)
loader.load_state_dict({**loader.state_dict(), "position": int(sys.argv[2])})
next(iter(loader))
os._exit(0)
"""
TIMED_START = """
import json, os, sys, time, maskloom as ml, maskloom.loader, maskloom.storage.remote.web
start = time.perf_counter()
batches = iter(ml.Loader.from_config(json.loads(sys.argv[1])))
next(batches)
waits = [time.perf_counter() - start]
for _ in range(int(sys.argv[2])):
    start = time.perf_counter()
    next(batches)
    waits.append(time.perf_counter() - start)
print(json.dumps(waits), flush=True)
os._exit(0)
"""
EPOCH = """
import collections, sys, maskloom as ml
collections.deque(ml.Loader(ml.open(sys.argv[1], cache_limit=sys.argv[2]), 512, 64, shuffle_window=16), maxlen=0)
"""


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def new_cache(bench):
    """With compiled kernels and tokenizers' tables, and no data or counts."""
    shutil.rmtree(folder := bench.scratch / "cache", ignore_errors=True)
    folder.mkdir()
    for kind in cache_folder("kernels").parent.iterdir():
        if kind.name not in ("remote", "rows"):
            (folder / kind.name).symlink_to(kind)
    return {"MASKLOOM_CACHE": str(folder)}


def fetched_by(bench, server, *arguments):
    """Seconds and bytes, for a process with an empty cache."""
    server.sent.clear()
    environment, start = os.environ | new_cache(bench), time.perf_counter()
    subprocess.run([sys.executable, "-c", *map(str, arguments)], env=environment, check=True)
    return time.perf_counter() - start, server.bytes_sent


def starts(bench, server):
    write_sparse_corpus(folder := server.folder / "sparse", bench.corpus)
    with saving_counts():
        ml.Loader(ml.open(folder), 512, 64)
    size = size_of(folder)
    for name, position in (("first batch", 0), ("resuming at 10⁹", 10**9)):
        runs = [fetched_by(bench, server, FIRST_BATCH, f"{server.url}/sparse", position) for _ in range(4)][1:]
        yield Result(name=f"5B tokens, {name}, from process start", unit="s", ours=Figure([run[0] for run in runs]))
        shares = Figure([100 * run[1] / size for run in runs])
        yield Result(name=f"5B tokens, {name}: fetched", unit="% of the corpus", ours=shares, at_most=1)
    shutil.rmtree(folder)


def warm(bench, local, url):
    def epoch(place):
        deque(loader := ml.Loader(ml.open(place), 512, 64, rows=FULL, threads=1), maxlen=0)
        return loader.account.used / 1e6

    with saving_counts():
        ml.Loader(local, 512, 64, rows=FULL)
    rates = race({"remote": partial(epoch, url), "local": partial(epoch, local.path)}, bench.rounds)
    return Result(
        name="opening and an epoch, with a warm cache",
        unit=UNIT,
        ours=rates["remote"],
        baseline_name="local",
        baseline=rates["local"],
        at_least=0.8,
    )


def waits_for(bench, server, recipe, more=0):
    """Seconds to the first batch and to each of some more, for a process with an empty cache."""
    server.sent.clear()
    command = [sys.executable, "-c", TIMED_START, json.dumps({"seq_len": 512, "batch_size": 64, **recipe}), str(more)]
    return json.loads(subprocess.check_output(command, env=os.environ | new_cache(bench)))


def staged_against_plain(name, corpus, url, rounds):
    def epoch(**options):
        deque(loader := ml.Loader(ml.open(url), 512, 64, threads=1, **options), maxlen=0)
        return loader.account.used / 1e6

    stages = [ml.Stage(tokens=corpus.num_tokens * 9 // 10)]
    rates = race({"stages": partial(epoch, stages=stages), "plain": epoch}, rounds)
    sides = {"ours": rates["stages"], "baseline_name": "no stages", "baseline": rates["plain"]}
    return Result(name=f"a stage, with a warm cache: {name}", unit=UNIT, **sides, at_least=0.5)


def stages(bench, server, local, url):
    (shard,), tokenizer = bench.corpus.shards, bench.corpus.tokenizer
    documents = shard.sentences[shard.documents]
    long = np.append(documents[:-1:8], documents[-1])
    layouts = {
        "Wikipedia": (shard.sentences, shard.documents),
        "sentences longer than rows": (long, np.arange(len(long))),
    }
    for number, (name, offsets) in enumerate(layouts.items()):
        corpus = write_corpus(server.folder / f"staged{number}", tokenizer, [(shard.tokens, *offsets)])
        yield staged_against_plain(name, corpus, f"{server.url}/staged{number}", bench.rounds)
    recipes = {"plain": {"data": url}, "stages": {"data": url, "stages": [{"tokens": local.num_tokens * 9 // 10}]}}
    with saving_counts():
        ml.Loader.from_config({**recipes["stages"], "data": str(local.path), "seq_len": 512})
    runs = [[waits_for(bench, server, recipe, 40) for recipe in recipes.values()] for _ in range(4)][1:]
    plain, staged = (Figure([run[side][0] for run in runs]) for side in range(2))
    name = "a stage of 216M tokens, with an empty cache: first batch"
    yield Result(name=name, unit="s", ours=staged, baseline_name="no stages", baseline=plain, at_most=3)
    longest = Figure([max(run[0][1:]) for run in runs])
    yield Result(
        name="the longest wait after the first batch",
        unit="s",
        ours=longest,
        baseline_name="the first",
        baseline=plain,
        at_most=1,
    )


def mixes(bench, server, url):
    for number, part in enumerate(islice(resharded(bench.corpus, 100), 50)):
        write_corpus(server.folder / f"part{number}", bench.corpus.tokenizer, [part])
    parts = {f"p{number}": {"path": f"{server.url}/part{number}", "weight": 1} for number in range(50)}
    # What a longer delay adds to the time, in delays, is the round trips.
    seconds = []
    for server.delay in (DELAY, DELAY, DELAY + 0.5):
        seconds += waits_for(bench, server, {"data": {"mix": parts}})
    server.delay = DELAY
    trips = Figure([(seconds[2] - seconds[1]) / 0.5])
    yield Result(name="first batch of a Mix of 50 small parts", unit="round trips", ours=trips, at_most=15)
    parts = {"near": {"path": str(bench.corpus.path), "weight": 99}, "far": {"path": url, "weight": 1}}
    waits_for(bench, server, {"data": {"mix": parts}}, 20)
    share = Figure([100 * server.bytes_sent / size_of(server.folder / "bucket/maskloom")])
    yield Result(name="a part with 1% of a Mix's weight: fetched in 20 batches", unit="% of it", ours=share, at_most=5)


def against_peers(bench, server):
    np.save(rows := bench.scratch / "copies.npy", np.tile(stored_rows(bench), (COPIES, 1)))
    for kind in ("litdata", "mosaic"):
        peers.write(kind, rows, server.folder / "bucket" / kind)
    runs = {"maskloom": [], "litdata": [], "mosaic": []}
    for _ in range(3):
        for kind, found in runs.items():
            environment = s3_environment(server.url) | new_cache(bench)
            with peers.reader(kind, f"s3://bucket/{kind}", bench.scratch / "cache" / kind, **environment) as reader:
                tokens, seconds, _ = reader[1](30, COPIES * bench.corpus.num_tokens)
                found.append((reader[0], tokens / seconds))
    for kind in ("litdata", "mosaic"):
        for at, (name, unit, target) in enumerate(
            (("first batch", "s", {"at_most": 1}), ("the first epoch or 30 s", "M tokens/s", {"at_least": 1}))
        ):
            ours, theirs = (Figure([run[at] for run in runs[each]]) for each in ("maskloom", kind))
            sides = {"ours": ours, "baseline_name": peers.NAMES[kind], "baseline": theirs}
            yield Result(name=f"over S3, with an empty cache: {name}", unit=unit, **sides, **target)


def run(bench):
    (shard,) = bench.corpus.shards
    copies = [(shard.tokens, shard.sentences, shard.documents)] * COPIES
    local = write_corpus(bench.scratch / "served/bucket/maskloom", bench.corpus.tokenizer, copies)
    with FolderServer(bench.scratch / "served", DELAY) as server:
        yield warm(bench, local, url := f"{server.url}/bucket/maskloom")
        with saving_counts():
            ml.Loader(local, 512, 64)
        size = size_of(local.path)
        share = Figure([fetched_by(bench, server, EPOCH, url, size // 5)[1] / size])
        yield Result(name="an epoch, with a cache of a fifth: fetched", unit="× the corpus", ours=share, at_most=1.1)
        yield from stages(bench, server, local, url)
        yield from mixes(bench, server, url)
        yield from starts(bench, server)
        yield from against_peers(bench, server)
