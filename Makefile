PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

.PHONY: demo test test-all lint

demo: .venv/.installed
	$(BIN)/rollbook run configs/quickstart.yaml

test: .venv/.installed-dev
	$(BIN)/pytest -q -m "not slow and not gpu"

test-all: test
	$(BIN)/pytest -q -m "slow and not gpu"

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) . --quiet
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev,postgres,ray]" --quiet
	@touch $@ .venv/.installed
