PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install --quiet
# A test file's tests share compiled programs, so each file stays with one worker.
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile

.PHONY: quickstart test test-slow lint

quickstart: $(VENV)/.core
	$(BIN)/kimijax ladder quickstart

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[dev]"
	$(INSTALL) -e ".[compile]" || echo "No libtpu: the tests that compile for TPUs will be skipped, and will fail in CI."
	touch $@
