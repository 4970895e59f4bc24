PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PACKAGES := $(patsubst %/__init__.py,-p handgrad.%,$(wildcard */__init__.py))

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
	$(BIN)/pytest -n 4 tests/compiler/cuda/kernel_checks.py tests/scripts/test_train.py::test_on_a_gpu
	$(BIN)/handgrad compare lstm gru rnn peephole_lstm --device cuda --dtype float32
	$(BIN)/handgrad bench --device cuda --engine compiled --seconds 0.1 --cell lstm --cell gru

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
