"""Whole builds with each kind of tokenizer, against the `tokenizers` library encoding text that is in memory."""

import gzip
import json

import tokenizers

import maskloom as ml
from benchmarks.build import RATE, SLICE, emptied, megabytes
from benchmarks.harness import Result, cpu_seconds, race
from tests.support import MBERT, T5, XLMR
from tests.tokenizer.support import sentencepiece_bpe


def texts_of(path):
    with gzip.open(path) as file:
        return [json.loads(line)["text"] for line in file]


def against_the_library(bench, label, source, path, least, counts_loading=True):
    """Ours starts each round with a new engine, so that it finds no word in its cache."""
    texts, source, file = texts_of(path), ml.Tokenizer(source), bench.scratch / "tokenizer.json"
    file.write_text(source.json, encoding="utf-8")
    size, sample, library = megabytes(texts), texts[::SLICE], tokenizers.Tokenizer.from_str(source.json)
    uncounted = 0.0

    def ours():
        nonlocal uncounted
        start, tokenizer = cpu_seconds(), ml.Tokenizer.restore(file, source.describe())
        if not counts_loading:
            tokenizer._encoder("text").reference.ids(b"a")  # the engine, and the library that it asks of rare words
            uncounted += cpu_seconds() - start
        ml.build(path, emptied(bench.scratch / "build"), tokenizer=tokenizer, workers=1, progress=False)
        return size

    def theirs():
        library.encode_batch_fast(sample, add_special_tokens=False)
        return megabytes(sample)

    rates = race({"ours": ours, "theirs": theirs}, bench.rounds, clock=lambda: cpu_seconds() - uncounted)
    sides = {"ours": rates["ours"], "baseline_name": "tokenizers", "baseline": rates["theirs"]}
    return Result(name=f"build, {label}", unit=RATE, **sides, at_least=least)


def run(bench):
    for label, name, least in (("XLM-R", XLMR, 13.3), ("T5", T5, 15)):
        yield against_the_library(bench, label, name, bench.wikipedia, least)
    # The real ones can't be downloaded without signing in, so these have their steps and a vocabulary trained here.
    for family in ("llama 2", "mmbert"):
        trained = tokenizers.Tokenizer.from_str(sentencepiece_bpe(family, texts_of(bench.wikipedia)[::4], 32_000))
        yield against_the_library(bench, f"BPE with byte fallback, like {family}", trained, bench.wikipedia, 6.5)
    for label, name in (("mBERT", MBERT), ("XLM-R", XLMR)):
        udhr = bench.data / "text" / "udhr.jsonl.gz"
        yield against_the_library(bench, f"the UDHR, {label}, loading not counted", name, udhr, 4, False)
