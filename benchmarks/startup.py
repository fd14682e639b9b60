"""Wall-clock seconds from the start of a process."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Figure, Result

FIRST_BATCH = "import sys, maskloom as ml; next(iter(ml.Loader(ml.open(sys.argv[1]), 512, 64))); print(flush=True)"


def seconds_to_first_line(command, **environment):
    start = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env={**os.environ, **environment}, **pipes) as process:
        process.stdout.readline()
        seconds = time.perf_counter() - start
        errors = process.communicate()[1].decode()
    if process.returncode:
        raise RuntimeError(errors)
    return seconds


def run(bench):
    first_batch, samples = [sys.executable, "-c", FIRST_BATCH, bench.corpus.path], {"cold": [], "warm": [], "help": []}
    for _ in range(bench.rounds):
        cache = tempfile.mkdtemp(dir=bench.scratch)
        for state in ("cold", "warm"):
            samples[state].append(seconds_to_first_line(first_batch, MASKLOOM_CACHE=cache))
        samples["help"].append(seconds_to_first_line([Path(sys.executable).with_name("maskloom"), "--help"]))
    yield Result(name="first batch, warm kernel cache", unit="s", ours=Figure(samples["warm"]), at_most=1.5)
    yield Result(name="first batch, compiling", unit="s", ours=Figure(samples["cold"]), at_most=10)
    yield Result(name="`maskloom --help`", unit="s", ours=Figure(samples["help"]), at_most=0.4)
