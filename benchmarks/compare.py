"""Scoring words with a masked model: `compare`, and the usual loop that makes every logit."""

import gzip
import json
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

import psutil
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

import maskloom as ml
from benchmarks.harness import Figure, Result, race
from maskloom.evaluation.comparing.candidates import Candidate
from maskloom.evaluation.comparing.word_tasks import PairTask

BERT, XLMR = "google-bert/bert-base-cased", "FacebookAI/xlm-roberta-base"
PAIRS = 6
ROWS = 64


@torch.no_grad()
def usual_loop(model, tokenizer, sentences):
    """Each sentence's score. It takes the softmax only at the scored places, and sorts by length to spare padding."""
    rows = []
    for number, sentence in enumerate(sentences):
        encoded = tokenizer(sentence)
        ids, words = encoded.input_ids, encoded.word_ids()
        for place in range(1, len(ids) - 1):
            hidden = [at >= place and word == words[place] for at, word in enumerate(words)]
            row = [tokenizer.mask_token_id if hide else id for id, hide in zip(ids, hidden, strict=True)]
            rows.append((row, place, ids[place], number))
    rows.sort(key=lambda row: len(row[0]))
    scores = torch.zeros(len(sentences))
    for first in range(0, len(rows), ROWS):
        inputs, places, targets, numbers = map(list, zip(*rows[first : first + ROWS], strict=True))
        logits = model(**tokenizer.pad({"input_ids": inputs}, return_tensors="pt")).logits
        each = range(len(inputs))
        scores.index_add_(0, torch.tensor(numbers), logits[each, places].log_softmax(-1)[each, targets])
    return scores


def speed(name, pairs, rounds):
    """Both get a loaded model and tokenizer, and text."""
    candidate, tokenizer = Candidate(name, None, "cpu", False), AutoTokenizer.from_pretrained(name)
    model = candidate.load(needs_head=True)
    candidate.load = lambda needs_head: model
    sentences = [sentence for pair in pairs for sentence in pair]

    def ours():
        PairTask(pairs, [candidate]).outcomes(candidate, lambda tokens: None)
        return len(sentences)

    return race({"ours": ours, "usual": lambda: len(usual_loop(model, tokenizer, sentences))}, rounds)


def memory_beyond_the_model(text, words):
    """In GB, in a process of its own. The peak includes the tokenizer."""
    AutoModelForMaskedLM.from_pretrained  # noqa: B018, as importing is not scoring
    import scipy.special, sklearn  # noqa: E401, F401, I001

    before = psutil.Process().memory_info().rss
    ml.evaluation.compare(XLMR, text=[text], context=len(text), words=words, progress=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    weights = sum(each.nbytes for each in AutoModelForMaskedLM.from_pretrained(XLMR).parameters())
    return (peak - before - weights) / 1e9


def records(path):
    with gzip.open(path) as file:
        yield from map(json.loads, file)


def run(bench):
    some = islice(records(bench.data / "blimp" / "complex_NP_island.jsonl.gz"), PAIRS)
    pairs = [(each["sentence_good"], each["sentence_bad"]) for each in some]
    text = next(each["text"] for each in records(bench.wikipedia) if len(each["text"].split()) > 350)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        memory = pool.submit(memory_beyond_the_model, " ".join(text.split()[:350]), 12).result()
    yield Result(name="memory beyond XLM-R, for a text of 350 words", unit="GB", ours=Figure([memory]), at_most=1)
    for name, target in ((BERT, 1.3), (XLMR, 2.5)):
        rates = speed(name, pairs, bench.rounds)
        yield Result(
            name=f"scoring sentences with {name.partition('/')[2]}",
            unit="sentences/CPU-s",
            ours=rates["ours"],
            baseline_name=f"{ROWS} rows at a time, every logit",
            baseline=rates["usual"],
            at_least=target,
        )
