"""Real tokens per CPU-second, over all threads, from shuffled rows masked at 15%."""

import time
from collections import deque
from functools import partial
from itertools import islice

import numpy as np

import maskloom as ml
from benchmarks import baselines
from benchmarks.harness import Figure, Result, race
from tests.array_corpora import write_corpus
from tests.support import T5

FULL = ml.Chunks(across_documents=True, tail="drop")
UNIT = "M tokens/CPU-s"
TOKENS = 60_000_000

COPY, NUMPY, GRAIN = "copy limit", "NumPy", "Grain"
COLLATOR, WORD_COLLATOR = "HF collator", "HF whole-word collator"
TOKEN, WORD = "token masking", "whole-word masking"
OTHER_RECIPES = {
    # the least shares of the copy limit, and of NumPy's speed
    "span masking": (0.13, 1.5),
    "pairs": (0.08, 0.72),
    "packed pairs": (0.12, 1.0),
    "packed sentences": (0.26, 1.5),
    "frequency-weighted": (0.07, 0.67),
}
COMPARISONS = [
    (TOKEN, COPY, 0.27),
    (TOKEN, NUMPY, 2.35),
    (TOKEN, GRAIN, None),
    (TOKEN, COLLATOR, 100),
    (WORD, COPY, 0.2),
    (WORD, NUMPY, 1.75),
    (WORD, WORD_COLLATOR, None),
    *((name, *goal) for name, least in OTHER_RECIPES.items() for goal in zip((COPY, NUMPY), least, strict=True)),
    ("T5 spans", NUMPY, 1.2),
    ("diffusion", NUMPY, 1.5),
    ("128 × 8", TOKEN, 0.37),
    ("8192 × 4, packed", TOKEN, 0.5),
    ("1,000 shards", TOKEN, 0.8),
    ("mix of 10 corpora", TOKEN, 0.8),
]


def consume(batches, count, tokens_each):
    """A contender that takes `count` batches and drops them."""

    def contender():
        deque(islice(batches(), count), maxlen=0)
        return count * tokens_each / 1e6

    return contender


