import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tests.servers import eventually

SHORT = {"prompt": "Hi", "max_tokens": 4}
ENDLESS = {"prompt": "Hi", "max_tokens": 30000, "ignore_eos": True}


def complete(server, model):
    return server.http.post("/v1/completions", json=SHORT | {"model": model})


def load(server, model):
    """Requests running and queued at the ingress, and sequences in the engine."""
    status = server.status(model)
    return status["running"], status["queued"], status["engine"].get("running", 0)


def occupy(server, model, stream=False, headers=None):
    """Send a request that runs for minutes. Closing the connection hangs up."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    headers = {"Authorization": "Bearer secret", "Content-Type": "application/json", **(headers or {})}
    connection.request(
        "POST", "/v1/completions", json.dumps(ENDLESS | {"model": model, "stream": stream}), headers
    )
    return closing(connection)


@pytest.fixture(autouse=True)
def _ends_idle(server):
    yield
    eventually(lambda: load(server, "tiny") == load(server, "sleepy") == (0, 0, 0), timeout=20)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("headers", [{}, {"X-Request-Disconnect-Disabled": "?1"}], ids=["serve", "own-watch"])
def test_a_disconnect_frees_the_slot_and_the_kv(server, stream, headers):
    with occupy(server, "tiny", stream, headers):
        eventually(lambda: load(server, "tiny") == (1, 0, 1))
        assert server.status("tiny")["engine"]["kv_blocks_used"] > 0
    eventually(lambda: load(server, "tiny") == (0, 0, 0), timeout=20)
    assert server.status("tiny")["engine"]["kv_blocks_used"] == 0


def test_a_full_queue_refuses_and_a_long_wait_times_out_for_good(server):
    with ExitStack() as slots, ThreadPoolExecutor() as pool:
        for model in ("a", "b"):  # adapters share their base's slots
            slots.enter_context(occupy(server, model))
        eventually(lambda: load(server, "tiny") == (2, 0, 2))
        waiting = pool.submit(server.http.post, "/v1/completions", json=ENDLESS | {"model": "tiny"})
        with occupy(server, "tiny"):
            eventually(lambda: load(server, "tiny") == (2, 2, 2))
            refused = complete(server, "tiny")
        eventually(lambda: load(server, "tiny") == (2, 1, 2))  # hanging up leaves the queue too
        late = waiting.result()

    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert refused.json()["error"].items() >= {"code": "overloaded", "running": 2, "queued": 2}.items()
    assert (late.status_code, late.json()["error"]["code"]) == (504, "queue_timeout")
    assert complete(server, "tiny").status_code == 200
    time.sleep(3)  # if either of those that left the queue had started since, the engine would report it
    assert load(server, "tiny") == (0, 0, 0)


def test_a_burst_that_fits_the_slots_and_the_queue_is_all_served(server):
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: complete(server, "tiny"), range(4)))
    assert [reply.status_code for reply in replies] == [200] * 4


@pytest.mark.slow
def test_a_sleeping_model_wakes_and_without_a_queue_fills_exactly_its_slots(server):
    assert server.status("sleepy")["state"] == "sleeping"
    assert complete(server, "sleepy").status_code == 200
    eventually(lambda: server.status("sleepy")["state"] == "ready")

    with ExitStack() as slots:
        for _ in range(4):
            slots.enter_context(occupy(server, "sleepy"))
        eventually(lambda: load(server, "sleepy") == (4, 0, 4))
        assert complete(server, "sleepy").status_code == 429


@pytest.mark.slow
def test_an_embedders_limits_count_client_requests_and_spare_one_that_has_started(server):
    def embed(texts):
        return server.http.post("/embed", json={"model": "narrow", "texts": texts}).status_code

    with ThreadPoolExecutor() as pool:
        bulk = pool.submit(embed, [f"{n} " + "word " * 250 for n in range(120)])
        eventually(lambda: load(server, "narrow") == (1, 0, 0))
        small = list(pool.map(embed, [["one"], ["two"]]))

    assert (bulk.result(), sorted(small)) == (200, [429, 504])
    assert embed(["three"]) == 200
