"""Scanning Wikipedia, beside datatrove's and rensa's MinHash; and how a scan's time, memory and disk grow."""

import gzip
import json
import os
import subprocess
import sys
from itertools import islice

import numpy as np

import maskloom as ml
from benchmarks.harness import Figure, Result, cpu_seconds
from benchmarks.peers import OFFLINE, ROOT
from tests.array_corpora import write_corpus

PEERS = ROOT / ".venv-cleaners/bin/python"
PEER_SHARE = 12
"""datatrove reads one document in so many."""
MILLION = 10**6

PEER = """
import json, sys, tempfile, time

def datatrove(texts):
    from datatrove.data import Document
    from datatrove.pipeline.dedup.minhash import MinhashDedupBuckets, MinhashDedupCluster, MinhashDedupSignature
    from loguru import logger

    logger.disable("datatrove")
    with tempfile.TemporaryDirectory() as work:
        MinhashDedupSignature(f"{work}/signatures").run(Document(text, str(n)) for n, text in enumerate(texts))
        for bucket in range(14):
            MinhashDedupBuckets(f"{work}/signatures", f"{work}/buckets").run(None, bucket, 14)
        MinhashDedupCluster(f"{work}/buckets", f"{work}/clusters").run()

def shingles(text):
    words = text.lower().split()
    return list(map(" ".join, zip(*(words[first:] for first in range(5))))) or [text]

def rensa(sets):
    from rensa import RMinHash, RMinHashLSH

    matrix = RMinHash.digest_matrix_from_token_sets(sets, 128, 0)
    RMinHashLSH(0.8, 128, 16).query_duplicate_flags_matrix_one_shot(matrix)

texts = json.load(open(sys.argv[1]))
sets = list(map(shingles, texts))
datatrove(texts[:50]), rensa(sets[:50])
for line in sys.stdin:
    seconds = []
    for work in (lambda: datatrove(texts), lambda: rensa(list(map(shingles, texts))), lambda: rensa(sets)):
        start = time.process_time()
        work()
        seconds.append(time.process_time() - start)
    print(json.dumps(seconds), flush=True)
"""

MEASURED = """
import os, sys, threading, time
import maskloom as ml

def private_bytes():
    return 1024 * next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("RssAnon"))

def disk_bytes():
    return sum(os.path.getsize(f"{folder}/{name}") for folder, _, names in os.walk(sys.argv[2]) for name in names)

def watch():
    while True:
        memory.append(private_bytes())
        time.sleep(0.002)

def replace(source, target, replace=os.replace):
    replace(source, target)
    disk.append(disk_bytes())

ml.scan(sys.argv[1])
memory, disk, os.replace = [private_bytes()], [disk_bytes()], replace
threading.Thread(target=watch, daemon=True).start()
ml.scan(sys.argv[2], workers=1)
print(max(memory) - memory[0], max(disk) - disk[0])
"""


def unscanned(corpus):
    return ml.merge([corpus], f"{corpus.path}.copy", overwrite=True).path


def seconds_to_scan(corpus):
    path, start = unscanned(corpus), cpu_seconds()
    ml.scan(path)
    return cpu_seconds() - start


def of_rows(folder, tokenizer, rows):
    count, length = rows.shape
    return write_corpus(folder, tokenizer, [(rows.ravel(), np.arange(count + 1) * length, np.arange(count + 1))])


def larger(folder, corpus, times):
    """Each round of the text has its ids in another order. So it has the same copies within it, and no others."""
    (shard,), rng = corpus.shards, np.random.default_rng(0)
    orders = (np.append(np.arange(999), 999 + rng.permutation(corpus.tokenizer.vocab_size - 999)) for _ in range(times))
    shards = ((order[shard.tokens], shard.sentences, shard.documents) for order in orders)
    return write_corpus(folder, corpus.tokenizer, shards)


def against_peers(bench):
    with gzip.open(bench.wikipedia) as lines:
        texts = [json.loads(line)["text"] for line in lines]
    sample = list(islice(texts, 0, None, PEER_SHARE))
    (bench.scratch / "sample.json").write_text(json.dumps(sample))
    whole, part = (sum(len(text.encode()) for text in each) / MILLION for each in (texts, sample))
    command = [PEERS, "-W", "ignore", "-c", PEER, bench.scratch / "sample.json"]
    ours, theirs = [], []
    seconds_to_scan(bench.corpus)
    environment = os.environ | OFFLINE | {"RAYON_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1, env=environment) as peer:
        for _ in range(bench.rounds):
            print(file=peer.stdin)
            theirs.append(json.loads(peer.stdout.readline()))
            ours.append(seconds_to_scan(bench.corpus))
    speeds = Figure([bench.corpus.num_tokens / MILLION / seconds for seconds in ours])
    yield Result(name="a whole scan", unit="M tokens per CPU-second", ours=speeds, at_least=20)
    names = "datatrove's three MinHash stages", "rensa, from text", "rensa, from ready runs of words"
    for name, seconds, least in zip(names, zip(*theirs, strict=True), (50, None, None), strict=True):
        yield Result(
            name="a whole scan",
            unit="MB of text per CPU-second",
            ours=Figure([whole / each for each in ours]),
            baseline_name=name,
            baseline=Figure([part / each for each in seconds]),
            at_least=least,
        )


def run(bench):
    yield from against_peers(bench)
    corpus, scratch, tokenizer = bench.corpus, bench.scratch, bench.corpus.tokenizer
    one = next(ids for ids in corpus if len(ids) >= 32)[:32]
    copies = [of_rows(scratch / f"copies-{n}", tokenizer, np.tile(one, (n, 1))) for n in (MILLION // 10, MILLION)]
    pairs = {"Wikipedia": (corpus, larger(scratch / "ten", corpus, 10)), "100,000 copies of one document": copies}
    for name, (small, large) in pairs.items():
        seconds = [(seconds_to_scan(small), seconds_to_scan(large)) for _ in range(bench.rounds)]
        baseline, ours = (Figure(list(each)) for each in zip(*seconds, strict=True))
        yield Result(
            name="ten times as much", unit="CPU-seconds", ours=ours, baseline_name=name, baseline=baseline, at_most=12
        )
    rows = np.random.default_rng(0).integers(1000, tokenizer.vocab_size, (2 * MILLION, 16), np.uint16)
    used = []
    for count in (MILLION // 2, 2 * MILLION):
        paths = unscanned(copies[0]), of_rows(scratch / f"short-{count}", tokenizer, rows[:count]).path
        used.append(np.array(subprocess.check_output([sys.executable, "-c", MEASURED, *paths]).split(), float))
    for name, more in zip(("memory", "disk"), (used[1] - used[0]) / (1.5 * MILLION), strict=True):
        yield Result(name=f"{name} at its peak", unit="bytes a further document", ours=Figure([more]), at_most=300)
