# `make demo PYTHON_VERSION=3.12` picks another Python. A $(VENV) that has a different one is made again.
PYTHON_VERSION := $(shell cat .python-version)
# A new $(VENV) gets the latest torch, unless this names one. One that is already there is kept.
TORCH ?= torch
VENV := .venv
BIN := $(VENV)/bin
OWN_UV := .tools/uv/bin/uv
UV := $(or $(shell uv --version >/dev/null 2>&1 && command -v uv),$(OWN_UV))
INSTALL := "$(UV)" pip install --quiet --python $(BIN)/python
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile

# Under `uv run make`, Ray would upload this folder and start each worker through uv.
export RAY_ENABLE_UV_RUN_RUNTIME_ENV := 0
# uv compiles no modules, so each of Ray's processes would compile torch's again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: venv install install-dev demo test test-slow test-vendors lint

install: venv
	$(INSTALL) '$(TORCH)' -e .

install-dev: venv
	$(INSTALL) '$(TORCH)' -e '.[dev]'

demo: install
	$(BIN)/python examples/demo.py

test: install-dev
	$(PYTEST) -m 'not slow'

test-slow: install-dev
	$(PYTEST) -m slow

# Gaudi's and the AI100's stand-ins, on the Python and the oldest libraries that their vendors' stacks have.
test-vendors: $(filter $(OWN_UV),$(UV))
	$(MAKE) venv VENV=.tools/vendors PYTHON_VERSION=3.12
	"$(UV)" pip install --quiet --python .tools/vendors/bin/python -r .ci/vendor-requirements.txt -e .
	.tools/vendors/bin/pytest -q -n 2 --dist loadfile tests/hpu tests/qaic

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# uv finds that Python on this machine, or fetches it.
venv: $(filter $(OWN_UV),$(UV))
	@$(BIN)/python -V 2>/dev/null | grep -qwF 'Python $(PYTHON_VERSION)' || \
		"$(UV)" venv --clear --seed --python $(PYTHON_VERSION) $(VENV)

# From /, because here pyenv's python3 obeys .python-version, and fails if it lacks that version.
$(OWN_UV):
	cd / && python3 -m venv --clear "$(CURDIR)/.tools/uv"
	.tools/uv/bin/python -m pip install --quiet 'uv>=0.14'
