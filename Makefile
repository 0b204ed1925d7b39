PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: setup demo test test-long lint bench

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt pipeline/formats/_resize.c
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/wds-pipeline demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-long: setup
	DIFFERENTIAL_SEEDS=1000 IMAGE_MUTATIONS=400 $(BIN)/pytest --numprocesses auto --dist worksteal \
		tests/test_differential.py tests/test_bad_input.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python -m benchmarks $(ROWS)
