PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install --quiet
# With dev,compile-cuda or dev,compile, the tests also compile for H100s, or for TPUs as well.
EXTRAS ?= dev
# A test file's tests share compiled programs, so each file stays with one worker.
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile -ra

.PHONY: quickstart test test-slow test-exhaustive lint lock smoke-unlocked

quickstart: $(VENV)/.core
	$(BIN)/kimijax ladder quickstart

test: $(VENV)/.$(EXTRAS)
	$(PYTEST) -m "not slow and not exhaustive"

test-slow: $(VENV)/.$(EXTRAS)
	$(PYTEST) -m "slow and not exhaustive"

# CI runs the quick tests only on the oldest Python, so this repeats them on any other.
test-exhaustive: $(VENV)/.$(EXTRAS)
	$(PYTEST) -m "exhaustive or not slow"

lint: $(VENV)/.$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# Keeps the pins that pyproject.toml still allows. `make lock UPGRADE=--upgrade` takes the newest.
lock: | $(BIN)/python
	$(INSTALL) --constraint constraints.txt uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --extra compile-cuda $(UPGRADE) \
	  --universal --python-version 3.11 --no-annotate --custom-compile-command "make lock" \
	  --quiet --output-file constraints.txt

# What plain pip gives a user today, so that a release that breaks kimijax shows here first.
smoke-unlocked:
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	$(PYTHON) -m venv "$$scratch/venv" && \
	"$$scratch/venv/bin/python" -m pip install --quiet . && \
	cd "$$scratch" && venv/bin/python -m pip freeze && \
	KIMIJAX_CACHE="$$scratch/cache" venv/bin/kimijax ladder smoke

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --constraint constraints.txt --editable .
	touch $@

$(VENV)/.$(EXTRAS): pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@
