# `make demo` and `make test` install what they need into $(VENV) first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := "$(BIN)/uv" pip install --python "$(BIN)/python" --editable
# A module stays on one worker, so that its fixtures and traces are built once.
PYTEST := "$(BIN)/pytest" --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-all lint

demo: $(VENV)/.installed
	"$(BIN)/posejax" demo

test: $(VENV)/.developing
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.developing
	$(PYTEST) -m slow

test-all: $(VENV)/.developing
	$(PYTEST)

lint: $(VENV)/.developing
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

$(BIN)/uv:
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/pip" install --quiet --disable-pip-version-check uv

$(VENV)/.installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) .
	touch $@

$(VENV)/.developing: pyproject.toml | $(BIN)/uv
	$(INSTALL) ".[dev]"
	touch $@
