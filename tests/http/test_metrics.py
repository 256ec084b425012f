import asyncio

from prometheus_client.parser import text_string_to_metric_families

from app.errors import ModelFault, ReplicaLost
from app.http import guard
from app.registry.state import IngressReport, RegistrySnapshot
from tests.http.conftest import READY


def scrape(client):
    gateway = client.app.state.gateway
    gateway.registry.metrics.return_value = gateway.meter.samples
    samples = [
        s for family in text_string_to_metric_families(client.get("/metrics").text) for s in family.samples
    ]
    return {(s.name.removeprefix("roundhouse_"), *sorted(s.labels.values())): s.value for s in samples}


def test_requests_are_counted_by_how_they_ended(client, chat, backend):
    chat(model="auto")
    chat(model="no such model")
    backend.events[-1] = ModelFault("NaN")
    chat(stream=True)
    seen = scrape(client)
    assert {key[1:]: count for key, count in seen.items() if key[0] == "requests_total"} == {
        ("auto", "ok"): 1,
        ("ok", "sql"): 1,
        ("chat", "model_fault"): 1,
    }
    assert seen["routes_total", "auto", "sql", "数据"] == 1
    for model, generated in {"sql": 4, "chat": 2}.items():
        assert (seen["generated_tokens_total", model], seen["cached_tokens_total", model]) == (generated, 2)
        assert seen["time_to_first_token_seconds_bucket", "+Inf", model] == 1
        assert seen["queue_wait_seconds_count", model] == 1


def test_an_encoders_tokens_and_latency_are_counted(client):
    client.post("/v1/embeddings", json={"model": "embed", "input": "x"})
    seen = scrape(client)
    assert (seen["prompt_tokens_total", "embed"], seen["request_seconds_count", "embed"]) == (7, 1)


def test_a_classifying_call_is_sent_again_once(client, backend):
    backend.failures["auto"] = ReplicaLost("died")
    assert client.post("/classify", json={"model": "auto", "input": "x"}).status_code == 503
    assert (len(backend.requests), scrape(client)["failovers_total", "auto"]) == (2, 1)


def test_status_adds_up_all_ingress_replicas_and_a_draining_server_takes_nothing(client, chat):
    snapshot = RegistrySnapshot(
        {"chat": READY},
        peers={n: IngressReport(counts={"chat": c}) for n, c in (("a", (3, 0)), ("b", (4, 1)))},
        draining=True,
    )
    client.app.state.gateway.update(snapshot)
    status = client.get("/status").json()["models"]["chat"]
    assert (status["running"], status["queued"]) == (4, 4)
    assert [chat().status_code, client.get("/ready").status_code, client.get("/health").status_code] == [
        503,
        503,
        200,
    ]


def test_a_requests_id_reaches_the_backend_as_one_word(chat, backend):
    for given in ("mine-1", "a 'b'"):
        chat({"X-Request-Id": given})
    assert [request.target.request_id for request in backend.requests] == ["mine-1", "a%20%27b%27"]


def test_a_client_that_stops_reading_loses_its_slot(client, monkeypatch):
    monkeypatch.setattr(guard, "CLIENT_TIMEOUT_S", 0.05)
    body = b'{"model": "chat", "prompt": "Hi", "stream": true}'
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
    queue, held = client.app.state.gateway.queues["chat"], []

    async def run():
        inbox = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})

        async def never(message):
            held.append(queue.running)
            await asyncio.Future()

        await asyncio.wait_for(
            client.app(scope | {"headers": [(b"content-type", b"application/json")]}, inbox.get, never), 10
        )
        return queue.running

    assert (asyncio.run(run()), held) == (0, [1])


def test_a_body_with_too_many_values_or_levels_is_refused(client):
    for content, status in [(b"[" + b"1," * 2**21 + b"1]", 413), (b"[" * 100_000 + b"]" * 100_000, 400)]:
        reply = client.post("/v1/embeddings", content=content, headers={"Content-Type": "application/json"})
        assert reply.status_code == status
