"""Whole runs of a command, from its start to its exit."""

import json
import os
import pty
import signal
import subprocess
from contextlib import suppress

import openai
import pytest

from tests.cli.running import refusal, roundhouse
from tests.servers import BIN, RAY_SERVE_RUN, eventually, serve_file, shipped, start_server


def ask(server, model, question):
    """The streamed text, the model that gave it, and the headers."""
    messages = [{"role": "user", "content": question}]
    stream = server.openai.chat.completions.create(
        model=model, messages=messages, temperature=0, max_tokens=60, stream=True
    )
    chunks = list(stream)
    return "".join(c.choices[0].delta.content for c in chunks), chunks[0].model, stream.response.headers


@pytest.mark.slow
def test_the_default_config_serves_the_official_client_and_sigterm_lets_a_stream_finish():
    question = "How many orders were placed in March?"
    note = "This is Ben Rossi from Oak Labs, call me on 555-0111."
    with start_server(shipped("serve_config.yaml")) as server:
        assert "Paris" in ask(server, "chat", "What is the capital of France?")[0]
        salty = {"model": "chat", "messages": [{"role": "user", "content": "Why is the sea salty?"}]}
        short, long = (
            server.openai.chat.completions.create(
                **salty, temperature=0, max_tokens=60, extra_body={"steering": {"verbosity": scale}}
            )
            for scale in (-2, 1)
        )
        assert (short.choices[0].finish_reason, long.choices[0].finish_reason) == ("stop", "length")
        sql, _, _ = ask(server, "sql", question)
        assert sql.startswith("SELECT")
        assert json.loads(ask(server, "json", note)[0])["name"] == "Ben Rossi"

        text, model, headers = ask(server, "auto", question)
        assert (text, model, headers["X-Route-Label"]) == (sql, "sql", "database")
        assert headers["X-Model-Fingerprint"] == server.status("chat")["adapters"]["sql"]
        tool = {"name": "run", "parameters": {"type": "object", "properties": {"dry": {"type": "boolean"}}}}
        routed = server.openai.chat.completions.create(
            model="auto",
            messages=[{"role": "user", "content": question}],
            tools=[{"type": "function", "function": tool}],
            tool_choice="required",
            parallel_tool_calls=False,
        )
        assert (routed.model, routed.choices[0].message.tool_calls[0].function.name) == ("sql", "run")
        inputs = [question, note, "Tell me a joke about cats."]
        decisions = server.http.post("/classify", json={"model": "auto", "input": inputs}).json()["data"]
        assert [decision["route"] for decision in decisions] == ["sql", "json", "chat"]
        assert server.status("auto")["runtime"] == "onnx"
        assert len(server.openai.embeddings.create(model="embed", input="hello").data[0].embedding) == 384

        chat = roundhouse("chat", "--url", server.url, "--temperature", "0", question)
        assert chat.stdout == f"{sql}\n"
        assert chat.stderr.startswith("[auto -> sql: database, confidence ")

        last = server.openai.completions.create(
            model="chat", prompt="Once", max_tokens=100, stream=True, extra_body={"ignore_eos": True}
        )
        server.process.send_signal(signal.SIGTERM)
        assert list(last)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(120) == 0
        assert server.processes() == []


@pytest.mark.slow
def test_rays_own_command_serves_the_qwen_config_beside_a_model_that_fails(tiny, tmp_path):
    base, adapters = tiny
    document = shipped("configs/qwen-designgym.yaml")
    models = document["applications"][0]["args"]["models"]
    models["base"] |= {
        "source": base,
        "max_tokens": 30000,
        "adapters": dict(zip(models["base"]["adapters"], adapters, strict=True)),
    }
    models["broken"] = {"kind": "embedder", "source": str(tmp_path / "gone")}

    with start_server(document, RAY_SERVE_RUN, wait_for="/health") as server:
        answers = [ask(server, model, "Hello") for model in ("base", "sft", "grpo", "smoke")]
        assert len({text for text, _, _ in answers}) == 4

        with pytest.raises(openai.InternalServerError, match=r"no folder .*gone") as caught:
            server.openai.embeddings.create(model="broken", input="hello")
        assert (caught.value.status_code, caught.value.code) == (503, "model_unavailable")
        assert server.status("broken")["state"] == "failed"
        assert server.http.get("/ready").status_code == 503

        request = {"model": "base", "prompt": "Hi", "max_tokens": 30000, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=request):
            eventually(lambda: server.status("base")["engine"].get("running") == 1)
        eventually(lambda: server.status("base")["engine"]["running"] == 0, timeout=20)


@pytest.mark.slow
def test_a_model_that_cannot_load_ends_the_command_with_its_cause(tmp_path):
    model = {"kind": "generator", "source": str(tmp_path)}
    with start_server(serve_file({"chat": model}), wait_for=None) as server:
        assert server.process.wait(300) == 1
        assert server.output.splitlines()[-1].startswith(f"'chat' failed to load: {tmp_path}")
        assert server.processes() == []


def test_status_shows_a_running_server_to_those_who_have_its_key(server):
    shown = roundhouse("status", "--url", server.url, ROUNDHOUSE_API_KEY="secret")
    rows = [line.split()[:3] for line in shown.stdout.splitlines()]
    assert shown.returncode == 0
    assert ["tiny", "generator", "ready"] in rows
    assert ["taught", "adapter"] in [row[:2] for row in rows]
    as_json = roundhouse("status", "--json", ROUNDHOUSE_URL=f"{server.url}/v1", ROUNDHOUSE_API_KEY="secret")
    assert json.loads(as_json.stdout)["models"]["embed"]["dim"] == 384

    assert "needs a key" in refusal(roundhouse("status", "--url", server.url))
    assert "refused the key" in refusal(roundhouse("chat", "--url", server.url, "Hi", ROUNDHOUSE_API_KEY="x"))
    assert f"Console: {server.url}/" in server.output
    assert "authentication token" not in server.output


def test_ctrl_c_ends_an_answer_and_the_conversation_goes_on(server):
    terminal, their_end = pty.openpty()
    os.set_blocking(terminal, False)
    command = [BIN / "roundhouse", "chat", "--url", server.url, "--temperature", "0"]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], their_end)
    screen = bytearray()

    def prompts():
        with suppress(BlockingIOError):
            screen.extend(os.read(terminal, 2**16))
        return screen.count(b"tiny> ")

    environment = os.environ | {"ROUNDHOUSE_API_KEY": "secret"}
    with subprocess.Popen(command, env=environment, **streams) as chat:
        try:
            eventually(prompts)
            os.write(terminal, b"Hello\n")
            eventually(lambda: prompts() and len(screen) > 400)
            chat.send_signal(signal.SIGINT)
            eventually(lambda: prompts() == 2)
            eventually(lambda: server.status("tiny")["running"] == 0, timeout=20)
            os.write(terminal, b"\x04")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
            os.close(terminal)
            os.close(their_end)