def ours(data, seq_len=512, batch_size=64, rows=FULL, **options):
    """A fresh loop each time, so that nothing is made ahead while another contender is timed."""
    loader = ml.Loader(data, seq_len, batch_size, rows=rows, last="wrap", **{"threads": 1, **options})
    account = loader.account
    real = 1 - account.padding / (account.rows * seq_len) if account else 1
    return consume(partial(iter, loader), TOKENS // (seq_len * batch_size), real * seq_len * batch_size)


def theirs(batches, count):
    return consume(lambda: batches, count, 512 * 64)


def resharded(corpus, count):
    (shard,) = corpus.shards
    for part in np.array_split(np.arange(len(corpus)), count):
        documents, sentences = shard.offsets(part[0], part[-1] + 1)
        yield shard.tokens[sentences[0] : sentences[-1]], sentences - sentences[0], documents - documents[0]


def stored_rows(bench):
    """Our full rows as one memory-mapped uint16 matrix, for the baselines."""
    loader = ml.Loader(bench.corpus, 512, rows=FULL, shuffle=False)
    np.save(bench.scratch / "rows.npy", loader.row_maker.at(np.arange(loader.num_rows)).tokens.astype(np.uint16))
    return np.load(bench.scratch / "rows.npy", mmap_mode="r")


def our_contenders(bench):
    corpus, tokenizer = bench.corpus, bench.corpus.tokenizer
    tenths = [
        write_corpus(bench.scratch / f"tenth-{n}", tokenizer, [part]) for n, part in enumerate(resharded(corpus, 10))
    ]
    return {
        TOKEN: ours(corpus),
        WORD: ours(corpus, objective=ml.MLM(unit="word")),
        "span masking": ours(corpus, objective=ml.MLM(unit="span")),
        "pairs": ours(corpus, rows=ml.Pairs(), layout="segments"),
        "packed pairs": ours(corpus, rows=ml.Pairs(pack=True), layout="segments"),
        "packed sentences": ours(corpus, rows=ml.Sentences(pack=True), layout="segments"),
        "frequency-weighted": ours(corpus, objective=ml.MLM(word_weights=corpus.document_frequencies(), power=-0.5)),
        "T5 spans": ours(ml.build(bench.wikipedia, bench.scratch / "t5", tokenizer=T5), objective=ml.SpanCorruption()),
        "diffusion": ours(corpus, objective=ml.Diffusion()),
        "128 × 8": ours(corpus, 128, 8),
        "8192 × 4, packed": ours(corpus, 8192, 4, ml.Chunks(pack=True, max_per_row=1024), layout="segments"),
        "1,000 shards": ours(write_corpus(bench.scratch / "shards", tokenizer, resharded(corpus, 1000))),
        "mix of 10 corpora": ours(ml.Mix({str(n): (tenth, 1) for n, tenth in enumerate(tenths)})),
    }


def thread_gain(bench, rows):
    def copy(threads):
        baselines.copy_on_threads(rows, 64, 4000, threads)
        return 1

    contenders = {("ours", n): ours(bench.corpus, threads=n) for n in (1, 2)} | {
        ("copy", n): partial(copy, n) for n in (1, 2)
    }
    rates = race(contenders, 3 * bench.rounds, clock=time.perf_counter)
    ours_gain, copy_gain = (
        Figure([two / one for one, two in zip(rates[name, 1].samples, rates[name, 2].samples, strict=True)])
        for name in ("ours", "copy")
    )
    yield Result(name="two threads, wall clock", unit="M tokens/s", ours=rates["ours", 2])
    yield Result(
        name="gain from a second thread",
        unit="×",
        ours=ours_gain,
        baseline_name="copy kernel",
        baseline=copy_gain,
        at_least=0.75,
    )


def dense_masks(bench):
    from transformers import BertConfig

    layout, mask = ml.layouts.HuggingFace(BertConfig()), np.empty((64, 1, 512, 512), np.float32)
    loader = ml.Loader(
        bench.corpus, 512, 64, rows=ml.Sentences(pack=True), layout=layout, framework="torch", last="wrap"
    )
    filling = iter(lambda: mask.fill(np.finfo(np.float32).min), True)
    rates = race({"ours": consume(partial(iter, loader), 60, 512 * 64), "fill": theirs(filling, 60)}, bench.rounds)
    sides = {"ours": rates["ours"], "baseline_name": "filling an array of the mask's size", "baseline": rates["fill"]}
    return Result(name="packed rows with dense masks, in torch", unit=UNIT, **sides, at_least=0.5)


def all_occurrences(bench):
    objective = ml.MLM(word_weights=bench.corpus.document_frequencies(), power=-0.5, all_occurrences=True)
    rates = race(
        {length: ours(bench.corpus, length, 32768 // length, objective=objective) for length in (512, 32768)},
        bench.rounds,
    )
    sides = {"ours": rates[32768], "baseline_name": "length 512", "baseline": rates[512]}
    return Result(name="all_occurrences, at length 32,768", unit=UNIT, **sides, at_least=0.5)


def run(bench):
    rows, tokenizer = stored_rows(bench), bench.corpus.tokenizer
    contenders = our_contenders(bench) | {
        COPY: theirs(baselines.copy_limit(rows, 64), 3000),
        NUMPY: theirs(baselines.numpy_batches(rows, 64, tokenizer), 500),
        GRAIN: theirs(baselines.grain_batches(rows, 64, tokenizer), 100),
        COLLATOR: theirs(baselines.collator_batches(rows, 64, str(bench.scratch / "hf"), False), 10),
        WORD_COLLATOR: theirs(baselines.collator_batches(rows, 64, str(bench.scratch / "hf-words"), True), 3),
    }
    rates = race(contenders, 3 * bench.rounds)
    for name, baseline, least in COMPARISONS:
        yield Result(
            name=name, unit=UNIT, ours=rates[name], baseline_name=baseline, baseline=rates[baseline], at_least=least
        )
    yield dense_masks(bench)
    yield all_occurrences(bench)
    yield from thread_gain(bench, rows)
