"""Runs a client's script with the packages that `make test-slow` keeps apart, as Ray would import them."""

import json
import os
import subprocess
import sys

from tests.servers import ROOT


def run_client(script, source, url, folder, *arguments, **variables):
    """Return what the script writes to the file that is its third argument."""
    packages = next((ROOT / ".venv/harness").glob("lib/*/site-packages"), None)
    assert packages, "`make test-slow` installs the clients."
    environment = os.environ | variables | {"PYTHONPATH": str(packages), "HF_HOME": str(folder)}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    results = folder / "results.json"
    command = [sys.executable, ROOT / "tests/clients" / script, source, url, results, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=folder, timeout=900)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(results.read_bytes())
