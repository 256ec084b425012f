name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt

      # A cache entry never changes, so each new set of tests saves its own and starts from the last.
      - name: Cache the models
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ hashFiles('serve_config.yaml', 'tests/**/*.py') }}
          restore-keys: models-

      # pip would take the build for CUDA, which is several GB. It keeps the one that it finds.
      - name: Install torch for the CPU
        run: |
          python -m pip install --quiet uv==0.13.8
          python -m venv .venv
          uv pip install --python .venv --torch-backend cpu --constraints constraints.txt torch

      - run: make install

      - run: make test

      # It includes building the wheel, installing it elsewhere and serving from it.
      - run: make test-slow
