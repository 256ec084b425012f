"""gRPC under Ray's own `serve run`, with two ingress replicas and processes that die."""

import signal
from contextlib import suppress

import grpc
import psutil
import pytest

from tests.grpc.client import Client
from tests.servers import RAY_SERVE_RUN, eventually, free_port, serve_file, start_server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def live(tiny):
    chat = {"kind": "generator", "source": tiny[0], "threads": 1, "kv_cache_gb": 0.1, "max_queue_wait_s": 200}
    models = {
        "chat": chat | {"adapters": {"a": tiny[1][0]}, "speculation": False},  # a stream must outlast a kill
        "rank": {"kind": "reranker", "source": "cross-encoder/ms-marco-MiniLM-L6-v2"},
    }
    document = serve_file(models, [{"name": "ingress", "num_replicas": 2}], grpc_port=free_port())
    with start_server(document | {"http_options": {"host": "127.0.0.1"}}, RAY_SERVE_RUN) as server:
        eventually(lambda: len(listeners(server)) == 2)
        yield server


@pytest.fixture
def client(live):
    return Client(live.grpc_port)


def listeners(server):
    """The hosts that the gRPC port is open on, once for each socket."""
    sockets = [each for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
    return [each.laddr.ip for each in sockets if each.laddr.port == server.grpc_port]


def test_both_replicas_answer_on_the_http_host_with_the_latest_selection(live, client):
    def replicas_that_answered():
        logs = live.folder.glob("ray/session_latest/logs/serve/requests_*.jsonl")
        return sum('"gRPC Predict", "status": "OK"' in log.read_text() for log in logs)

    assert {host.removeprefix("::ffff:") for host in listeners(live)} == {"127.0.0.1"}
    for name in ["chat", "a"] * 12:
        assert client.LoadModel(Model=name).success
        client.Predict(Prompt="Hi", Tokens=1)
        assert client.headers["x-model"] == name
    eventually(lambda: replicas_that_answered() == 2)
    eventually(lambda: sum(row["requests"] for row in live.http.get("/v1/usage").json()["data"]) == 24)


def test_reranking_gives_the_scores_of_http(live, client):
    question = {
        "query": "Where do penguins live?",
        "documents": ["A train is late.", "Penguins live on ice."],
    }
    expected = live.http.post("/v1/rerank", json=question).json()["results"]
    client.LoadModel(Model="rank")
    results = client.Rerank(**question).results
    assert [each.index for each in results] == [1, 0]
    scores = [each["relevance_score"] for each in expected]
    assert [each.relevance_score for each in results] == pytest.approx(scores, abs=1e-4)


def test_a_selection_outlives_the_registry(live, client):
    def answers():
        with suppress(grpc.RpcError):
            return client.Predict(Prompt="Hi", Tokens=1).tokens

    client.LoadModel(Model="a")
    live.replicas("registry")[0].kill()
    assert client.Predict(Prompt="Hi", Tokens=1, ModelIdentity="a").tokens == 1
    assert client.Predict(Prompt="Hi", Tokens=1, ModelIdentity="chat").tokens == 1
    eventually(answers, timeout=120, pause=0.5)
    assert client.headers["x-model"] == "a"
    eventually(lambda: 'requests_total{model="chat",outcome="ok"}' in live.http.get("/metrics").text)


def test_a_stream_outlives_its_generator(live, client):
    chat, options = client.using(model="chat"), {"Prompt": "Hi", "Tokens": 1500, "IgnoreEOS": True}
    [generator] = live.replicas("chat")
    with chat.open("PredictStream", timeout=400, **options) as stream:
        replies = [next(stream)]
        generator.kill()
        replies += stream
    assert replies[-1].tokens == 1500
    assert b"".join(reply.message for reply in replies) == chat.Predict(**options).message
    eventually(lambda: 'roundhouse_failovers_total{model="chat"}' in live.http.get("/metrics").text)


def test_a_replica_that_serve_stops_finishes_its_stream(live, client):
    options = {"Prompt": "Hi", "Tokens": 600, "IgnoreEOS": True}
    [generator] = live.replicas("chat")
    with client.using(model="chat").open("PredictStream", **options) as stream:
        next(stream)
        generator.suspend()  # so that the stream is still open when the ingress is told to stop
        try:
            live.process.send_signal(signal.SIGINT)
            eventually(lambda: not listeners(live), timeout=30)
        finally:
            generator.resume()
        assert list(stream)[-1].tokens == 600
