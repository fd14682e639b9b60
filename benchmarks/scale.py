"""A synthetic corpus of 5 billion tokens: Wikipedia's sentence and document lengths, over sparse files of tokens."""

import json
import os
import subprocess
import sys
import time

import numpy as np

import maskloom as ml
from benchmarks.harness import Figure, Result
from maskloom.building.shard_writer import write_manifest
from maskloom.corpus.stored import HEADER_BYTES, array_types, npy_header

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
    write_manifest(folder, source.tokenizer, entries)
    os.sync()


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
    runs = [(start_at(folder, 0), start_at(folder, 10**9)) for _ in range(1 + bench.rounds)][1:]
    fresh, resumed = (Figure([pair[side]["first"] for pair in runs]) for side in (0, 1))
    window, memory = (Figure([run[name] for pair in runs for run in pair]) for name in ("window", "memory"))
    yield Result(name="5B tokens: first batch, from process start", unit="s", ours=fresh, at_most=3)
    yield Result(
        name="5B tokens: resuming at position 10⁹",
        unit="s",
        ours=resumed,
        baseline_name="position 0",
        baseline=fresh,
        at_most=1.15,
    )
    yield Result(name="5B tokens: cutting another window", unit="s", ours=window)
    yield Result(name="5B tokens: peak private memory", unit="MB", ours=memory, at_most=500)
