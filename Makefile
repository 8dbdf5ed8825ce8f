PYTHON ?= python3
BIN := .venv/bin
STAMP := .venv/installed-dev

.PHONY: run test lint bench

run: $(STAMP)
	$(BIN)/python -m excavate $(ARGS)

# Two processes of one thread finish sooner than one of two.
test: $(STAMP)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: $(STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The OpenBLAS variables would slow the peers down.
bench: .venv/installed-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m pytest bench -o pythonpath=bench --benchmark-quiet -s $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml CMakeLists.txt $(wildcard kernels/csrc/*) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
