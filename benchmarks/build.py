"""Building a corpus: against other tools, against the bare engines, and at size."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from itertools import chain

import numpy as np

import maskloom as ml
from benchmarks.harness import BERT, Figure, Result, cpu_seconds, race

ROBERTA = "FacebookAI/roberta-base"
SLICE = 16
"""The slow baselines get one document in so many."""
RATE = "MB/CPU-s"

# Run by a small process, because a child's peak memory starts out as its parent's.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - start, peak / 1e6)
"""


def megabytes(texts):
    return sum(len(text.encode()) for text in texts) / 1e6


def emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def run_mlm(path, tokenizer, scratch):
    """The preparation of transformers' run_mlm.py: load, tokenize, then join and cut into rows."""
    import datasets

    def tokenize(batch):
        return tokenizer(batch["text"], return_special_tokens_mask=True, verbose=False)

    def group(batch):
        joined = {name: list(chain.from_iterable(rows)) for name, rows in batch.items()}
        starts = range(0, len(joined["input_ids"]) - 511, 512)
        return {name: [values[start : start + 512] for start in starts] for name, values in joined.items()}

    datasets.disable_progress_bars()
    raw = datasets.Dataset.from_json(str(path), cache_dir=str(emptied(scratch)))
    raw.map(tokenize, batched=True, remove_columns=raw.column_names).map(group, batched=True)


def datatrove(path, tokenizer_json, scratch):
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer
    from loguru import logger

    logger.disable("datatrove")
    documents = JsonlReader(str(path.parent), glob_pattern=path.name).run()
    DocumentTokenizer(str(emptied(scratch)), str(tokenizer_json), shuffle_documents=False).run(documents)


def bare_tokie(texts, tokenizer_json):
    import tokie

    engine = tokie.Tokenizer.from_json(str(tokenizer_json))
    for first in range(0, len(texts), 1000):
        engine.encode_batch_flat(texts[first : first + 1000], add_special_tokens=False)


def bare_gigatoken(texts, tokenizer_json):
    import gigatoken

    engine = gigatoken.Tokenizer.from_json(tokenizer_json.read_bytes())
    for first in range(0, len(texts), 1000):
        engine.encode_batch(texts[first : first + 1000], parallel=False)


def speeds(bench, kind, name, bare_name, bare, share_of_bare):
    from transformers import AutoTokenizer

    with gzip.open(bench.wikipedia) as file:
        lines = file.readlines()
    texts = [json.loads(line)["text"] for line in lines]
    sample, scratch = bench.scratch / "sample.jsonl.gz", bench.scratch / "build"
    sample.write_bytes(gzip.compress(b"".join(lines[::SLICE])))
    tokenizer_json, source = bench.scratch / f"{kind}.json", ml.Tokenizer(name)
    tokenizer_json.write_text(source.json, encoding="utf-8")

    # Everyone loads an engine afresh each round, so that nobody finds the text in a cache.
    def fresh():
        return ml.Tokenizer.restore(tokenizer_json, source.describe())

    def ours(inputs, split):
        ml.build(inputs, emptied(scratch), tokenizer=fresh(), split=split, workers=1, progress=False)

    def encoder_alone():
        tokenizer = fresh()
        for first in range(0, len(texts), 1000):
            tokenizer.encode_documents(texts[first : first + 1000], "none")

    def doing(size, work, *arguments):
        return lambda: work(*arguments) or size

    whole, sliced = partial(doing, megabytes(texts)), partial(doing, megabytes(texts[::SLICE]))
    rates = race(
        {
            "sentences": whole(ours, bench.wikipedia, "sentence"),
            "file": whole(ours, bench.wikipedia, "none"),
            "memory": whole(ours, texts, "none"),
            "datasets.map": sliced(run_mlm, sample, AutoTokenizer.from_pretrained(name), scratch),
            "datatrove": sliced(datatrove, sample, tokenizer_json, scratch),
            bare_name: whole(bare, texts, tokenizer_json),
            "our encoder alone": whole(encoder_alone),
        },
        bench.rounds,
    )
    for label, contender, baseline, target in (
        ("with sentences, from .jsonl.gz", "sentences", "datasets.map", 35),
        ("with sentences, from .jsonl.gz", "sentences", "datatrove", 1),
        ('split="none", from .jsonl.gz', "file", bare_name, share_of_bare[0]),
        ('split="none", from memory', "memory", bare_name, share_of_bare[1]),
        ('split="none", from .jsonl.gz', "file", "our encoder alone", None),
    ):
        yield Result(
            name=f"build, {kind}, {label}",
            unit=RATE,
            ours=rates[contender],
            baseline_name=baseline,
            baseline=rates[baseline],
            at_least=target,
        )


