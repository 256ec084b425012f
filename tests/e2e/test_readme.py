"""The examples of the README and of the client's page, as they are written, but on a free port."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.cli.running import roundhouse
from tests.servers import BIN, ROOT, shipped, start_server

pytestmark = pytest.mark.slow

README = (ROOT / "README.md").read_text()
SHELL, PYTHON = (re.findall(f"```{language}\n(.*?)```", README, re.S) for language in ("sh", "python"))
MAKE, CURL, TERMINAL, ONE_MODEL = SHELL  # so that a new example cannot go untested
MAKE_SERVE, MAKE_TEST = (line.partition("#")[0].strip() for line in MAKE.splitlines())
SDK, LOCAL = PYTHON
ACTIVATED = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}


def run(*command, **variables):
    environment = os.environ | ACTIVATED | variables
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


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


@pytest.fixture(scope="module")
def made():
    """The default config, served with `make serve`. The last test stops it."""
    command = ("sh", "-c", f'exec {MAKE_SERVE} --assume-old=.venv/.installed BIN="$0" CONFIG="$1"', BIN)
    with start_server(shipped("serve_config.yaml"), command) as server:
        yield server


def test_make_serve_and_what_is_asked_of_it(made):
    def here(example):
        assert "http://127.0.0.1:8000" in example
        return example.replace("http://127.0.0.1:8000", made.url)

    reply = json.loads(run("sh", "-c", here(CURL)))
    assert (reply["model"], reply["choices"][0]["message"]["content"][:6]) == ("sql", "SELECT")
    printed = run(sys.executable, "-c", here(SDK) + "print('', len(vector))")
    assert printed.startswith("SELECT") and printed.endswith(" 384\n")
    printed = run("sh", "-ec", TERMINAL, ROUNDHOUSE_URL=made.url)
    assert re.search(r"^embed .*ready", printed, re.M) and re.search("^SELECT", printed, re.M)
    assert "pytest" in run("sh", "-c", f"{MAKE_TEST} --dry-run")


def test_the_default_config_serves_the_official_client(made):
    question = "How many orders were placed in March?"
    note = "This is Ben Rossi from Oak Labs, call me on 555-0111."
    assert "Paris" in made.chat("chat", "What is the capital of France?")[0]
    salty = {"model": "chat", "messages": [{"role": "user", "content": "Why is the sea salty?"}]}
    short, long = (
        made.openai.chat.completions.create(
            **salty, temperature=0, max_tokens=60, extra_body={"steering": {"verbosity": scale}}
        )
        for scale in (-2, 1)
    )
    assert (short.choices[0].finish_reason, long.choices[0].finish_reason) == ("stop", "length")
    sql, _, _ = made.chat("sql", question)
    assert sql.startswith("SELECT")
    assert json.loads(made.chat("json", note)[0])["name"] == "Ben Rossi"

    text, model, headers = made.chat("auto", question)
    assert (text, model, headers["X-Route-Label"]) == (sql, "sql", "database")
    assert headers["X-Model-Fingerprint"] == made.status("chat")["adapters"]["sql"]
    tool = {"name": "run", "parameters": {"type": "object", "properties": {"dry": {"type": "boolean"}}}}
    routed = made.openai.chat.completions.create(
        model="auto",
        messages=[{"role": "user", "content": question}],
        tools=[{"type": "function", "function": tool}],
        tool_choice="required",
        parallel_tool_calls=False,
    )
    assert (routed.model, routed.choices[0].message.tool_calls[0].function.name) == ("sql", "run")
    inputs = [question, note, "Tell me a joke about cats."]
    decisions = made.http.post("/classify", json={"model": "auto", "input": inputs}).json()["data"]
    assert [decision["route"] for decision in decisions] == ["sql", "json", "chat"]
    assert made.status("auto")["runtime"] == "onnx"
    assert len(made.openai.embeddings.create(model="embed", input="hello").data[0].embedding) == 384

    chat = roundhouse("chat", "--url", made.url, "--temperature", "0", question)
    assert chat.stdout == f"{sql}\n"
    assert chat.stderr.startswith("[auto -> sql: database, confidence ")


def test_sigterm_lets_a_stream_finish(made):
    last = made.openai.completions.create(
        model="chat", prompt="Once", max_tokens=100, stream=True, extra_body={"ignore_eos": True}
    )
    [command] = psutil.Process(made.process.pid).children()
    command.send_signal(signal.SIGTERM)
    assert list(last)[-1].choices[0].finish_reason == "length"
    assert made.process.wait(120) == 0  # make fails if its command does
    assert made.processes() == []
