"""What one server does when its parts hang or die, or are given bad files. The last test kills it."""

import itertools
import json
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.load import completion
from tests.servers import MINILM, eventually, serve_file, start_server

pytestmark = pytest.mark.slow

ADMIN = {"Authorization": "Bearer admin"}
EXAMPLES = "text,label\nred cat,pet\nbig dog,pet\ngoods train,rail\nbranch line,rail\n"


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny):
    home = tmp_path_factory.mktemp("home")
    (home / "examples.csv").write_text(EXAMPLES)
    shutil.copytree(tiny[1][0], home / "adapters/a")
    return home


@pytest.fixture(scope="module")
def live(tiny, home):
    chat = {"kind": "generator", "source": tiny[0], "threads": 1, "kv_cache_gb": 0.1, "max_tokens": 30000}
    router = {"kind": "router", "source": MINILM, "examples": str(home / "examples.csv"), "min_confidence": 0}
    models = {
        "chat": chat | {"adapter_dir": str(home / "adapters"), "max_queue_wait_s": 200},
        "auto": router | {"routes": {"pet": "a"}, "default": "chat"},
    }
    with start_server(serve_file(models), ROUNDHOUSE_ADMIN_KEY="admin") as server:
        yield server


def texts(response):
    for line in response.raise_for_status().iter_lines():
        if line.startswith("data: {"):
            yield from (choice["text"] for choice in json.loads(line[6:])["choices"])


def counter(server, name):
    lines = server.http.get("/metrics").raise_for_status().text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"roundhouse_{name}_total"))


def test_a_path_that_is_too_long_is_a_400(live, home):
    for path in (
        f"{home}/adapters/{'x' * 300}",
        "x" * 300,
        f"{'x' * 300}/y",
        f"{home}/adapters/{'x' * 300}.gguf",
    ):
        body = {"lora_name": "long", "lora_path": path}
        assert live.http.post("/v1/load_lora_adapter", json=body, headers=ADMIN).status_code == 400


def test_a_client_that_stops_reading_frees_its_slot_and_loses_nothing(live):
    body = completion("Once", 3000, model="chat", logprobs=20)
    expected = live.http.post(
        "/v1/completions", json=body | {"stream": False, "stream_options": None, "n": 1, "logprobs": None}
    )
    body["n"] = 8  # more than the kernel's buffers and the ingress hold
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", live.port))
        content = json.dumps(body).encode()
        connection.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Type: application/json\r\n")
        connection.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(content), content))
        eventually(lambda: live.status("chat")["engine"]["running"])
        eventually(lambda: not live.status("chat")["engine"]["running"])
        assert live.status("chat")["running"] == 1
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
        chunks = [json.loads(line[6:]) for line in connection.makefile("rb") if line.startswith(b"data: {")]
    last = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"] if choice["index"] == 7)
    assert (last, chunks[-1]["usage"]["completion_tokens"]) == (expected.json()["choices"][0]["text"], 24000)


def test_a_router_serves_while_it_reloads_and_outlives_a_bad_file(live, home):
    numbers = itertools.count()

    def reload():
        """The status of the call, and the models that answer until it returns."""
        answers = set()
        with ThreadPoolExecutor() as pool:
            call = pool.submit(live.http.post, "/v1/load_model", json={"model": "auto"}, headers=ADMIN)
            while not call.done():
                body = {"model": "auto", "prompt": f"a red cat, number {next(numbers)}", "max_tokens": 1}
                answers.add(live.http.post("/v1/completions", json=body).raise_for_status().json()["model"])
                time.sleep(0.2)
        return call.result().status_code, answers

    before = live.status("auto")["fingerprint"]
    (home / "examples.csv").write_text("text,label\n")
    assert reload() == (400, {"a"})
    assert "examples.csv" in eventually(lambda: live.status("auto")["load_error"])
    assert live.status("auto")["fingerprint"] == before

    (home / "examples.csv").write_text(EXAMPLES + "small mouse,pet\n")
    assert reload() == (200, {"a"})
    status = live.status("auto")
    assert (status["fingerprint"] != before, status["load_error"]) == (True, None)


def test_a_hung_generator_is_replaced_and_its_requests_finish(live):
    body = completion("Once", 2000, model="a")
    with live.http.stream("POST", "/v1/completions", json=body) as response:
        expected = "".join(texts(response))
    [replica], failovers = live.replicas("chat"), counter(live, "failovers")
    with live.http.stream("POST", "/v1/completions", json=body) as response, ThreadPoolExecutor() as pool:
        first = next(stream := texts(response))
        replica.suspend()
        later = pool.submit(live.http.post, "/v1/completions", json={"model": "chat", "prompt": "Hi"})
        eventually(lambda: live.http.get("/ready").status_code == 503)
        assert first + "".join(stream) == expected
        assert later.result().status_code == 200
    assert counter(live, "failovers") > failovers
    eventually(lambda: not replica.is_running())


def test_without_the_registry_models_answer_and_the_rest_is_a_503(live):
    [registry] = live.replicas("registry")
    registry.suspend()
    assert live.http.get("/metrics").status_code == 503
    assert live.http.put("/v1/aliases/x", json={"targets": {"a": 1}}, headers=ADMIN).status_code == 503
    assert live.http.post("/v1/completions", json={"model": "a", "prompt": "Hi"}).status_code == 200
    registry.kill()
    eventually(lambda: live.http.get("/metrics").status_code == 200)


def test_nothing_is_left_after_sigkill(live):
    live.process.kill()
    eventually(lambda: not live.processes(), timeout=30)
