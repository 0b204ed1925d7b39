PYTHON ?= python3
LOWEST_PYTHON ?= python3.10
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := pytest --numprocesses 2 --dist worksteal

.PHONY: setup demo test test-system test-asan test-long test-lowest lint docs bench

# Each stamp file records one install into .venv: the package alone, and then all of its extras.
.venv/.package: pyproject.toml constraints.txt pipeline/media/_resize.c
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.extras: .venv/.package
	$(INSTALL) --editable '.[dev]'
	touch $@

setup: .venv/.extras

demo: .venv/.package
	$(BIN)/wds-pipeline demo

test: setup
	$(BIN)/$(PYTEST) --ignore tests/system

# The tests that start training frameworks, notebooks, installs or torchrun.
test-system: setup
	$(BIN)/$(PYTEST) tests/system

# Builds an instrumented kernel in a copy of the package. Leak checks are off, as Python leaks.
test-asan: setup
	rm -rf build/asan && mkdir -p build/asan && cp -r pipeline tests/media/test_resize.py build/asan
	rm -f build/asan/pipeline/media/*.so
	gcc -O2 -g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all \
		-I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		-shared -fPIC pipeline/media/_resize.c -o build/asan/pipeline/media/_resize.so
	cd build/asan && LD_PRELOAD="$$(gcc -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0 \
		RESIZE_CASES=2000 ../../$(BIN)/python -m pytest -q -s -o pythonpath= test_resize.py

# The tests of `make test`, each with all the cases of which that runs a sample.
test-long: setup
	LONG_TESTS=1 $(BIN)/$(PYTEST) --numprocesses auto --timeout 1800 \
		--ignore tests/system

# The build is not isolated, so that it uses the lowest setuptools too.
.venv-lowest/.package: pyproject.toml requirements-lowest.txt pipeline/media/_resize.c
	$(LOWEST_PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install --quiet --requirement requirements-lowest.txt
	.venv-lowest/bin/pip install --quiet --no-build-isolation --editable '.[azure,gcs,parquet,png,video]'
	touch $@

# The examples are left out, because they need the training frameworks and Jupyter. Use Python
# 3.10.15 or later, since earlier ones can deadlock in a fork (see docs/troubleshooting.md).
test-lowest: .venv-lowest/.package
	.venv-lowest/bin/$(PYTEST) --ignore tests/system/test_examples.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.package
	$(BIN)/python docs/generate_api.py

bench: setup
	$(BIN)/python -m benchmarks $(ROWS)
