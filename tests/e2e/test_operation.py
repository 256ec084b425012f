import ipaddress
import json
from contextlib import suppress

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.servers import eventually

ENDLESS = {"model": "tiny", "prompt": "Hi", "max_tokens": 30000, "ignore_eos": True, "stream": True}


def test_every_listener_is_on_loopback(server):
    listeners = []
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            listeners += [c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    hosts = {ipaddress.ip_address(listener.ip.removeprefix("::ffff:")) for listener in listeners}

    assert server.port in {listener.port for listener in listeners}
    assert all(host.is_loopback for host in hosts), listeners


def test_on_one_node_tokens_reach_the_ingress_through_its_socket(server):
    server.chat("tiny", "Hello")
    [ingress] = server.replicas("ingress")
    listener, *accepted = (each for each in ingress.net_connections("unix") if each.laddr.endswith("/in"))
    assert {each.laddr for each in accepted} == {listener.laddr}


def test_only_the_models_load_torch(server):
    def has_torch(process):
        return any("libtorch" in mapping.path for mapping in process.memory_maps())

    assert has_torch(server.replicas("tiny")[0])
    for process in (
        psutil.Process(server.process.pid),
        *(server.replicas(n)[0] for n in ("ingress", "registry")),
    ):
        assert not has_torch(process)


def test_status_and_health_describe_the_models(server):
    expected = {"state": "ready", "replicas": 1, "device": "cpu", "dtype": "float32", "load_error": None}
    health = {"status": "ok", "model": "embed", "device": "cpu", "max_len": 256, "dim": 384}
    parents = {
        "tiny": None,
        "a": "tiny",
        "b": "tiny",
        "taught": "tiny",
        "embed": None,
        "narrow": None,
        "sleepy": None,
    }

    assert server.status("tiny").items() >= expected.items()
    assert server.status("tiny")["load_seconds"] > 0
    assert server.http.get("/health").json() == health
    assert {model.id: model.parent for model in server.openai.models.list()} == parents
    assert f"Ready at {server.url}/v1" in eventually(lambda: "Ready" in server.output and server.output)


def test_the_key_and_the_size_limit_hold(server):
    chunks = (b" " * 2**20 for _ in range(9))

    assert httpx.get(f"{server.url}/v1/models", trust_env=False).status_code == 401
    assert server.http.post("/v1/completions", content=b" " * 9 * 2**20).status_code == 413
    assert server.http.post("/v1/completions", content=chunks).status_code == 413


def test_one_id_follows_a_request_and_neither_its_text_nor_the_key_is_logged(server):
    def logs(pattern="*"):
        return "".join(
            path.read_text() for path in server.folder.glob(f"ray/session_latest/logs/serve/{pattern}")
        )

    for name, route, field in [("tiny", "/v1/completions", "prompt"), ("embed", "/v1/embeddings", "input")]:
        body, trace = {"model": name, field: "xyzzy"}, f"trace-{name}"
        assert (
            server.http.post(route, json=body, headers={"X-Request-Id": trace}).headers["X-Request-Id"]
            == trace
        )
        server.http.post(route, json=body | {"stop": {"xyzzy": 1}})
        for files in ("requests_*.jsonl", f"replica_*_{name}_*"):
            eventually(lambda files=files, trace=trace: trace in logs(files))
    server.http.get("/no/such%0Aroute?xyzzy")
    eventually(lambda: '"GET /no/such%0Aroute", "status": 404' in logs("requests_*.jsonl"))
    records = {record["id"]: record for record in map(json.loads, logs("requests_*.jsonl").splitlines())}
    assert list(records["trace-tiny"]["ms"]) == ["receive", "queue", "tokenize", "prefill", "decode", "reply"]
    assert list(records["trace-embed"]["ms"]) == ["receive", "queue", "compute", "reply"]
    assert not any(text in logs("replica_*") for text in ("GET / 404", "rejecting request"))
    assert not any(text in logs() + server.output for text in ("xyzzy", "Bearer secret"))


def test_metrics_count_what_was_served(server):
    def samples():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}

    before = samples()
    server.openai.completions.create(model="b", prompt="Hi", max_tokens=7, extra_body={"ignore_eos": True})
    after = samples()
    for key, more in {("generated_tokens_total", "b"): 7, ("requests_total", "b", "ok"): 1}.items():
        key = (f"roundhouse_{key[0]}", *key[1:])
        assert after[key] - before.get(key, 0) == more
    assert after["roundhouse_kv_blocks", "tiny"] == server.status("tiny")["engine"]["kv_blocks_total"]
    eventually(lambda: samples().get(("roundhouse_adapter_loads_total", "tiny")))


def test_models_answer_while_the_registry_restarts(server):
    def embeds_until_the_status_shows_a_newer_stream():
        assert server.http.post("/embed", json={"texts": ["still here"]}).status_code == 200
        return server.status("tiny")["engine"].get("running") == 1

    server.replicas("registry")[0].kill()
    with server.http.stream("POST", "/v1/completions", json=ENDLESS):
        eventually(embeds_until_the_status_shows_a_newer_stream, timeout=120)


@pytest.mark.slow
def test_the_replacement_of_a_dead_ingress_takes_over_its_port(server):
    assert server.http.get("/health", headers={"Connection": "close"}).status_code == 200
    ingress = server.replicas("ingress")[0]
    assert server.port in {connection.laddr.port for connection in ingress.net_connections()}
    ingress.kill()
    server.wait_for("/ready", timeout=50)  # sooner than the closed connection expires


@pytest.mark.slow
def test_an_ingress_that_dies_as_it_starts_gives_its_port_back(server):
    def listens():
        with suppress(psutil.NoSuchProcess):
            return any(each.laddr.port == server.port for each in replacement.net_connections())

    [first] = server.replicas("ingress")
    first.kill()
    [replacement] = eventually(lambda: set(server.replicas("ingress")) - {first}, pause=0.02)
    eventually(listens, pause=0.002)
    replacement.kill()  # before Serve's controller sees that it has started
    server.wait_for("/ready", timeout=50)


@pytest.mark.parametrize("header", ["X-Request-Id", "X-Request-Timeout-Seconds", "X-Session-Id"])
def test_a_header_that_is_not_utf8_is_no_fault(server, header):
    assert server.http.get("/v1/models", headers={header: b"\xff\xfe"}).status_code == 200


def test_the_http_server_limits_headers_and_hides_serves_routes(server):
    assert server.http.get("/health", headers={"A": "a" * 2**18}).status_code == 431
    assert server.http.get("/-/routes").status_code == 404
