PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# On Linux without a card, the tests compile for an H100. JAX loads that compiler only if it is told not to look for a card.
ifeq ($(shell uname)$(shell command -v nvidia-smi),Linux)
WITHOUT_A_CARD := $(VENV)/.h100
export JAX_PLATFORMS ?= cpu
endif

.PHONY: demo test test-slow lint reference site bench gpu

demo: $(VENV)/.product
	$(BIN)/jaxgames rideshare --force

test: $(VENV)/.dev $(WITHOUT_A_CARD)
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m 'not slow' $(TESTS)

test-slow: $(VENV)/.dev $(WITHOUT_A_CARD)
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m slow $(TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: $(VENV)/.product
	$(BIN)/python docs/make_reference.py

site: $(VENV)/.dev reference
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.product
	$(BIN)/pip install -q -e '.[benchmarks]'
	$(BIN)/python -m benchmarks

# With a card, this uses the JAX that `python` already has, as on a cluster. Without one, it installs XLA's compiler.
gpu:
	if JAX_PLATFORMS= $(PYTHON) -c 'import jax; jax.devices("gpu")' 2>/dev/null; \
	then JAX_PLATFORMS= $(PYTHON) -m benchmarks.gpu $(ARGUMENTS); \
	else $(MAKE) $(VENV)/.h100 && JAX_PLATFORMS=cpu $(BIN)/python -m benchmarks.gpu $(ARGUMENTS); fi

$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev: $(VENV)/.product
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

# The plugin must have the version of jaxlib.
$(VENV)/.h100: $(VENV)/.product
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
	$(BIN)/pip install -q -e '.[h100]' "jax-cuda13-plugin==$$version"
	touch $@
