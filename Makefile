PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/package
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python -m pytest -n 2 --dist loadfile -q

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/test
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/package: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/test: pyproject.toml requirements-test.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -e . -r requirements-test.txt
	touch $@ .venv/package
