PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-all fuzz lint bench tables

demo: $(VENV)/.core-installed
	$(BIN)/python -m examples.demo

test: $(VENV)/.installed
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: test
	$(PYTEST) -m slow $(ARGS)

fuzz: $(VENV)/.installed
	$(BIN)/python -m tests.fuzz $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p inductor_ext

bench: $(VENV)/.installed
	$(BIN)/inductor-ext bench $(ARGS)

tables: $(VENV)/.installed
	$(BIN)/python -m benchmarks.tables

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The demo needs no extra. Torch warns if NumPy is missing.
$(VENV)/.core-installed: setup.py | $(BIN)/python
	$(BIN)/python -m pip install --editable . numpy
	touch $@

$(VENV)/.installed: setup.py | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[triton,sycl,vulkan,bench,test,lint]'
	touch $@ $(VENV)/.core-installed
