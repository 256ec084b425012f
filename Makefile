PYTHON ?= python3
CONFIG ?= serve_config.yaml
SCENARIOS ?= ramp overload kills soak
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: serve test lint install scenarios

serve: $(INSTALLED)
	exec $(BIN)/roundhouse serve $(CONFIG)

test: lint
	$(BIN)/pytest

scenarios: $(INSTALLED)
	$(BIN)/python -m benchmarks.cluster $(SCENARIOS)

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
