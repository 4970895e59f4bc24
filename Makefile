PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PACKAGES := $(patsubst %/__init__.py,-p handgrad.%,$(wildcard */__init__.py))
GPU_SHAPES := --shape 28,128,28,64 --shape 784,16,1,64 --shape 100,32,64,128 --shape 100,64,256,256

.PHONY: demo test test-all test-gpu lint install

demo: install
	$(BIN)/handgrad train

test: lint
	$(BIN)/pytest -n 2 -m "not long"

test-all: lint
	$(BIN)/pytest -n 2 --dist worksteal

# Every check and timing that needs a GPU.
test-gpu: install
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'no CUDA GPU')"
	$(BIN)/pytest -n 4 tests/compiler/cuda/kernel_checks.py tests/training/test_on_a_gpu.py
	$(BIN)/handgrad compare lstm gru rnn --device cuda --dtype float32
	$(BIN)/handgrad bench --device cuda --seconds 0.1 --cell lstm --cell gru $(GPU_SHAPES)
	$(BIN)/handgrad bench plain --device cuda --seconds 0.1 --cell layer_norm_lstm $(GPU_SHAPES)
	$(BIN)/handgrad bench training --device cuda --generated --scale 0.25 --rounds 1 --epochs 4

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd .venv/typed && $(BIN)/mypy --config-file $(CURDIR)/pyproject.toml $(PACKAGES)

install: .venv/installed

# mypy does not follow setuptools' package-dir, so it reads the source through a link.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	mkdir -p .venv/typed && ln -sfn ../.. .venv/typed/handgrad
	touch $@
