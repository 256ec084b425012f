PYTHON ?= python3
CONFIG ?= serve_config.yaml
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: serve test lint install

serve: $(INSTALLED)
	exec $(BIN)/roundhouse serve $(CONFIG)

test: lint
	$(BIN)/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
