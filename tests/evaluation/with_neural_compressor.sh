#!/bin/sh
# Runs the Neural Compressor tests against 3.x and 2.x. Each gets an environment of its own, laid over .venv:
# 3.x brings torchao, which slows every import of transformers, and 2.x needs NumPy 1.
set -eu
packages=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

run() {
    home=.venv-interop/$1
    shift
    if [ ! -e "$home/ready" ]; then
        .venv/bin/python -m venv "$home"
        echo "import site; site.addsitedir('$packages')" >"$(echo "$home"/lib/*/site-packages)/below.pth"
        "$home/bin/python" -m pip install -q "$@"
        touch "$home/ready"
    fi
    # The tests would skip if it were broken.
    "$home/bin/python" -c "import neural_compressor"
    "$home/bin/python" -m pytest -m interop -q tests/evaluation/test_neural_compressor.py
}

run compressor-3 "neural-compressor-pt>=3.10,<4"
run compressor-2 neural-compressor==2.6 six "setuptools<80"
