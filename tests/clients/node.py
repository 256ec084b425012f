"""Runs this folder's scripts, whose packages `make test-slow` installs."""

import json
import subprocess
from pathlib import Path


def run_node(script, *arguments):
    """Return the JSON that a script prints."""
    command = ["node", Path(__file__).with_name(script), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
