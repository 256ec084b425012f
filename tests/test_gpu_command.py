"""`python -m benchmarks.gpu`, rehearsed on the CPU kernels: the interpreter would take minutes."""

import json
import subprocess
import sys

import pytest

from tests.servers import ROOT

pytestmark = pytest.mark.slow

RUN = """
import runpy, sys
sys.modules["ray"] = None
{}
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""
ENGINES = ("generator", "generator in 4 bits", "images", "embedder", "router")
IGNORE_ADAPTERS = "from app.kernels.cpu import CpuKernels; CpuKernels.pack_lora = lambda *_: None"


def rehearse(out, sabotage="pass"):
    arguments = ["--device=cpu", "--runtime=auto", "--seed=0", f"--out={out}", f"--table={out}.md"]
    command = [sys.executable, "-c", RUN.format(sabotage), *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_it_passes_without_ray_and_saves_its_results(tmp_path):
    run = rehearse(tmp_path / "out.json")
    assert run.returncode == 0, run.stdout + run.stderr
    saved = json.dumps(json.loads((tmp_path / "out.json").read_text()))
    assert all(f"{engine}: runtime" in saved for engine in ENGINES)
    table = (tmp_path / "out.json.md").read_text()
    assert table in run.stdout and table.count("\n| tiny | ") == 4


def test_it_fails_on_kernels_that_ignore_adapters(tmp_path):
    run = rehearse(tmp_path / "out.json", IGNORE_ADAPTERS)
    failed = [line for line in run.stdout.splitlines() if line.endswith("FAILED")]
    assert run.returncode == 1
    for check in ("mixed ranks", "its 4 bits as floats", "embedder: mixed adapters"):
        assert any(check in line for line in failed), run.stdout
    assert not any("base model" in line for line in failed)
