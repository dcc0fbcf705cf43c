# `make demo PYTHON_VERSION=3.12` picks another Python. A $(VENV) that has a different one is made again.
PYTHON_VERSION := $(shell cat .python-version)
# A new $(VENV) gets the latest torch, unless this names one. One that is already there is kept.
TORCH ?= torch
REQUIREMENTS := '$(TORCH)'
VENV := .venv
BIN := $(VENV)/bin
OWN_UV := .tools/uv/bin/uv
UV := $(or $(shell uv --version >/dev/null 2>&1 && command -v uv),$(OWN_UV))
INSTALL := "$(UV)" pip install --quiet --python $(BIN)/python
INSTALLED := $(VENV)/installed-$(PYTHON_VERSION)
PYTEST_FLAGS := -q -n 2 --dist loadfile

# Under `uv run make`, Ray would upload this folder and start each worker through uv.
export RAY_ENABLE_UV_RUN_RUNTIME_ENV := 0
# uv compiles no modules, so each of Ray's processes would compile torch's again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-vendors lint

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)-dev
	$(BIN)/pytest $(PYTEST_FLAGS) -m 'not slow'

test-slow: $(INSTALLED)-dev
	$(BIN)/pytest $(PYTEST_FLAGS) -m slow

# Gaudi's and the AI100's stand-ins, on the Python and the oldest libraries that their vendors' stacks have.
test-vendors:
	$(MAKE) install VENV=.tools/vendors PYTHON_VERSION=3.12 REQUIREMENTS='-r .ci/vendor-requirements.txt'
	.tools/vendors/bin/pytest $(PYTEST_FLAGS) tests/devices/hpu tests/devices/qaic

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# uv finds that Python on this machine, or fetches it.
$(INSTALLED): pyproject.toml $(filter %.txt,$(REQUIREMENTS)) $(BIN)/python | $(filter $(OWN_UV),$(UV))
	@$(BIN)/python -V 2>/dev/null | grep -qwF 'Python $(PYTHON_VERSION)' || \
		"$(UV)" venv --clear --seed --python $(PYTHON_VERSION) $(VENV)
	$(INSTALL) $(REQUIREMENTS) -e .
	touch $@

$(INSTALLED)-dev: $(INSTALLED)
	$(INSTALL) $(REQUIREMENTS) -e '.[dev]'
	touch $@

# If the interpreter has gone, the rules above run again.
$(BIN)/python: ;

# From /, because here pyenv's python3 obeys .python-version, and fails if it lacks that version.
$(OWN_UV):
	cd / && python3 -m venv --clear "$(CURDIR)/.tools/uv"
	.tools/uv/bin/python -m pip install --quiet 'uv>=0.14'
