"""`from roundhouse import LocalClient`, with and without an `app` of the user's own."""

import os
import subprocess
import sys

import pytest

import app.client
import app.errors
import roundhouse
from tests.servers import ROOT

PROGRAM = """
import sys
from roundhouse import ConfigError, LocalClient

try:
    LocalClient(sys.argv[1], default_adapter="missing")
except ConfigError:
    print("refused")
with LocalClient(sys.argv[1], {"a": sys.argv[2]}) as client:
    reply = client.completions.create(model="a", prompt="Hi", temperature=0, max_tokens=8)
print(ascii(reply.choices[0].text))
import app
print(app.OWNER)
"""


def test_it_exports_the_same_objects_as_app():
    assert (roundhouse.LocalClient, roundhouse.get_client) == (app.client.LocalClient, app.client.get_client)
    assert roundhouse.ConfigError is app.errors.ConfigError
    assert roundhouse.RoundhouseError is app.errors.RoundhouseError


def run_beside(file, program, tmp_path, *arguments):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("OWNER = 'the user'\n")
    (tmp_path / "main.py").write_text(program)
    command, environment = [sys.executable, "main.py", *arguments], os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.mark.slow
def test_it_generates_beside_the_users_app_module(make, folder, tmp_path):
    reply = make().completions.create(model="a", prompt="Hi", temperature=0, max_tokens=8)
    lines = run_beside("app.py", PROGRAM, tmp_path, folder / "base", folder / "a")
    assert lines == ["refused", ascii(reply.choices[0].text), "the user"]


def test_it_imports_after_the_users_app_package(tmp_path):
    program = "import app, sys\nfrom roundhouse import LocalClient\nprint(sys.modules['app'].OWNER)"
    assert run_beside("app/__init__.py", program, tmp_path) == ["the user"]
