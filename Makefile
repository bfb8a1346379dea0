PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := -m pip install --quiet --constraint $(CURDIR)/constraints.txt
PYTEST := -m pytest --numprocesses 2 --dist loadfile
OLDEST := build/oldest
ONLY := model time_to_error prepare predict readers commands scale

.PHONY: setup demo test test-oldest install-check bench

setup: .venv/dev-installed

demo: .venv/installed
	$(BIN)/ehrbert demo

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST)

test-oldest: $(OLDEST)/installed
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python $(PYTEST)

install-check:
	PYTHON=$(PYTHON) .ci/install-check

bench: setup
	for name in $(ONLY); do $(BIN)/python benchmarks/$$name.py || exit; done

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python $(PIP_INSTALL) --editable .
	touch $@

.venv/dev-installed: .venv/installed
	$(BIN)/python $(PIP_INSTALL) --editable '.[dev]'
	touch $@

# Each `name>=version` becomes a pin, so a bound that cannot be installed fails here.
$(OLDEST)/installed: pyproject.toml | setup
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(OLDEST)
	grep -oE '"[a-z][][a-z0-9_-]*>=[0-9.]+' pyproject.toml | sed -E 's/"|\[.*\]//g; s/>=/==/' > $(OLDEST)/bounds.txt
	$(BIN)/uv pip install --quiet --exact --python $(OLDEST) --constraint $(OLDEST)/bounds.txt --editable '.[test]'
	touch $@
