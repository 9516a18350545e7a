PYTHON ?= python3
BIN := .venv/bin
OP ?= matmul

.PHONY: bounds demo test quick lint lab docs figures notebooks

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev,ray]"
	touch $@

demo: .venv/.installed
	$(BIN)/kernelkit sweep $(OP)

# Imports and compiles spend much of their time on page faults. With this, glibc takes huge pages.
test quick: export GLIBC_TUNABLES = glibc.malloc.hugetlb=1

# The tests start many processes. Under PYTHONDONTWRITEBYTECODE, each would compile the source again.
# A notebook's cells share a kernel, so a file stays on one worker.
test: .venv/.installed
	$(BIN)/python -m compileall -q src workloads
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

quick: lint
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m quick

# Installs the oldest release that pyproject.toml allows of each dependency, and runs the main jobs with those.
BOUNDS ?= build/bounds
bounds:
	$(PYTHON) -m venv --clear $(BOUNDS)
	$(BOUNDS)/bin/python -m pip install --quiet uv
	$(BOUNDS)/bin/uv pip install --quiet --python $(BOUNDS) --resolution lowest-direct --editable .
	$(BOUNDS)/bin/python tests/smoke.py

lint: .venv/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed
	$(BIN)/python -m kernelkit.app.op_table docs/ops.md
	$(BIN)/python docs/api.py docs/api.md
	$(BIN)/python -c "from kernelkit.spec.schema import json_schema; print(end=json_schema())" > specs/schema.json

lab: .venv/.installed
	$(BIN)/kernelkit lab

figures: .venv/.installed
	$(BIN)/python -m kernelkit.plots figures

# Stores the outputs that nbval compares: those of a CPU with an empty home.
NOTEBOOKS ?= $(wildcard notebooks/*.ipynb)
notebooks: .venv/.installed
	for notebook in $(NOTEBOOKS); do \
	  CUDA_VISIBLE_DEVICES= KERNELKIT_HOME=$$(mktemp -d) TQDM_DISABLE=1 $(BIN)/jupyter nbconvert --execute --inplace \
	    --ExecutePreprocessor.record_timing=False --ExecutePreprocessor.store_widget_state=False $$notebook || exit; \
	done
