"""gRPC through the shared server. tests/grpc has the translation in detail."""

import json
from contextlib import ExitStack

import pytest

from app.grpc.backend_pb2 import StatusResponse
from tests.e2e.lessons import ANSWER, CITIES, QUESTION, SCHEMA, THOUGHT, WEATHER
from tests.grpc.client import Client, fails, tool_calls
from tests.servers import eventually

ENDLESS = {"Prompt": "Hi", "IgnoreEOS": True}


@pytest.fixture
def client(server):
    client = Client(server.grpc_port, authorization="Bearer secret")
    yield client
    client.Free()
    eventually(lambda: load(server) == (0, 0, 0), timeout=20)


def load(server):
    status = server.status("tiny")
    return status["running"], status["queued"], status["engine"].get("running", 0)


def test_the_address_is_printed_and_the_key_holds(server):
    eventually(lambda: f"gRPC is at 127.0.0.1:{server.grpc_port}" in server.output)
    assert Client(server.grpc_port).Health().message == b"OK"
    with fails("UNAUTHENTICATED"):
        Client(server.grpc_port).LoadModel(Model="tiny")


def test_each_loaded_model_answers_as_it_does_over_http(server, client):
    for name in ("tiny", "a", "embed"):
        assert client.LoadModel(Model=name).success
    options, texts = {"Prompt": "Hi", "Tokens": 12, "Temperature": 0.7, "Seed": 5, "IgnoreEOS": True}, set()
    for name in ("tiny", "a"):
        body = {"model": name, "prompt": "Hi", "max_tokens": 12, "temperature": 0.7, "seed": 5}
        expected = server.http.post("/v1/completions", json=body | {"ignore_eos": True}).json()
        reply = client.Predict(ModelIdentity=name, **options)
        pieces = client.PredictStream(ModelIdentity=name, **options)
        assert reply.message.decode() == expected["choices"][0]["text"]
        assert b"".join(piece.message for piece in pieces) == reply.message
        assert (reply.tokens, pieces[-1].tokens, client.trailers["x-finish-reason"]) == (12, 12, "length")
        assert client.headers["x-model-fingerprint"] == expected["system_fingerprint"]
        assert client.TokenizeString(Prompt="Hi").length == reply.prompt_tokens > 0
        texts.add(reply.message)
    assert len(texts) == 2
    vector = server.openai.embeddings.create(model="embed", input="Hi").data[0].embedding
    assert list(client.Embedding(Embeddings="Hi").embeddings) == pytest.approx(vector, abs=1e-6)
    with fails("NOT_FOUND", "model identity mismatch"):
        client.Predict(ModelIdentity="gone", **options)
    with fails("NOT_FOUND", "model identity mismatch"):
        client.using(x_model_fingerprint="0" * 16).Predict(**options)


def test_a_model_reasons_calls_tools_and_uses_their_results(client):
    function = {"name": WEATHER.name, "description": WEATHER.description, "parameters": SCHEMA}
    taught, tools = client.using(model="taught"), json.dumps([{"type": "function", "function": function}])
    replies = taught.PredictStream(Messages=[QUESTION], Tools=tools)
    calls = tool_calls(replies)
    assert "".join(delta.reasoning_content for reply in replies for delta in reply.chat_deltas) == THOUGHT
    assert [json.loads(call["arguments"]) for call in calls] == [{"city": city} for city in CITIES]

    made = [{"id": call.pop("id"), "function": call} for call in calls]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": sky}
        for call, sky in zip(made, CITIES.values(), strict=True)
    ]
    messages = [QUESTION, {"role": "assistant", "tool_calls": json.dumps(made)}, *results]
    assert taught.Predict(Messages=messages, Tools=tools).message.decode() == ANSWER


def test_a_full_queue_refuses_and_hanging_up_frees_the_slots(server, client):
    tiny = client.using(model="tiny")
    with ExitStack() as calls:
        for method in ("Predict", "PredictStream", "Predict", "PredictStream"):
            calls.enter_context(tiny.open(method, **ENDLESS))
        eventually(lambda: load(server)[:2] == (2, 2))
        with fails("RESOURCE_EXHAUSTED") as trailers:
            tiny.Predict(**ENDLESS)
        assert tiny.Status().state == StatusResponse.BUSY
    assert trailers == {"x-error-code": "overloaded", "retry-after": "1"}
    eventually(lambda: load(server) == (0, 0, 0), timeout=20)


def test_a_deadline_frees_the_slot(server, client):
    with client.using(model="tiny").open("Predict", timeout=5, **ENDLESS) as call:
        eventually(lambda: load(server) == (1, 0, 1))
        with fails("DEADLINE_EXCEEDED"):
            call.result()
        eventually(lambda: load(server) == (0, 0, 0), timeout=20)


def test_steering_in_the_metadata_answers_as_it_does_over_http(server, client):
    scales, client = {"added": 3, "both": -1}, client.using(model="a")
    body = {"model": "a", "prompt": "Hi", "max_tokens": 12, "temperature": 0, "steering": scales}
    expected, plain = server.http.post("/v1/completions", json=body), client.Predict(Prompt="Hi", Tokens=12)
    reply = client.Predict(Prompt="Hi", Tokens=12, Metadata={"steering": json.dumps(scales)})
    assert reply.message.decode() == expected.json()["choices"][0]["text"] != plain.message.decode()
    assert client.headers["x-steering"] == expected.headers["X-Steering"]
    with fails("INVALID_ARGUMENT", "no steering direction 'addde'"):
        client.Predict(Prompt="Hi", Metadata={"steering": '{"addde": 1}'})
