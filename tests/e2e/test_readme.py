"""The examples of the README and of the client's page, as they are written, but on a free port."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.servers import BIN, ROOT, shipped, start_server

pytestmark = pytest.mark.slow

README = (ROOT / "README.md").read_text()
SHELL, PYTHON = (re.findall(f"```{language}\n(.*?)```", README, re.S) for language in ("sh", "python"))
MAKE, CURL, TERMINAL, ONE_MODEL = SHELL  # so that a new example cannot go untested
SDK, LOCAL = PYTHON
ACTIVATED = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}


def run(*command, **variables):
    environment = os.environ | ACTIVATED | variables
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_make_serve_and_what_is_asked_of_it():
    serve, test = (line.partition("#")[0].strip() for line in MAKE.splitlines())
    assert "pytest" in run("sh", "-c", f"{test} --dry-run")
    command = ("sh", "-c", f'exec {serve} --assume-old=.venv/.installed BIN="$0" CONFIG="$1"', BIN)
    with start_server(shipped("serve_config.yaml"), command) as server:

        def here(example):
            assert "http://127.0.0.1:8000" in example
            return example.replace("http://127.0.0.1:8000", server.url)

        reply = json.loads(run("sh", "-c", here(CURL)))
        assert (reply["model"], reply["choices"][0]["message"]["content"][:6]) == ("sql", "SELECT")
        printed = run(sys.executable, "-c", here(SDK) + "print('', len(vector))")
        assert printed.startswith("SELECT") and printed.endswith(" 384\n")
        printed = run("sh", "-ec", TERMINAL, ROUNDHOUSE_URL=server.url)
        assert re.search(r"^embed .*ready", printed, re.M) and re.search("^SELECT", printed, re.M)


def test_one_model_without_a_config():
    port = '--port "$(sed -n "s/^ *port: //p" "$0")"'  # from the config that `start_server` appends
    with start_server({}, ("sh", "-c", f"exec {ONE_MODEL.strip()} {port}"), **ACTIVATED) as server:
        assert [model.id for model in server.openai.models.list()] == ["SmolLM2-360M-Instruct", "sql"]
        assert (
            run("roundhouse", "chat", "--url", server.url, "-m", "sql", "Count the orders.")[:6] == "SELECT"
        )


def test_the_in_process_client():
    first_of_its_page = re.search("```python\n(.*?)```", (ROOT / "docs/python-api.md").read_text(), re.S)[1]
    printed = run(sys.executable, "-c", LOCAL + first_of_its_page)
    assert len(re.findall("^SELECT", printed, re.M)) == 2
