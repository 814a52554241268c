PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint pytest gpu

demo: .venv/installed
	$(BIN)/swin-dense demo

test: MARKS := not slow
test test-all: lint pytest

pytest: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m '$(MARKS)'

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

GPU_BENCHMARK := $(BIN)/python tools/benchmark.py --device cuda --precision bf16
BACKBONE := backbone --batch 2 --sizes 800x1344 --vary --backward --rounds 3

gpu: .venv/installed-dev
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no GPU.")'
	$(BIN)/python -m swin_dense doctor
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal tests/gpu
	$(GPU_BENCHMARK) $(BACKBONE) --arch l --window 12
	$(GPU_BENCHMARK) $(BACKBONE) --arch t
	$(GPU_BENCHMARK) batches throughput --rounds 3 --steps 30

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: setup.cfg | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/installed
