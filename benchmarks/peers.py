"""litdata, mosaicml-streaming and Megatron on a local disk, in real tokens per CPU-second."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import maskloom as ml
from benchmarks.harness import Figure, Result, race
from benchmarks.loader import UNIT, ours, stored_rows

ROOT = Path(__file__).parent.parent
NAMES = {"litdata": "litdata", "mosaic": "mosaicml-streaming", "megatron": "Megatron's BERT dataset"}
OFFLINE = {"LITDATA_DISABLE_VERSION_CHECK": "1", "AWS_EC2_METADATA_DISABLED": "true"}


def command(action, kind, *arguments):
    python = sys.executable if kind == "maskloom" else ROOT / ".venv-peers/bin/python"
    return [python, "-W", "ignore", "-m", "benchmarks.peer_process", action, kind, *arguments]


def write(kind, rows, folder):
    subprocess.run(command("write", kind, rows, folder), cwd=ROOT, env=os.environ | OFFLINE, check=True)
    return folder


@contextmanager
def reader(kind, place, cache, **environment):
    """The seconds to its first batch, and a function that has it work: to millions of tokens, seconds, CPU seconds."""
    options = {"cwd": ROOT, "env": os.environ | OFFLINE | environment, "text": True, "bufsize": 1}
    with subprocess.Popen(command("read", kind, place, cache), stdin=-1, stdout=-1, **options) as process:

        def answer():
            return [float(word) for word in next(line for line in process.stdout if "result " in line).split()[1:]]

        def work(seconds, most=1e18):
            print(seconds, most, file=process.stdin)
            return answer()

        yield answer()[0], work


def run(bench):
    rows, corpus = stored_rows(bench).filename, bench.corpus
    places = {kind: write(kind, rows, bench.scratch / kind) for kind in ("litdata", "mosaic")}
    places["megatron"] = ml.export(corpus, bench.scratch / "megatron", "megatron").files[0].with_suffix("")
    own = {"token masking": ours(corpus), "sentence-order pairs": ours(corpus, rows=ml.Pairs(task="sop"))}
    samples = {name: [] for name in (*places, *own)}
    with ExitStack() as stack:
        peers = {
            kind: stack.enter_context(reader(kind, place, bench.scratch / f"{kind}-cache"))[1]
            for kind, place in places.items()
        }
        for _ in range(1 + bench.rounds):
            for name, figure in race(own, 1, warm_up=False).items():
                samples[name] += figure.samples
            for kind, work in peers.items():
                tokens, _, seconds = work(2)
                samples[kind].append(tokens / seconds)
    for kind in places:
        name = "sentence-order pairs" if kind == "megatron" else "token masking"
        found, theirs = (Figure(samples[each][1:]) for each in (name, kind))
        yield Result(name=name, unit=UNIT, ours=found, baseline_name=NAMES[kind], baseline=theirs, at_least=1)
