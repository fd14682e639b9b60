"""GPT-2 on 200 LAMBADA passages: `evaluate`, and the usual loop that pads to 196 and computes every logit."""

import json
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskloom as ml
from benchmarks.harness import Figure, Result

GPT2 = "openai-community/gpt2"
PASSAGES = 200
PAD_TO = 196
BATCH_SIZE = 8
PARTS = 2
"""A pass takes minutes, so there is one, whatever the rounds. The two take turns on its parts, which gives a spread."""


def usual_loop(model, tokenizer, texts):
    predictions = []
    for first in range(0, len(texts), BATCH_SIZE):
        batch = tokenizer(
            texts[first : first + BATCH_SIZE],
            padding="max_length",
            truncation=True,
            max_length=PAD_TO,
            return_tensors="pt",
        )
        with torch.no_grad():
            logits = model(batch["input_ids"], use_cache=False).logits
        before_last = batch["attention_mask"].sum(1) - 2
        predictions += logits[torch.arange(len(logits)), before_last].argmax(-1).tolist()
    return predictions


def ours(model, tokenizer, texts):
    loader = ml.evaluation.LastTokenLoader(texts, tokenizer, BATCH_SIZE, seq_len=PAD_TO - 1)
    return [passage.predicted[0] for passage in ml.evaluation.evaluate(model, loader).passages]


def run(bench):
    with (bench.data / "lambada" / "lambada_test.jsonl").open(encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in file][:PASSAGES]
    model = AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32)
    tokenizers = {
        ours: ml.Tokenizer(GPT2),
        usual_loop: AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>", truncation_side="left"),
    }
    rates, answers = {way: [] for way in tokenizers}, {way: [] for way in tokenizers}
    for way, tokenizer in tokenizers.items():
        way(model, tokenizer, texts[:1])
    for part in (texts[first : first + PASSAGES // PARTS] for first in range(0, PASSAGES, PASSAGES // PARTS)):
        for way, tokenizer in tokenizers.items():
            start = time.process_time()
            answers[way] += way(model, tokenizer, part)
            rates[way].append(len(part) / (time.process_time() - start))
    yield Result(
        name=f"evaluating {PASSAGES} passages, tokenizing included",
        unit="passages/CPU-s",
        ours=Figure(rates[ours]),
        baseline_name=f"pad to {PAD_TO}, every logit",
        baseline=Figure(rates[usual_loop]),
        at_least=2.5,
    )
    same = sum(a == b for a, b in zip(answers[ours], answers[usual_loop], strict=True))
    yield Result(name="the same predicted token", unit="passages", ours=Figure([same]), at_least=PASSAGES)
