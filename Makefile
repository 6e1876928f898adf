PYTHON ?= python3
BIN := .venv/bin
# The GPU target installs nothing: it uses .venv if that is ready, and else the Python at hand.
GPU_PYTHON ?= $(if $(wildcard .venv/ready),$(BIN)/python,$(PYTHON))

.PHONY: demo test bench gpu

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[test]"
	touch $@

demo: .venv/ready
	$(BIN)/python tutorials/demo.py

test: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --quiet

bench: .venv/ready
	$(BIN)/python -m benchmarks

gpu:
	$(GPU_PYTHON) -m pytest --quiet tests/test_cuda.py
	$(GPU_PYTHON) -m benchmarks.gpu
