PYTHON ?= python3
VENV ?= .venv
# For example JAX='jax==0.10.2'; by default, the newest that this Python can have.
JAX ?= jax
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/.product
	$(BIN)/jaxgames rideshare --force

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 $(TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.product
	$(BIN)/pip install -q -e '.[benchmarks]'
	$(BIN)/python -m benchmarks

$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e . '$(JAX)'
	touch $@

$(VENV)/.dev: $(VENV)/.product
	$(BIN)/pip install -q -e '.[dev]' '$(JAX)'
	touch $@
