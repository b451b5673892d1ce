PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test fuzz lint bench

demo: $(VENV)/.installed
	$(BIN)/python -m examples.demo

test: $(VENV)/.installed
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

fuzz: $(VENV)/.installed
	$(BIN)/python -m tests.fuzz $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p inductor_ext

bench: $(VENV)/.installed
	$(BIN)/inductor-ext bench $(ARGS)

$(VENV)/.installed: setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[triton,sycl,bench,test,lint]'
	touch $@
