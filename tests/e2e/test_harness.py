"""lm-evaluation-harness against a real server."""

import json
import os
import subprocess
import sys

import pytest

from app.sources import fetch
from tests.checkpoints import SMOLLM
from tests.servers import ROOT, serve_file, start_server

pytestmark = pytest.mark.slow


def run_harness(source, url, folder):
    """Its packages are kept apart, because Ray and sentence-transformers would import them."""
    packages = next((ROOT / ".venv/harness").glob("lib/*/site-packages"), None)
    assert packages, "`make test-slow` installs the harness."
    environment = os.environ | {"PYTHONPATH": str(packages), "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder)}
    command = [sys.executable, ROOT / "tests/clients/harness.py", source, url, folder / "results.json"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=folder)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads((folder / "results.json").read_bytes())


def test_its_scores_equal_those_of_its_transformers_backend_with_and_without_a_chat_template(tmp_path):
    chat = {"kind": "generator", "source": SMOLLM, "arithmetic": "exact"}
    with start_server(serve_file({"chat": chat})) as server:
        results = run_harness(fetch(SMOLLM), server.url, tmp_path)

    for ours, theirs in zip(results["server"], results["transformers"], strict=True):
        (scores, is_greedy), (their_scores, their_greedy) = (
            zip(*each["choose"], strict=True) for each in (ours, theirs)
        )
        assert len(scores) == 24
        assert scores == pytest.approx(their_scores, abs=2e-3)
        assert is_greedy == their_greedy
        assert ours["read"] == pytest.approx(theirs["read"], abs=2e-3)
        assert ours["write"] == theirs["write"]