def commands(bench, runs, rounds):
    """Name → the seconds and the largest process's peak MB of `maskloom build`, interleaved."""
    samples = {name: [] for name in runs}
    for _ in range(rounds):
        for name, (path, tokenizer, workers) in runs.items():
            command = [sys.executable, "-m", "maskloom", "build", path, "-o", emptied(bench.scratch / "build")]
            command += ["--tokenizer", tokenizer, "--workers", str(workers), "--quiet"]
            quiet = {**os.environ, "PYTHONWARNINGS": "ignore"}
            printed = subprocess.check_output([sys.executable, "-c", MEASURE, *command], env=quiet)
            samples[name].append(list(map(float, printed.split())))
    return [{name: Figure([run[column] for run in found]) for name, found in samples.items()} for column in (0, 1)]


def whole_command(bench):
    """Each side is a process of its own, with its imports, on all the text."""
    ours = [sys.executable, "-m", "maskloom", "build", bench.wikipedia, "--tokenizer", BERT, "--workers", "1", "-q"]
    programs = {
        "ours": [*ours, "-o", bench.scratch / "build"],
        "theirs": [sys.executable, "-m", "benchmarks.build", bench.wikipedia, bench.scratch / "build"],
    }

    def command(name):
        emptied(bench.scratch / "build")
        subprocess.run(programs[name], check=True, stdout=subprocess.DEVNULL)
        return 1

    command("ours")
    rates = race({name: partial(command, name) for name in programs}, min(2, bench.rounds), warm_up=False)
    sides = {"ours": rates["ours"], "baseline_name": "a script with datasets.map", "baseline": rates["theirs"]}
    yield Result(name="`maskloom build` of Wikipedia, WordPiece", unit="builds/CPU-s", **sides, at_least=22)


def scaling(bench):
    tenfold, tokenizer = bench.scratch / "tenfold.jsonl.gz", bench.corpus.path
    tenfold.write_bytes(bench.wikipedia.read_bytes() * 10)
    runs = {
        "once": (bench.wikipedia, tokenizer, 2),
        "tenfold": (tenfold, tokenizer, 2),
        "alone": (tenfold, tokenizer, 1),
    }
    seconds, peaks = commands(bench, runs, min(bench.rounds, 2))
    tenfold.unlink()
    for name, unit, figures, most in (("time", "s", seconds, 11), ("peak memory", "MB", peaks, 1.3)):
        yield Result(
            name=f"ten times the file, {name}",
            unit=unit,
            ours=figures["tenfold"],
            baseline_name="the file once",
            baseline=figures["once"],
            at_most=most,
        )
    speed = {
        name: Figure([10 * bench.corpus.num_tokens / 1e6 / took for took in seconds[name].samples]) for name in runs
    }
    yield Result(
        name="two workers on that one file, wall clock",
        unit="M tokens/s",
        ours=speed["tenfold"],
        baseline_name="one worker",
        baseline=speed["alone"],
        at_least=1.2,
    )
    yield Result(name="peak memory of any process of that build", unit="MB", ours=peaks["tenfold"], at_most=1000)


