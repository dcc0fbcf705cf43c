PYTHON ?= python3
# Any torch in pyproject.toml's range works, and one that is already in .venv is kept.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: install demo test lint

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip show -q torch 2>/dev/null || $(BIN)/pip install -q '$(TORCH)'
	$(BIN)/pip install -q -e .
	touch $@

.venv/dev-installed: .venv/installed
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/dev-installed
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
