"""Selecting, mixing and stages: what they cost beside one plain corpus."""

import subprocess
import sys
import time
from collections import deque
from functools import partial
from itertools import islice

import numpy as np

import maskloom as ml
from benchmarks.build import ROBERTA
from benchmarks.harness import BERT, Figure, Result, race
from benchmarks.loader import FULL, UNIT, consume, resharded
from benchmarks.startup import seconds_to_first_line
from tests.array_corpora import write_corpus

PARTS, COPIES, DOCUMENTS = 2000, 20, 10**7

BY_LANGUAGE = """
import sys, maskloom as ml
next(iter(ml.Loader(ml.Mix.from_column(ml.open(sys.argv[1]), "lang", exponent=0.7), 512, 64)))
print(flush=True)
"""
PEAK_MEMORY = """
import collections, itertools, pathlib, sys
import maskloom as ml
from benchmarks.runs import mixes

loader, peak = ml.Loader(mixes(pathlib.Path(sys.argv[1]), sys.argv[2]), 512, 64), 0
for _ in range(20):
    collections.deque(itertools.islice(loader, 100), maxlen=0)
    peak = max(peak, *(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("RssAnon")))
print(peak / 1000)
"""
RESUME = """
import sys, maskloom as ml
from benchmarks.runs import staged

loader = staged(ml.open(sys.argv[1]))
loader.seek(loader.stage_positions[int(sys.argv[2])] + 6400)
loader.load_state_dict(loader.state_dict())
next(iter(loader))
print(flush=True)
"""


def mixes(scratch, kind):
    """The same text either way. A view's documents are scattered, as a language's are in a crawl."""
    if kind == "views":
        corpus = ml.open(scratch / "large.corpus")
        parts = [corpus.select(np.arange(part, len(corpus), PARTS)) for part in range(PARTS)]
    else:
        parts = [ml.open(scratch / "parts" / str(part)) for part in range(PARTS)]
    return ml.Mix({str(name): (part, 1) for name, part in enumerate(parts)}, by="tokens")


def staged(corpus):
    stages = [ml.Stage(tokens=corpus.num_tokens // 3, objective=ml.MLM(rate=0.15)) for _ in range(3)]
    return ml.Loader(corpus, 512, 64, rows=FULL, threads=1, stages=stages)


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def many_parts(bench, large):
    slices = list(resharded(bench.corpus, PARTS // COPIES))
    for part in range(PARTS):
        write_corpus(bench.scratch / "parts" / str(part), large.tokenizer, [slices[part % len(slices)]])
    data = {"one": large, **{kind: mixes(bench.scratch, kind) for kind in ("views", "corpora")}}
    loaders = {kind: ml.Loader(each, 512, 64, rows=FULL, last="wrap", threads=1) for kind, each in data.items()}
    rates = race({kind: consume(partial(iter, each), 4000, 512 * 64) for kind, each in loaders.items()}, bench.rounds)
    for kind in ("views", "corpora"):
        name = f"a mix of {PARTS:,} {kind}"
        yield Result(
            name=name, unit=UNIT, ours=rates[kind], baseline_name="one corpus", baseline=rates["one"], at_least=0.5
        )
        peak = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, bench.scratch, kind])
        yield Result(name=f"{name}: peak private memory", unit="MB", ours=Figure([float(peak)]), at_most=500)

    # Each length is new, so that no counts come from the cache.
    lengths = range(500, 500 + bench.rounds + 1)
    rounds = [[seconds(partial(ml.Loader, data[kind], length)) for kind in ("views", "one")] for length in lengths][1:]
    views, whole = (Figure(list(side)) for side in zip(*rounds, strict=True))
    yield Result(
        name=f"counting {PARTS:,} views", unit="s", ours=views, baseline_name="their corpus", baseline=whole, at_most=30
    )


def selecting(bench):
    path, rng = bench.scratch / "many.jsonl", np.random.default_rng(0)
    with path.open("w") as file:
        for lang, quality in zip(
            rng.integers(400, size=DOCUMENTS).tolist(), rng.random(DOCUMENTS).tolist(), strict=True
        ):
            file.write(f'{{"text": "a b", "lang": "l{lang}", "quality": {quality:.3f}}}\n')
    folder = ml.build(path, bench.scratch / "many.corpus", tokenizer=BERT, split="none", keep=["lang", "quality"]).path
    query = {"lang": ["l1", "l2", "l3"], "quality": {"min": 0.8}, "tokens": {"min": 2}}
    times = [seconds(lambda: len(ml.open(folder).where(query))) for _ in range(bench.rounds)]
    yield Result(name="`where` on three columns of 10 million documents", unit="s", ours=Figure(times), at_most=2)


def stages(bench, large):
    def whole_run(make):
        deque(islice(loader := make(), steps), maxlen=0)
        return steps * loader.batch_size * loader.seq_len / 1e6

    steps, plain = len(staged(large)), partial(ml.Loader, large, 512, 64, rows=FULL, threads=1)
    contenders = {"staged": partial(whole_run, partial(staged, large)), "plain": partial(whole_run, plain)}
    rates = race(contenders, 2 * bench.rounds)
    yield Result(
        name="three stages",
        unit=UNIT,
        ours=rates["staged"],
        baseline_name="none",
        baseline=rates["plain"],
        at_least=0.9,
    )
    command = [sys.executable, "-c", RESUME, large.path]
    rounds = [[seconds_to_first_line([*command, stage]) for stage in "20"] for _ in range(bench.rounds)]
    last, first = (Figure(list(side)) for side in zip(*rounds, strict=True))
    yield Result(
        name="resuming in the last stage", unit="s", ours=last, baseline_name="the first", baseline=first, at_most=1.15
    )


def run(bench):
    # Byte-level, since a loader refuses a language that is mostly unknown tokens, as some are to mBERT.
    udhr = ml.build(bench.data / "text" / "udhr.jsonl.gz", bench.scratch / "udhr", tokenizer=ROBERTA, keep=["lang"])
    starts = [seconds_to_first_line([sys.executable, "-c", BY_LANGUAGE, udhr.path]) for _ in range(1 + bench.rounds)]
    languages = len(set(udhr.column("lang")))
    yield Result(name=f"the UDHR's {languages} languages: first batch", unit="s", ours=Figure(starts[1:]), at_most=3)
    (shard,) = bench.corpus.shards
    copies = [(shard.tokens, shard.sentences, shard.documents)] * COPIES
    large = write_corpus(bench.scratch / "large.corpus", bench.corpus.tokenizer, copies)
    yield from many_parts(bench, large)
    yield from stages(bench, large)
    yield from selecting(bench)
