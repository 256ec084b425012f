PYTHON ?= python3
CONFIG ?= serve_config.yaml
SCENARIOS ?= ramp overload soak
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup
INSTALLED := .venv/.installed
LOG := .venv/install.log
NODE_MODULES := tests/clients/node_modules
HARNESS := .venv/harness

# Many container images set this. Every process that a test starts would then compile all of our source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-slow lint install scenarios browser proto

serve: $(INSTALLED)
	@exec $(BIN)/roundhouse serve $(CONFIG)

test: lint browser
	$(PYTEST) -m 'not slow'

test-slow: browser $(NODE_MODULES) $(HARNESS)
	$(PYTEST) -m slow

scenarios: $(INSTALLED)
	$(BIN)/python -m benchmarks cluster $(SCENARIOS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

proto: $(INSTALLED)
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. app/grpc/backend.proto

# The console's tests need a Chromium. Playwright's own is the last resort, as it brings no system libraries.
browser: $(INSTALLED)
	@if command -v chromium >/dev/null; then exit 0; fi; \
	echo "Installing Chromium for the console's tests."; \
	if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		export DEBIAN_FRONTEND=noninteractive; \
		apt-get update -qq && apt-get install -qq --yes --no-install-recommends chromium >/dev/null \
			&& chromium --version && exit 0; \
	fi; \
	$(BIN)/playwright install chromium

# Some tests run Vercel's AI SDK and zod.
$(NODE_MODULES): tests/clients/package.json
	@command -v npm >/dev/null || { apt-get update -qq && apt-get install -qq --yes npm >/dev/null; }
	cd tests/clients && npm install --no-package-lock --no-audit --no-fund --ignore-scripts
	@touch $@

# Some tests run lm-evaluation-harness and TRL. Beside Ray, their pandas and pyarrow would make every replica larger.
$(HARNESS): $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --prefix $@ 'lm_eval[api]' trl
	@touch $@

$(INSTALLED): pyproject.toml constraints.txt
	@echo "Installing Roundhouse, torch, Ray and the rest into .venv. The first time takes some minutes."
	@echo "To watch it: tail -f $(LOG)"
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --constraint constraints.txt --editable '.[dev]' >$(LOG) 2>&1 \
		|| { tail -n 20 $(LOG); echo "The installation failed. All of pip's output is in $(LOG)."; exit 1; }
	@touch $@
	@echo "Installed."
