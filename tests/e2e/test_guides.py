"""Runs the guides' commands as written, but on a free port, and checks the output that they show."""

import os
import re
import shlex
import subprocess

import pytest

from app.registry.database import Database
from app.registry.saved_state import SavedState
from tests.servers import BIN, ROOT, start_server

pytestmark = pytest.mark.slow

URL = "http://127.0.0.1:8000"
SEPARATOR = "-- next step --"


def read_steps(page):
    """Returns each block of code as a shell command, with the output that the page shows after it."""
    steps, blocks = [], re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    for (language, code), (next_language, shown) in zip(blocks[::2], blocks[1::2], strict=True):
        assert language in ("sh", "python") and next_language == "text", code
        steps.append((code if language == "sh" else f"python -c {shlex.quote(code)}\n", shown))
    return steps


def script(steps, folder):
    """Joins the steps of one terminal, so that each keeps the directory and variables of the last."""
    commands = f"echo {SEPARATOR}\n".join(command for command, _ in steps)
    return f"cd {shlex.quote(str(folder))}\n{commands}"


def check_output(steps, output, url):
    """Checks that each step printed the lines that the page shows, in order. `…` matches any text."""
    for (_, shown), printed in zip(steps, output.split(SEPARATOR), strict=True):
        lines = [re.escape(line).replace("…", ".+") for line in shown.replace(URL, url).splitlines()]
        assert re.search(r"^{}$".format(r"\n(?:.*\n)*?".join(lines)), printed, re.M), f"{shown}\n{printed}"


def follow(page, tmp_path):
    (tmp_path / "demos").symlink_to(ROOT / "demos")
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    steps = read_steps(page)
    [serve] = [index for index, (command, _) in enumerate(steps) if "roundhouse serve" in command]
    first_terminal, second_terminal = steps[: serve + 1], steps[serve + 1 :]

    port = '--port "$(sed -n "s/^ *port: //p" "$0")"'  # from the config that `start_server` appends
    serving = script(first_terminal, tmp_path).replace("roundhouse serve", f"exec roundhouse serve {port}")
    with start_server({}, ("sh", "-ec", serving), PATH=path) as server:
        result = subprocess.run(
            ["sh", "-ec", script(second_terminal, tmp_path).replace(URL, server.url)],
            env=os.environ | {"PATH": path, "ROUNDHOUSE_URL": server.url},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        assert result.returncode == 0, result.stdout
        check_output(first_terminal, server.output, server.url)
        check_output(second_terminal, result.stdout, server.url)


def test_the_tutorial(tmp_path):
    follow("docs/tutorial.md", tmp_path)
    folder = tmp_path / "build/tutorial"
    assert (folder / "router/report.txt").read_text()
    with (database := Database(folder / "state")).read() as connection:
        saved = SavedState.read(database, connection)
    assert saved.adapters.keys() == {"json"}
    assert saved.routing["auto"].routes.keys() == {"database", "extraction"}


def test_the_guide_from_training_to_rollback(tmp_path):
    follow("docs/releasing.md", tmp_path)
    assert "extraction" in (tmp_path / "build/releasing/eval-report.html").read_text()
    assert len(list(tmp_path.glob("build/releasing/state/versions/*"))) == 2
