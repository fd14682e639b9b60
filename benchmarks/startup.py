"""Wall-clock seconds from the start of a process."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Figure, Result

FIRST_BATCH = "import sys, maskloom as ml; next(iter(ml.Loader(ml.open(sys.argv[1]), 512, 64))); print(flush=True)"
ONE_FUNCTION = "import numba; print(numba.njit(lambda: 1)(), flush=True)"
WARM, COLD = 0.6, 5.4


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
    """The baseline is the least that any program with Numba takes to run its first function."""
    first_batch = [sys.executable, "-c", FIRST_BATCH, bench.corpus.path]
    samples = {"cold": [], "warm": [], "numba": [], "help": []}
    for _ in range(bench.rounds):
        cache = tempfile.mkdtemp(dir=bench.scratch)
        for state in ("cold", "warm"):
            samples[state].append(seconds_to_first_line(first_batch, MASKLOOM_CACHE=cache))
        samples["numba"].append(seconds_to_first_line([sys.executable, "-c", ONE_FUNCTION]))
        samples["help"].append(seconds_to_first_line([Path(sys.executable).with_name("maskloom"), "--help"]))
    least = {"unit": "s", "baseline_name": "Numba's first call", "baseline": Figure(samples["numba"])}
    yield Result(name="first batch, warm kernel cache", ours=Figure(samples["warm"]), **least, at_most=WARM)
    yield Result(name="first batch, compiling", ours=Figure(samples["cold"]), **least, at_most=COLD)
    yield Result(name="`maskloom --help`", unit="s", ours=Figure(samples["help"]), at_most=0.4)
