"""Held-out loss against CPU time for a 2 × 128 BERT from scratch: `ml.train` and run_mlm.py's recipe.

python -m benchmarks.curve wikipedia.jsonl.gz docs/images/loss_curve.svg    # about 45 minutes on one core
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

import maskloom as ml
from benchmarks.chart import OURS, THEIRS
from benchmarks.harness import BERT, cpu_seconds
from benchmarks.steps import BATCH, LENGTH, joined_rows, new_bert, run_mlm, wikipedia

SEEDS, HELD_OUT, LEARNING_RATE, EVERY = range(3), 96, 1e-3, 10
THEIR_STEPS, OUR_STEPS = 160, 240
"""Ours goes on for longer, to be sure of passing their last loss."""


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
    return np.array(points)


def curves(path, scratch):
    """For each seed, their curve and ours."""
    texts, tokenizer = wikipedia(path, 8000), transformers.AutoTokenizer.from_pretrained(BERT)
    held_out, corpus = (
        ml.build(part, scratch / name, tokenizer=BERT)
        for name, part in (("held", texts[:HELD_OUT]), ("train", texts[HELD_OUT:]))
    )
    # One document to a row, as a model is used. Neither side trains on such rows.
    batches, rows = (
        list(ml.Loader(held_out, LENGTH, BATCH, framework="torch", last="short")),
        joined_rows(texts[HELD_OUT:], tokenizer),
    )
    as_ours = {
        "adam_beta2": 0.98,
        "adam_epsilon": 1e-6,
        "weight_decay": 0.01,
        "warmup_steps": round(0.06 * THEIR_STEPS),
    }
    for seed in SEEDS:
        shared = {"learning_rate": LEARNING_RATE, "seed": seed}
        first, second = (new_bert(2, 128, tokenizer, seed) for _ in range(2))
        theirs = watched(
            first, batches, run_mlm, rows, tokenizer, scratch / "theirs", max_steps=THEIR_STEPS, **as_ours, **shared
        )
        options = {"steps": OUR_STEPS, "batch_size": BATCH, "held_out_tokens": 0, "progress": False}
        yield theirs, watched(second, batches, ml.train, corpus, scratch / f"ours{seed}", **options, **shared)


def draw(pairs):
    longest, low, high = max(curve[-1, 0] for pair in pairs for curve in pair), 6.5, 10.5
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="720" height="360" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="50" y="18">held-out loss, three seeds: maskloom train in blue, run_mlm.py in grey</text>',
        '<text x="370" y="354" text-anchor="middle">CPU seconds</text>',
    ]

    def place(seconds, loss):
        return round(50 + 640 * seconds / longest, 1), round(30 + 285 * (high - loss) / (high - low), 1)

    for loss in range(7, 11):
        y = place(0, loss)[1]
        parts.append(
            f'<path d="M50 {y}H690" stroke="#e4e8ef"/><text x="42" y="{y}" dy="4" text-anchor="end">{loss}</text>'
        )
    parts += [
        f'<text x="{place(at, 0)[0]}" y="334" text-anchor="middle">{at}</text>' for at in range(0, int(longest), 100)
    ]
    for pair in pairs:
        for curve, colour in zip(pair, (THEIRS, OURS), strict=True):
            line = " ".join("{},{}".format(*place(*point)) for point in curve.tolist())
            parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
    return "\n".join([*parts, "</svg>\n"])


def main(path, picture):
    torch.set_num_threads(1)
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
