"""Whole runs of a command, from its start to its exit."""

import json
import os
import pty
import signal
import subprocess
from contextlib import suppress

import pytest

from tests.cli.running import refusal, roundhouse
from tests.servers import BIN, eventually, serve_file, start_server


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
