# With no VENV of your own, these make .venv and install the newest torch into it.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.convscope-installed

.PHONY: install wheel demo test test-gpu lint

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[test,lint]'
	touch $@

install: $(READY)

# A binary wheel in dist/, for the torch that VENV has. One that exists gets only setuptools.
wheel: $(if $(wildcard $(BIN)/python),,$(READY))
	$(BIN)/python -m pip install --quiet 'setuptools>=70.1'
	CONVSCOPE_BUILD_AHEAD=1 $(BIN)/python -m pip wheel --no-build-isolation --no-deps --wheel-dir dist .

demo: $(READY)
	$(BIN)/python -m convscope explain examples/train.py

test: $(READY)
	$(BIN)/python -m pytest -q

# Fails, where `test` would skip, if there is no GPU.
test-gpu: $(READY)
	CONVSCOPE_REQUIRE_GPU=1 $(BIN)/python -m pytest -q -m gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find csrc tests examples benchmarks -name '*.h' -o -name '*.cpp' | xargs $(BIN)/clang-format --dry-run --Werror
