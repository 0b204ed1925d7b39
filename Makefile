PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: setup demo test test-asan test-long lint bench

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt pipeline/formats/_resize.c
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/wds-pipeline demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# A copy of the package gets an instrumented kernel. Python itself leaks, so leaks are not sought.
test-asan: setup
	rm -rf build/asan && mkdir -p build/asan && cp -r pipeline tests/test_resize.py build/asan
	rm -f build/asan/pipeline/formats/*.so
	gcc -O2 -g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all \
		-I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		-shared -fPIC pipeline/formats/_resize.c -o build/asan/pipeline/formats/_resize.so
	cd build/asan && LD_PRELOAD="$$(gcc -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0 \
		RESIZE_CASES=2000 ../../$(BIN)/python -m pytest -q -s -o pythonpath= test_resize.py

test-long: setup
	DIFFERENTIAL_SEEDS=1000 IMAGE_MUTATIONS=400 $(BIN)/pytest --numprocesses auto --dist worksteal \
		tests/test_differential.py tests/test_bad_input.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python -m benchmarks $(ROWS)
