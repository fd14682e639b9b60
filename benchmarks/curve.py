"""Held-out loss against CPU time for a 3 × 128 ModernBERT from scratch: `ml.train`'s defaults, and run_mlm.py's recipe.

python -m benchmarks.curve wikipedia.jsonl.gz docs/images/loss_curve.svg    # about 35 minutes on one core
"""

import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

import maskloom as ml
from benchmarks.chart import OURS, THEIRS
from benchmarks.harness import cpu_seconds
from benchmarks.run_mlm import joined_rows, run_mlm
from benchmarks.steps import wikipedia

SEEDS, ARTICLES, HELD_OUT, VOCABULARY, LENGTH, EVERY = range(3), 8000, 200, 4096, 64, 125
TOKENS, THEIR_RATES = 2_000_000, (1.5e-3, 3e-3, 6e-3)
THEIR_RUN = {"max_steps": 1000, "per_device_train_batch_size": 32, "warmup_steps": 60}
THEIR_RUN |= {"adam_beta2": 0.98, "adam_epsilon": 1e-6, "weight_decay": 0.01}


def prepare(path, scratch):
    """The training texts, a WordPiece tokenizer learned from them, their corpus, and the held-out corpus."""
    texts, learner = wikipedia(path, ARTICLES), tokenizers.BertWordPieceTokenizer()
    learner.train_from_iterator(texts[HELD_OUT:], vocab_size=VOCABULARY, limit_alphabet=200, show_progress=False)
    tokenizer = transformers.BertTokenizerFast(vocab=learner.get_vocab(), model_input_names=["input_ids"])
    parts = {"train": texts[HELD_OUT:], "held": texts[:HELD_OUT]}
    corpora = [ml.build(part, scratch / name, tokenizer=tokenizer, progress=False) for name, part in parts.items()]
    return texts[HELD_OUT:], tokenizer, *corpora


def scored_batches(held_out, objective):
    """Whole sentences of one document to a row, as a model is used."""
    return list(islice(ml.Loader(held_out, LENGTH, 32, objective=objective, framework="torch"), 24))


def new_config(kind, layers, width):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": width // 64}
    own = {
        "modernbert": {"intermediate_size": width * 3 // 2, "cls_token_id": 2, "sep_token_id": 3},
        "bert": {"intermediate_size": width * 4},
        "llama": {"intermediate_size": width * 2, "tie_word_embeddings": True},
    }
    ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    return transformers.AutoConfig.for_model(kind, max_position_embeddings=LENGTH, **sizes, **ids, **own[kind])


def held_out_loss(model, batches):
    model.eval()
    with torch.no_grad():
        counts = [(batch["labels"] != -100).sum() for batch in batches]
        total = sum(ml.hf.loss(model, batch) * count for batch, count in zip(batches, counts, strict=True))
    model.train()
    return float(total / sum(counts))


def watched(model, batches, train, *arguments, **options):
    """[points, 2]: CPU seconds of training, without those of evaluating, and the held-out loss."""
    points, steps, start = [(0.0, held_out_loss(model, batches))], [], cpu_seconds()

    def after_step(*_):
        nonlocal start
        steps.append(None)
        if len(steps) % EVERY == 0:
            points.append((points[-1][0] + cpu_seconds() - start, held_out_loss(model, batches)))
            start = cpu_seconds()

    with register_optimizer_step_post_hook(after_step):
        train(model, *arguments, **options)
    if len(steps) % EVERY:
        points.append((points[-1][0] + cpu_seconds() - start, held_out_loss(model, batches)))
    return np.array(points)


def curves(path, scratch):
    """For each seed, their curve and ours. Theirs has the rate that did best on the first seed."""
    texts, tokenizer, corpus, held_out = prepare(path, scratch)
    batches, rows = scored_batches(held_out, ml.MLM()), joined_rows(texts, tokenizer, LENGTH)

    def curve(train, *arguments, seed, **options):
        torch.manual_seed(seed)
        model = transformers.ModernBertForMaskedLM(new_config("modernbert", 3, 128))
        return watched(model, batches, train, *arguments, seed=seed, **options)

    def theirs(rate, seed):
        return curve(run_mlm, rows, tokenizer, scratch / "theirs", seed=seed, learning_rate=rate, **THEIR_RUN)

    tried = {rate: theirs(rate, 0) for rate in THEIR_RATES}
    best = min(tried, key=lambda rate: tried[rate][-1, 1])
    print(
        "run_mlm.py's last loss at each rate:", {rate: round(float(points[-1, 1]), 3) for rate, points in tried.items()}
    )
    for seed in SEEDS:
        options = {"tokens": TOKENS, "held_out_tokens": 0, "progress": False}
        ours = curve(ml.train, corpus, scratch / f"ours{seed}", seed=seed, **options)
        yield theirs(best, seed) if seed else tried[best], ours


def draw(pairs):
    longest, low, high = max(curve[-1, 0] for pair in pairs for curve in pair), 3.5, 8.5
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="720" height="360" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="50" y="18">held-out loss, three seeds: maskloom train in blue, run_mlm.py in grey</text>',
        '<text x="370" y="354" text-anchor="middle">CPU seconds</text>',
    ]

    def place(seconds, loss):
        return round(50 + 640 * seconds / longest, 1), round(30 + 285 * (high - loss) / (high - low), 1)

    for loss in range(4, 9):
        y = place(0, loss)[1]
        parts.append(
            f'<path d="M50 {y}H690" stroke="#e4e8ef"/><text x="42" y="{y}" dy="4" text-anchor="end">{loss}</text>'
        )
    parts += [
        f'<text x="{place(at, 0)[0]}" y="334" text-anchor="middle">{at}</text>' for at in range(0, int(longest), 50)
    ]
    for pair in pairs:
        for curve, colour in zip(pair, (THEIRS, OURS), strict=True):
            line = " ".join("{},{}".format(*place(*point)) for point in curve.tolist())
            parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
    return "\n".join([*parts, "</svg>\n"])


def main(path, picture):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # for both sides
    pairs = []
    with tempfile.TemporaryDirectory() as scratch:
        for theirs, ours in curves(path, Path(scratch)):
            pairs.append((theirs, ours))
            (seconds, loss), reached = theirs[-1], ours[ours[:, 1] <= theirs[-1, 1], 0]
            when = f"in {reached[0]:.0f} s, {reached[0] / seconds:.2f} of the time" if len(reached) else "never"
            print(
                f"run_mlm.py: {loss:.3f} in {seconds:.0f} s. Ours: {when}; {ours[-1, 1]:.3f} in {ours[-1, 0]:.0f} s",
                flush=True,
            )
    Path(picture).write_text(draw(pairs), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
