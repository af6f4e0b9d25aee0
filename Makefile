PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
EXTRAS := alfworld,datasets,lora,mahjong,postgres,ray,swanlab,tensorboard,textworld,video,wandb
IN_PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile
# The real model takes every core.
ALONE := tests/runs/test_real_model.py

.PHONY: demo test test-all lint

demo: .venv/.installed
	$(BIN)/rollbook run configs/quickstart.yaml

test: .venv/.installed-dev
	$(IN_PARALLEL) -m "not slow and not gpu and not torchvision"

test-all: test .venv-vision/.installed
	$(IN_PARALLEL) -m "slow and not gpu" --ignore $(ALONE)
	$(BIN)/pytest -q $(ALONE)
	.venv-vision/bin/pytest -q -m torchvision tests/agents/test_vision.py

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
	$(INSTALL) ".[dev,$(EXTRAS)]" --quiet
	@touch $@ .venv/.installed

# torchvision is built for one release of torch, so the tests that need it have an environment of their own.
.venv-vision/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-vision
	.venv-vision/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1 num2words \
		hypothesis pytest pytest-timeout --editable ".[postgres,video]"
	@touch $@
