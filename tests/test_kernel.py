import os
import subprocess
import sys

DRAW = "import numpy as np; from maskloom.kernels.randomness import draws; print(draws(0, np.arange(1))[0])"


def draw(cache, before="", after=""):
    """Whether the kernel had to be compiled."""
    environment = {**os.environ, "MASKLOOM_CACHE": str(cache)}
    result = subprocess.run(
        [sys.executable, "-c", before + DRAW + after], env=environment, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, f"{0xE220A8397B1DCDAF - 2**64}\n"), result.stderr
    return "compiling" in result.stderr


def test_a_full_or_damaged_cache_costs_only_a_compilation(tmp_path):
    assert draw(tmp_path, before="import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n")
    assert draw(tmp_path)
    for index in tmp_path.glob("kernels/*"):
        index.write_bytes(b"")
    assert draw(tmp_path)
    others_numba = "\nimport numba\nnamespace = {}\nexec('def f(): return 1', namespace)\nnumba.njit(namespace['f'])()"
    assert not draw(tmp_path, after=others_numba)


def test_loading_a_cached_kernel_does_not_import_the_compiler(tmp_path):
    assert draw(tmp_path, after="\nimport sys; assert 'numba.np.linalg' in sys.modules")
    assert not draw(tmp_path, after="\nimport sys; assert 'numba.np.linalg' not in sys.modules")
