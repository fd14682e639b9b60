"""Run as a program: forks commands, kills them, reruns them, and fails unless each ends as an unbroken one does.

    python -m tests.building.victims every_step FOLDER SIGNAL [CASE...]    # before each change to the file system
    python -m tests.building.victims at_random FOLDER COUNT [CASE...]

It forks because forks start at once.
"""

import itertools
import os
import random
import shutil
import signal
import sys
import time
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import maskloom as ml
from maskloom.building import input_plan
from maskloom.building.merge import add_checksums
from maskloom.corpus.stored import verify_corpus
from maskloom.tokenizer.training import train_tokenizer
from tests.building.support import RECORDS, SMALL_BATCH, TEXTS, build, contents, write_inputs, write_jsonl
from tests.compatibility.test_stored import V1

CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link")
SIGNALS = (signal.SIGKILL, signal.SIGINT)


def cases(root):
    """Name → the folder to start from, if any, and a command on it."""
    few, many = write_jsonl(root / "few.jsonl", RECORDS[:25]), write_inputs(root / "many")
    other_tokenizer = train_tokenizer(TEXTS[:100], "wordpiece", 500)
    before, second = build(TEXTS[20:30], root / "before").path, build(few, root / "second", shard_tokens=1000).path
    other = build(TEXTS[20:30], root / "other", tokenizer=other_tokenizer).path

    def export(output, seed=0):
        ml.export(ml.Loader(ml.open(second), 32, seed=seed), output, "raw", rows_per_file=40, threads=0)

    export(root / "exported", seed=1)
    return {
        "build": (None, lambda output: build(few, output)),
        "overwrite": (before, lambda output: build(few, output, overwrite=True)),
        "another_tokenizer": (other, lambda output: build(few, output, overwrite=True)),
        "append": (before, lambda output: build(few, output, append=True, dedupe=True)),
        "merge": (None, lambda output: ml.merge([before, second], output)),
        "merge_over": (other, lambda output: ml.merge([before, second], output, overwrite=True)),
        "add_checksums": (V1 / "corpus", add_checksums),
        "export": (None, export),
        "export_over": (root / "exported", export),
        "many_files": (None, lambda output: build(many, output)),
        "workers": (None, lambda output: build(many, output, workers=2)),
        "workers_over": (other, lambda output: build(many, output, workers=2, overwrite=True)),
    }


def digest_if_any(folder):
    try:
        digest = ml.open(folder).digest
    except ml.DataError:
        return None
    if (folder / "manifest.json").exists():
        verify_corpus(folder)
    return digest


class Case:
    def __init__(self, root, name, before, command):
        self.name, self.before, self.command, self.output = name, before, command, root / "output"
        start = time.monotonic()
        assert self.finished(self.start())
        self.seconds, self.unbroken = time.monotonic() - start, contents(self.output)
        self.digests = {before and digest_if_any(before), digest_if_any(self.output)}
        if name == "export_over":  # its files give way to the new ones under a journal, and readers are told to wait
            self.digests.add(None)

    def start(self, prepare=lambda: None):
        shutil.rmtree(self.output, ignore_errors=True)
        if self.before:
            shutil.copytree(self.before, self.output)
        return self.fork(prepare)

    def fork(self, prepare=lambda: None):
        ready, told = os.pipe()
        if child := os.fork():
            os.close(told)
            os.read(ready, 1)
            os.close(ready)
            return child
        status = 1
        try:
            try:
                os.setpgid(0, 0)
                prepare()
                os.close(told)
                self.command(self.output)
                status = 0
            except Exception:
                sys.excepthook(*sys.exc_info())
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        finally:  # Ctrl-C may come at any line above
            os._exit(status)

    def finished(self, child):
        return os.waitpid(child, 0)[1] == 0

    def check(self, moment):
        """The folder reads as it did before or as it will after, and a rerun gives the bytes of an unbroken run."""
        assert digest_if_any(self.output) in self.digests, (self.name, moment)
        if "workers" in self.name:  # a pool leaves threads behind, which later forks must not inherit
            assert self.finished(self.fork()), (self.name, moment)
        else:
            self.command(self.output)
        assert (found := contents(self.output)) == self.unbroken, (self.name, moment, found.keys() ^ self.unbroken)


def every_step(chosen, number):
    """That signal before the first change to the file system, before the second, and so on."""

    def doom(step):
        steps = itertools.count()
        sys.addaudithook(lambda event, _: event in CHANGES and next(steps) == step and signal.raise_signal(number))

    for case in chosen:
        for step in itertools.count():
            if case.finished(case.start(partial(doom, step))):
                break
            case.check(step)
            yield case.name


def at_random(chosen, count):
    """Ctrl-C goes to the whole group, as from a terminal. A kill goes to it, or leaves the workers behind."""
    moments = random.Random(0)
    for case in itertools.islice(itertools.cycle(chosen), count):
        while True:
            delay, number = moments.uniform(0, case.seconds), moments.choice(SIGNALS)
            send = os.killpg if number == signal.SIGINT or moments.random() < 0.5 else os.kill
            child = case.start()
            time.sleep(delay)
            send(child, number)
            if not case.finished(child):
                break
        case.check((delay, number))
        yield case.name


def main(how, root, number, *names):
    root, input_plan.BATCH_BYTES, os.fsync = Path(root), SMALL_BATCH, lambda descriptor: None
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    warnings.simplefilter("ignore")
    chosen = [Case(root, name, *case) for name, case in cases(root).items() if name in names or not names]
    kills = globals()[how](chosen, int(number))
    for name, kills_of_case in Counter(kills).items():
        print(name, kills_of_case)


if __name__ == "__main__":
    main(*sys.argv[1:])
