"""Whole training steps: `ml.train`'s against those of run_mlm.py, which are transformers' Trainer and collator."""

import gzip
import json
import subprocess
import sys
from itertools import islice

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

import maskloom as ml
from benchmarks.build import MEASURE, emptied
from benchmarks.harness import BERT, Figure, Result, cpu_seconds, race
from benchmarks.run_mlm import LIKE_THEIRS, joined_rows, run_mlm

XLMR = "FacebookAI/xlm-roberta-base"
LENGTH, BATCH = 512, 8
RATE = "tokens/CPU-s"
MODELS = [
    # layers, width, tokenizer, rows in a batch, timed steps, rounds, target
    (4, 256, BERT, BATCH, 2, 3, 2.5),
    (6, 768, BERT, BATCH, 1, 2, 1.45),
    (12, 768, BERT, 4, 1, 1, None),
    (4, 256, XLMR, 4, 1, 1, None),
]


def new_bert(layers, width, tokenizer, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": width, "num_attention_heads": width // 64, "intermediate_size": 4 * width}
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, num_hidden_layers=layers, **sizes
    )
    return transformers.BertForMaskedLM(config)


def wikipedia(path, count=None):
    with gzip.open(path) as lines:
        return [json.loads(line)["text"] for line in islice(lines, count)]


def seconds_of_steps(train):
    """From the end of the first step, which warms up, to the end of the last."""
    ends = []

    def note(*_):
        if torch.cuda.is_available():
            torch.cuda.synchronize()  # which spins, so that CPU time is the wall clock's
        ends.append(cpu_seconds())

    with register_optimizer_step_post_hook(note):
        train()
    return ends[-1] - ends[0]


def against_run_mlm(bench, layers, width, name, batch_size, steps, rounds, target):
    texts, tokenizer = wikipedia(bench.wikipedia, 2000), transformers.AutoTokenizer.from_pretrained(name)
    corpus = ml.build(texts, bench.scratch / "steps.corpus", tokenizer=name, overwrite=True, progress=False)
    rows, folder = joined_rows(texts, tokenizer, LENGTH), bench.scratch / "run"
    text_per_row = LENGTH - sum(sum(row["special_tokens_mask"]) for row in rows) / len(rows)

    def ours(seed):
        model, options = new_bert(layers, width, tokenizer), {**LIKE_THEIRS, "dropout": 0.1, "seed": seed}
        seconds = seconds_of_steps(
            lambda: ml.train(
                model, corpus, emptied(folder), steps=1 + steps, batch_size=batch_size, progress=False, **options
            )
        )
        first, *_, last = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return (last["tokens"] - first["tokens"]) / seconds

    def theirs(seed):
        model, options = new_bert(layers, width, tokenizer), {"per_device_train_batch_size": batch_size, "seed": seed}
        seconds = seconds_of_steps(
            lambda: run_mlm(model, rows, tokenizer, emptied(folder), max_steps=1 + steps, **options)
        )
        return steps * batch_size * text_per_row / seconds

    rates = [(ours(seed), theirs(seed)) for seed in range(min(rounds, bench.rounds))]
    return Result(
        name=f"a step of {batch_size} × {LENGTH}, BERT of {layers} × {width}, {len(tokenizer):,} ids",
        unit=RATE,
        ours=Figure([own for own, _ in rates]),
        baseline_name="run_mlm.py",
        baseline=Figure([other for _, other in rates]),
        at_least=target,
    )


def long_step(corpus, attention):
    """A function that takes one step on a packed row of 8,192. Only the attention differs: both use `ml.hf.loss`."""
    ids = {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
    sizes = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 384}
    model = transformers.ModernBertForMaskedLM(
        transformers.ModernBertConfig(vocab_size=corpus.tokenizer.vocab_size, **sizes, **ids)
    )
    if attention == "packed":
        ml.hf.use_packed_attention(model)
    optimizer, rows = torch.optim.AdamW(model.parameters(), fused=True), ml.Sentences(pack=True, max_per_row=1024)
    batches = iter(
        ml.Loader(corpus, 8192, 1, rows=rows, layout=ml.layouts.HuggingFace(model.config), framework="torch")
    )

    def step():
        ml.hf.loss(model, next(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return 8192

    return step


def peak_megabytes(corpus, attention):
    program = [sys.executable, "-c", MEASURE, sys.executable, "-m", __name__, str(corpus.path), attention]
    return Figure([float(subprocess.run(program, check=True, capture_output=True).stdout.split()[1])])


def run(bench):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # idle threads spin, which would count as work
    transformers.logging.disable_progress_bar()
    for model in MODELS:
        yield against_run_mlm(bench, *model)
    name, dense = "a step of 1 × 8,192, ModernBERT of 4 × 256", "with dense masks"
    rates = race({kind: long_step(bench.corpus, kind) for kind in ("packed", "dense")}, min(3, bench.rounds))
    yield Result(name=name, unit=RATE, ours=rates["packed"], baseline_name=dense, baseline=rates["dense"], at_least=2)
    ours, theirs = (peak_megabytes(bench.corpus, kind) for kind in ("packed", "dense"))
    yield Result(name=f"{name}: peak memory", unit="MB", ours=ours, baseline_name=dense, baseline=theirs, at_most=1)
    torch.set_num_threads(threads)


if __name__ == "__main__":
    long_step(ml.open(sys.argv[1]), sys.argv[2])()
