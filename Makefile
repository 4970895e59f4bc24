PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PACKAGES := $(patsubst %/__init__.py,-p handgrad.%,$(wildcard */__init__.py))

.PHONY: demo test test-all lint install

demo: install
	$(BIN)/handgrad train

test: lint
	$(BIN)/pytest -n 2 -m "not long"

test-all: lint
	$(BIN)/pytest -n 2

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
