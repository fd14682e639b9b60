import os
import shutil
import subprocess
import sys

from tests.support import ROOT

DRAW = "import numpy as np; from maskloom.kernels.randomness import draws; print(draws(0, np.arange(1))[0])"
PAIR = """
from typing import NamedTuple
class Pair(NamedTuple):
    {}: int
    {}: int
"""
USES_PAIR = """
from maskloom.kernels.jit import kernel
from maskloom.pair import Pair
@kernel
def first(pair):
    return pair.first
"""
FIRST = "from maskloom.uses_pair import *; print(first(Pair(first={}, second={})))"


def start(code, cache, **variables):
    environment = {**os.environ, "MASKLOOM_CACHE": str(cache), "PYTHONDONTWRITEBYTECODE": "1", **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, **pipes)


def compiled(process, expected):
    """Whether the process had to compile, once it has printed what it should."""
    output, errors = process.communicate(timeout=200)
    assert (process.returncode, output) == (0, f"{expected}\n"), errors
    return "compiling" in errors


def draw(cache, before="", after="", **variables):
    return compiled(start(before + DRAW + after, cache, **variables), 0xE220A8397B1DCDAF - 2**64)


def test_a_full_or_damaged_cache_or_another_processor_costs_only_a_compilation(tmp_path):
    assert draw(tmp_path, before="import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n")
    assert draw(tmp_path, after="\nimport sys; assert 'numba.np.linalg' in sys.modules")
    (entry,) = tmp_path.glob("kernels/*")
    data = bytearray(entry.read_bytes())
    data[data.index(b"\x7fELF") + 100] ^= 1
    entry.write_bytes(data)
    assert draw(tmp_path)
    without_compiler = "\nimport sys; assert not {'numba.np.linalg', 'awkward'} & set(sys.modules)"
    others_numba = "\nimport numba\nnamespace = {}\nexec('def f(): return 1', namespace)\nnumba.njit(namespace['f'])()"
    others_numba += "\nassert 'awkward' in sys.modules"  # an extension of Numba, which comes with gigatoken
    assert not draw(tmp_path, after=without_compiler + others_numba)
    assert draw(tmp_path, NUMBA_CPU_NAME="generic")


def test_no_stale_or_foreign_code_is_served(tmp_path):
    package = shutil.copytree(ROOT / "src" / "maskloom", tmp_path / "maskloom")
    (package / "pair.py").write_text(PAIR.format("first", "second"))
    (package / "uses_pair.py").write_text(USES_PAIR)

    def at_once(*pairs):
        processes = [start(FIRST.format(*pair), tmp_path / "cache", PYTHONPATH=str(tmp_path)) for pair in pairs]
        return [compiled(process, pair[0]) for process, pair in zip(processes, pairs, strict=True)]

    assert at_once((1, 2), (1.5, 2.5)) == [True, True]
    assert at_once((1, 2), (1.5, 2.5)) == [False, False]
    (package / "pair.py").write_text(PAIR.format("second", "first"))
    assert at_once((1, 2)) == [True]
