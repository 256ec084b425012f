"""How long the default config takes to be ready, the memory of all its processes, and waking from zero."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.servers import Server, parse_with_settings, roundhouse
from tests.load import call

_IMPORTS = "import torch, transformers.models.llama.modeling_llama"


def _time_imports() -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", _IMPORTS], check=True)
    return time.perf_counter() - began


def _ask(server: Server, model: str) -> float:
    """Return the seconds that a first request takes."""
    began = time.perf_counter()
    if model == "embed":
        call("POST", f"{server.url}/embeddings", json={"model": model, "input": "Hello"})
    else:
        body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}
        call("POST", f"{server.url}/chat/completions", json=body)
    return time.perf_counter() - began


def main(parser: argparse.ArgumentParser) -> None:
    parse_with_settings(parser)
    config = yaml.safe_load(Path("serve_config.yaml").read_bytes())
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ROUNDHOUSE_CACHE"] = cache
        for start in ("First start, compiling", *["Warm start"] * 3):
            imports_s = _time_imports()
            with roundhouse(config) as server:
                for model in ("embed", "chat", "sql", "json", "auto"):
                    _ask(server, model)
                ready = (
                    f"{server.start_seconds:.1f} s, {server.start_seconds / imports_s:.1f} times the imports"
                )
                print(f"{start}: ready in {ready}, {server.memory_gb():.2f} GB")

        for deployment in config["applications"][0]["deployments"]:
            deployment["autoscaling_config"] = {"min_replicas": 0, "max_replicas": 1}
        with roundhouse(config) as server:
            time.sleep(10)  # until Ray has ended the workers that it started early
            for model in ("embed", "chat"):
                print(f"Waking '{model}' from zero replicas, and answering: {_ask(server, model):.1f} s")
