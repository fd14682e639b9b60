"""A synthetic corpus of 5 billion tokens: Wikipedia's sentence and document lengths, over sparse files of tokens."""

import json
import os
import subprocess
import sys
import time
from collections import deque
from functools import partial

import numpy as np

import maskloom as ml
from benchmarks.harness import Figure, Result, race
from benchmarks.loader import FULL, UNIT
from maskloom.building.shard_writer import with_tables
from maskloom.corpus.stored_shard import HEADER_BYTES, array_types, npy_header
from tests.array_corpora import write_corpus, write_manifest

SHARDS, TOKENS = 20, 5 * 10**9

RUN = """
import itertools, json, sys, threading, time
import maskloom as ml

def private_megabytes():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("RssAnon")) / 1000

def watch():
    while True:
        memory.append(private_megabytes())
        time.sleep(0.01)

memory = []
threading.Thread(target=watch, daemon=True).start()
loader = ml.Loader(ml.open(sys.argv[1]), 512, 64)
loader.load_state_dict({**loader.state_dict(), "position": int(sys.argv[2])})
next(iter(loader))
print(flush=True)
loader.seek(loader.position + loader.num_rows // 2)
start = time.perf_counter()
next(iter(loader))
window = time.perf_counter() - start
for batch in itertools.islice(loader, 20):
    pass
print(json.dumps({"window": window, "memory": max(memory)}))
"""


def write_sparse_corpus(folder, source):
    (shard,), entries = source.shards, []
    repeats = -(-TOKENS // SHARDS // shard.num_tokens)
    offsets = {
        name: np.concatenate([[0], np.cumsum(np.tile(np.diff(shard.array(name)), repeats))])
        for name in ("sentences", "documents")
    }
    counts = {name: len(array) - 1 for name, array in offsets.items()} | {
        "tokens": shard.num_tokens * repeats,
        "label_bytes": 0,
    }
    for number in range(SHARDS):
        (folder / "shards" / str(number)).mkdir(parents=True)
        types = array_types(counts, shard.tokens.dtype.str)
        for name, (dtype, shape) in types.items():
            with open(folder / "shards" / str(number) / f"{name}.npy", "wb") as file:
                file.write(npy_header(dtype, shape))
                file.write(offsets.get(name, b""))
                file.truncate(HEADER_BYTES + dtype.itemsize * int(np.prod(shape)))
        entries.append({"name": str(number), **counts, "files": {f"{name}.npy": folder.parent.name for name in types}})
    tables = with_tables(folder / "shards" / "0", entries[0], shard.tokens.dtype.str)["files"]
    for entry in entries[1:]:  # all shards hold the same
        for name in tables.keys() - entry["files"]:
            os.link(folder / "shards" / "0" / name, folder / "shards" / entry["name"] / name)
    write_manifest(folder, source.tokenizer, [{**entry, "files": tables} for entry in entries])
    os.sync()


def without_checksums(folder, source):
    """The same files, under a manifest that lists no tables."""
    folder.mkdir()
    (folder / "shards").symlink_to(source.path / "shards")
    entries = [
        {**shard.entry, "files": {name: shard.entry["files"][name] for name in shard.data_files}}
        for shard in source.shards
    ]
    write_manifest(folder, source.tokenizer, entries)
    return folder


def first_reads(bench):
    """One of 8 ranks, for an epoch: the costliest case, where nearly every range that a row touches is new."""
    (shard,) = bench.corpus.shards
    copies = [(shard.tokens, shard.sentences, shard.documents)] * 20  # more than the processor's caches hold
    checked = write_corpus(bench.scratch / "copies.corpus", bench.corpus.tokenizer, copies)
    corpora = {"checked": checked, "unchecked": ml.open(without_checksums(bench.scratch / "unchecked", checked))}

    def epoch(corpus, **recipe):
        loader = ml.Loader(corpus, 512, 64, rank=0, world_size=8, threads=1, **recipe)
        deque(loader, maxlen=0)
        return loader.account.used / 8e6

    for name, recipe in {"full rows": {"rows": FULL}, "the default recipe": {}}.items():
        rates = race({kind: partial(epoch, corpus, **recipe) for kind, corpus in corpora.items()}, 3 * bench.rounds)
        yield Result(
            name=f"checking each range as it is first read, {name}",
            unit=UNIT,
            ours=rates["checked"],
            baseline_name="no checksums",
            baseline=rates["unchecked"],
            at_least=0.9,
        )


def window_change(folder, pages, most):
    """Steps of 20 ms, from 8 s before each of three changes until 1 s after."""
    loader, change, waits = ml.Loader(ml.open(folder), 512, 64), 0, []
    for _ in range(3):
        change = loader.row_maker.stream.table._orders[0].window_at(change).positions.stop
        loader.seek(change - 64 * 400)
        batches, own = iter(loader), []
        for _ in range(450):
            start = time.perf_counter()
            next(batches)
            own.append(1000 * (time.perf_counter() - start))
            time.sleep(0.02)
        waits.append(max(own[1:]))
    name = f"5B tokens: the longest wait around a window change, {pages}"
    return Result(name=name, unit="ms", ours=Figure(waits), at_most=most)


def start_at(folder, position):
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", RUN, folder, str(position)], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        return {"first": time.perf_counter() - start, **json.loads(process.stdout.read())}


def run(bench):
    folder = bench.scratch / "sparse.corpus"
    write_sparse_corpus(folder, bench.corpus)
    start = time.perf_counter()
    ml.Loader(ml.open(folder), 512, 64)
    yield Result(name="5B tokens: counting rows, once", unit="s", ours=Figure([time.perf_counter() - start]))
    starts = (folder, 0), (folder, 10**9), (without_checksums(bench.scratch / "sparse-unchecked", ml.open(folder)), 0)
    runs = [[start_at(*start) for start in starts] for _ in range(1 + bench.rounds)][1:]
    fresh, resumed, unchecked = (Figure([run[side]["first"] for run in runs]) for side in range(3))
    window, memory = (Figure([run[name] for pair in runs for run in pair[:2]]) for name in ("window", "memory"))
    yield Result(name="5B tokens: first batch, from process start", unit="s", ours=fresh, at_most=3)
    yield Result(
        name="5B tokens: resuming at position 10⁹",
        unit="s",
        ours=resumed,
        baseline_name="position 0",
        baseline=fresh,
        at_most=1.15,
    )
    yield Result(
        name="5B tokens: first batch, with checksums",
        unit="s",
        ours=fresh,
        baseline_name="none",
        baseline=unchecked,
        at_most=1.1,
    )
    yield Result(name="5B tokens: cutting another window", unit="s", ours=window)
    yield window_change(folder, "text read for the first time", 500)
    yield window_change(folder, "text in the page cache", 20)
    yield Result(name="5B tokens: peak private memory", unit="MB", ours=memory, at_most=500)
    yield from first_reads(bench)