def serial_share(bench):
    """The CPU time of the process that leads a build of many files, as a share of everyone's."""
    (folder := bench.scratch / "many").mkdir()
    for number in range(40):
        shutil.copy(bench.wikipedia, folder / f"{number}.jsonl.gz")
    tokenizer, output = bench.corpus.tokenizer, emptied(bench.scratch / "build")
    own, everyone = time.process_time(), cpu_seconds()
    ml.build(folder, output, tokenizer=tokenizer, workers=2, progress=False)
    share = Figure([100 * (time.process_time() - own) / (cpu_seconds() - everyone)])
    emptied(folder)
    yield Result(name="40 files: the leading process's share of CPU time", unit="%", ours=share, at_most=0.66)


def giants(bench):
    with gzip.open(bench.wikipedia) as file:
        text = "\n\n".join(json.loads(line)["text"] for line in file)
    documents = {
        "one 50 MB document": [text[:50_000_000]],
        # WordPiece makes one unknown token of it, and a build refuses an input that is mostly unknown.
        "1 MB without a space": [text[:3_000_000], "".join(filter(str.isalpha, text[:2_000_000]))[:1_000_000]],
    }
    for name, texts in documents.items():
        path = bench.scratch / "giant.jsonl"
        path.write_text("\n".join(json.dumps({"text": each}) for each in texts))
        _, peaks = commands(bench, {"WordPiece": (path, BERT, 1), "BPE": (path, ROBERTA, 1)}, 1)
        for kind, peak in peaks.items():
            yield Result(name=f"peak memory, {name}, {kind}", unit="MB", ours=peak, at_most=2000)


def unused_fields(bench):
    """A 40 MB line that is nearly all in a field that isn't read, against the same bytes as short lines."""
    for name, item in {"numbers": "0.5", "empty lists": "[]"}.items():
        runs = {}
        for lines in (1, 4000):
            unused = ",".join([item] * (40_000_000 // lines // (len(item) + 1)))
            path = bench.scratch / f"unused-{lines}.jsonl"
            path.write_text(f'{{"text": "A short text.", "unused": [{unused}]}}\n' * lines)
            runs[lines] = path, BERT, 1
        _, peaks = commands(bench, runs, 1)
        yield Result(
            name=f"peak memory, a 40 MB line of unused {name}",
            unit="MB",
            ours=peaks[1],
            baseline_name="the same in 4,000 lines",
            baseline=peaks[4000],
            at_most=2,
        )


def ready_ids(bench):
    """Wikipedia's ids ten times over, with a separator after each document."""
    corpus, path = bench.corpus, bench.scratch / "train.bin"
    (shard,) = corpus.shards
    ids = np.tile(np.insert(shard.tokens, shard.sentences[shard.documents[1:]], corpus.tokenizer.sep_id), 10)
    ids.tofile(path)

    def build():
        options = {"tokenizer": corpus.tokenizer, "dtype": "uint16", "workers": 1, "progress": False}
        return ml.build(path, emptied(bench.scratch / "build"), **options).num_tokens / 1e6

    rate = race({"ids": build}, bench.rounds)["ids"]
    yield Result(name="build, from a flat file of ids", unit="M tokens/CPU-s", ours=rate, at_least=70)


def run(bench):
    yield from ready_ids(bench)
    yield from speeds(bench, "WordPiece", BERT, "tokie", bare_tokie, (0.7, 0.7))
    yield from speeds(bench, "BPE", ROBERTA, "gigatoken", bare_gigatoken, (0.35, 0.4))
    yield from whole_command(bench)
    yield from scaling(bench)
    yield from serial_share(bench)
    yield from giants(bench)
    yield from unused_fields(bench)


if __name__ == "__main__":
    from transformers import AutoTokenizer

    run_mlm(sys.argv[1], AutoTokenizer.from_pretrained(BERT), sys.argv[2])
