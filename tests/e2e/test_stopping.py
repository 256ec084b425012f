"""However `roundhouse serve` is ended, it exits and leaves no process."""

import os
import signal
from contextlib import contextmanager

import psutil
import pytest

from cluster.local import signal_all
from tests.servers import FAR, ROUNDHOUSE, eventually, serve_file, start_server

pytestmark = pytest.mark.slow

ENDLESS = {"model": "chat", "prompt": "Hi", "max_tokens": 30000, "ignore_eos": True, "stream": True}


@pytest.fixture
def serving(tiny):
    @contextmanager
    def start(until="Ready at", command=ROUNDHOUSE, models=None):
        chat = {"kind": "generator", "source": tiny[0], "max_tokens": 30000, "kv_cache_gb": 0.1, "threads": 1}
        config = serve_file(models or {"chat": chat})
        with start_server(config, command, wait_for=None) as server:
            eventually(lambda: until in server.output, timeout=300)
            yield server
            assert server.processes() == []

    return start


def assert_a_stream_outlives(signum, server):
    """Signal every process of the server while a stream is open."""
    body = ENDLESS | {"max_tokens": 1500, "stream_options": {"include_usage": True}}
    with server.http.stream("POST", "/v1/completions", json=body) as reply:
        signal_all(server.processes(), signum)
        *_, usage, done = filter(None, reply.iter_lines())
    assert ('"completion_tokens":1500' in usage, done) == (True, "data: [DONE]")
    assert server.process.wait(120) == 0


def test_sigint_while_loading(serving):
    with serving(until="chat is loading") as server:
        assert server.stop(signal.SIGINT) == 0


def test_a_signal_that_another_thread_takes_starts_the_drain_and_a_second_cuts_it_short(serving):
    with serving() as server, server.http.stream("POST", "/v1/completions", json=ENDLESS):
        os.kill(psutil.Process(server.process.pid).threads()[1].id, signal.SIGTERM)
        eventually(lambda: server.http.get("/ready").status_code == 503)
        assert server.status("chat")["running"] == 1
        assert server.stop(signal.SIGINT) == 0


def test_nohup_outlasts_a_hangup_and_a_sigterm_to_every_process_lets_a_stream_finish(serving):
    with serving(command=("nohup", *ROUNDHOUSE)) as server:
        os.killpg(server.process.pid, signal.SIGHUP)
        with pytest.raises(psutil.TimeoutExpired):
            psutil.Process(server.process.pid).wait(3)
        assert "Finishing" not in server.output
        assert server.http.post("/v1/completions", json=ENDLESS | {"max_tokens": 1}).status_code == 200
        assert_a_stream_outlives(signal.SIGTERM, server)


def test_a_hangup_of_every_process_lets_a_stream_finish(serving):
    with serving() as server:
        assert_a_stream_outlives(signal.SIGHUP, server)


def test_a_sigterm_to_the_whole_group_while_deploying(serving):
    with serving(until="Ray has started", models=FAR) as server:
        os.killpg(server.process.pid, signal.SIGTERM)
        assert server.process.wait(120) == 0
        eventually(lambda: not server.processes())


@pytest.mark.parametrize("moment", ["Ray has started", "Ready at"])
def test_the_death_of_ray_ends_the_command_with_its_cause(serving, moment):
    with serving(until=moment, models=FAR) as server:
        [raylet] = [process for process in server.processes() if process.name() == "raylet"]
        raylet.kill()
        assert server.process.wait(120) == 1
        assert server.output.splitlines()[-1].startswith("Ray's raylet has died"), server.output
        eventually(lambda: not server.processes())  # its workers are no longer the command's descendants
