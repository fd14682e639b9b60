"""One small `ml.train` run. As a program, `FOLDER COUNT`, it kills so many runs again and again."""

import json
import os
import random
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook
from tqdm import tqdm

import maskloom as ml
from tests import toy
from tests.support import move_cache
from tests.training.runs import SIZES

STEPS = 12


def config(dropout=0.2):
    """A new model trains without dropout if its config has the usual 0.1."""
    drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return transformers.BertConfig(vocab_size=256, max_position_embeddings=32, **SIZES, **drops)


def train(folder, model=None, data=None, **options):
    defaults = {"steps": STEPS, "batch_size": 4, "grad_accum_steps": 2, "learning_rate": 0.01, "held_out_tokens": 400}
    data = toy.sample() if data is None else data
    return ml.train(model or config(), data, folder, progress=False, **defaults | options)


def outcome(folder):
    """The saved weights and the metrics."""
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    metrics = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return torch.cat([weights[name].flatten() for name in sorted(weights)]).tolist(), metrics


class Interrupting:
    """Sends this process a signal during a training step, whichever model takes it."""

    def __init__(self, step, number=signal.SIGTERM):
        self.left, self.number = step, number

    def __enter__(self):
        self.hook = register_optimizer_step_pre_hook(self.count)

    def count(self, *_):
        self.left -= 1
        if not self.left:
            os.kill(os.getpid(), self.number)

    def __exit__(self, *_):
        self.hook.remove()


def overfit_on_text(folder):
    """The held-out loss is lowest early on. The text is built into the cache."""
    documents = toy.documents(14, sentences=3)
    texts = [toy.tokenizer().decode([id for ids in document for id in ids]) for document in documents]
    options = {"steps": 20, "held_out_tokens": 40, "learning_rate": 0.1, "grad_accum_steps": 1, "workers": 1}
    return train(folder, data=texts, tokenizer=toy.tokenizer(), save_every=2, eval_every=3, **options)


def forked_run(folder, seconds):
    """Whether the run ended by itself within so many seconds."""
    if not (child := os.fork()):
        try:
            overfit_on_text(folder)
            os._exit(0)
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    deadline = time.monotonic() + seconds
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(child, signal.SIGKILL)
        time.sleep(0.002)
    assert ended[1] in (0, signal.SIGKILL)
    return ended[1] == 0


def kill_runs(folder, count):
    tqdm.monitor_interval = 0
    tqdm.set_lock(threading.RLock())  # its own is shared with the children, and one that is killed would keep it
    cache = folder / "cache"
    move_cache(pytest.MonkeyPatch(), "corpora", cache)
    unbroken = overfit_on_text(folder / "unbroken")
    assert unbroken.kept_step < unbroken.steps / 2 and any(cache.iterdir()), unbroken.kept_step
    start, rng, kills = time.monotonic(), random.Random(0), 0
    assert forked_run(folder / "timed", 100)
    seconds = time.monotonic() - start
    for number in range(count):
        longest = seconds / 2
        while not forked_run(folder / f"killed{number}", rng.uniform(0, longest)):
            kills, longest = kills + 1, longest * 1.05
            if kills % 2:
                shutil.rmtree(cache, ignore_errors=True)
    return kills


if __name__ == "__main__":
    print(kill_runs(Path(sys.argv[1]), int(sys.argv[2])))
