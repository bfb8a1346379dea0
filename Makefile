PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := -m pip install --quiet --constraint $(CURDIR)/constraints.txt
PYTEST := -m pytest --numprocesses 2 --dist loadfile
OLDEST := build/oldest
ONLY := learning model time_to_error prepare predict released readers commands scale batches linear
# Tests and benchmarks start many processes, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-oldest install-check bench gpu-check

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

# A GPU machine often has its own build of torch, and no way to install another. Then that Python runs the checkout.
sees_gpu = $(shell $(1) -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null && echo $(1))
GPU_PYTHON = $(or $(call sees_gpu,$(BIN)/python),$(call sees_gpu,$(PYTHON)))
RESULTS ?= build/gpu-check.json

gpu-check:
	@python=$(GPU_PYTHON); [ -n "$$python" ] || { $(MAKE) -s .venv/installed; python=$(BIN)/python; }; \
	$$python benchmarks/gpu_check.py --out $(RESULTS)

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
