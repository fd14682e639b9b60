PYTHON ?= python3
BIN := .venv/bin
FIGURES ?= gpu-figures.jsonl
GPU_TESTS := tests/frameworks/test_cuda.py tests/training/test_fast_step.py

.PHONY: interop demo test pytest lint bench gpu

demo: .venv/package
	$(BIN)/python examples/demo.py

# Lint uses one core, so it runs beside the tests.
test: .venv/test
	$(MAKE) -j2 lint pytest

pytest: .venv/test
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder -q

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

interop: .venv/interop .venv-interop/tensorflow .venv-peers/loaders
	$(BIN)/python -m pytest -m interop -q
	sh tests/evaluation/with_neural_compressor.sh
	$(BIN)/python tests/with_lowest_versions.py

bench: .venv/bench .venv-interop/tensorflow .venv-peers/loaders .venv-cleaners/minhash
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing, so it suits a machine with no network. The benchmark runs even if a test fails.
gpu: export PYTHONPATH := src:$(PYTHONPATH)
gpu: export PYTEST_DISABLE_PLUGIN_AUTOLOAD := 1
gpu:
	$(PYTHON) -m pytest --noconftest -q -m gpu $(GPU_TESTS); tests=$$?; \
	$(PYTHON) -m benchmarks.gpu $(FIGURES) $(ARGS) && exit $$tests

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/package: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/test: pyproject.toml requirements-test.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -e . -r requirements-test.txt
	touch $@ .venv/package

.venv/interop: .venv/test
	$(BIN)/python -m pip install -q -r requirements-test.txt sentence-transformers
	touch $@

.venv/bench: requirements-bench.txt .venv/test
	$(BIN)/python -m pip install -q -r requirements-test.txt -r requirements-bench.txt
	touch $@

# TensorFlow pins its own NumPy, protobuf and h5py, so it lives apart and is run as a subprocess.
.venv-interop/tensorflow:
	$(PYTHON) -m venv .venv-interop
	.venv-interop/bin/python -m pip install -q $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),tensorflow-cpu,tensorflow)
	touch $@

# So do the other loaders. Only their image datasets need torchvision, which does not load beside every build of torch.
.venv-peers/loaders:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install -q torch==2.13.0 mosaicml-streaming litdata megatron-core
	.venv-peers/bin/python -m pip uninstall -qy torchvision
	touch $@

# So does MinHash, since datatrove's needs spaCy and an older xxhash.
.venv-cleaners/minhash:
	$(PYTHON) -m venv .venv-cleaners
	.venv-cleaners/bin/python -m pip install -q "datatrove[processing]" spacy orjson rensa
	touch $@
