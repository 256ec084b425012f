"""What every call goes through: keys, limits, statuses, deadlines and shutdown. And the standard services."""

import asyncio
import itertools
import socket
import subprocess
import sys
import threading
from dataclasses import replace

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from app import errors
from app.grpc import calls
from app.grpc.backend_pb2 import PredictOptions, Result
from app.grpc.server import GrpcServer
from app.grpc.wire import MAX_FIELDS
from app.messages import Delta, Started
from tests.grpc.client import HI, METHODS, Client, fails
from tests.grpc.conftest import team
from tests.servers import ROOT, eventually


def send_bytes(client, method, data):
    with client.channel() as channel:
        return channel.unary_unary(f"/backend.Backend/{method}").with_call(data, 60, [("model", "chat")])


def generate_until_told(client, text="x", pause=0.01):
    """Make the backend stream until `finish` is set. It sets `closed` when it is stopped or ends."""
    finish, closed = threading.Event(), threading.Event()

    async def generate(*_):
        try:
            yield Started("abc", 5, 0)
            while not finish.is_set():
                yield Delta(text, [1])
                await asyncio.sleep(pause)
            yield Delta("end", [2], "stop")
        finally:
            closed.set()

    client.backend.generate = generate
    return finish, closed


def outcomes(client):
    samples = client.http.registry.gateway.meter.samples
    return {dict(key[1])["outcome"]: value for key, value in samples.items() if key[0] == "requests"}


def test_the_generated_code_is_up_to_date(tmp_path):
    outputs = [f"--python_out={tmp_path}", f"--pyi_out={tmp_path}"]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I."]
    subprocess.run([*protoc, *outputs, "app/grpc/backend.proto"], cwd=ROOT, check=True)
    for name in ("app/grpc/backend_pb2.py", "app/grpc/backend_pb2.pyi"):
        assert (tmp_path / name).read_text() == (ROOT / name).read_text(), "run `make proto`"


def test_every_method_but_health_needs_the_key(connect):
    client = connect(api_key="secret")
    assert client.Health().message == b"OK"
    for name, stranger in itertools.product(
        set(METHODS) - {"Health"}, [client, client.using(x_api_key="no")]
    ):
        with fails("UNAUTHENTICATED", "missing or wrong"):
            getattr(stranger, name)()
    assert client.using(x_api_key="secret").LoadModel(Model="chat").success
    assert client.using(authorization="Bearer secret").Predict(Prompt="Hi").message == b"Hello"


def test_a_teams_models_rate_and_usage_apply(client):
    red = team(client, "red", models=["chat"], requests_per_minute=2)
    with fails("PERMISSION_DENIED", "may not use 'other'"):
        red.LoadModel(Model="other")
    with fails("PERMISSION_DENIED"):
        red.using(model="other").Predict(Prompt="Hi")
    red.LoadModel(Model="chat")
    red.Predict(Prompt="Hi")
    red.PredictStream(Messages=HI)
    with fails("RESOURCE_EXHAUSTED") as trailers:
        red.Predict(Prompt="Hi")
    assert trailers["x-error-code"] == "rate_limit_exceeded"
    assert float(trailers["retry-after"]) > 1
    client.http.portal.call(client.http.registry.gateway.records.save)
    [row] = client.http.get("/v1/usage").json()["data"]
    assert row.items() >= {"key": "red", "requests": 2, "prompt_tokens": 10, "completion_tokens": 8}.items()


@pytest.mark.parametrize(
    ("error", "code", "details"),
    [
        (errors.ContextLengthExceeded("Too long."), "INVALID_ARGUMENT", "Too long."),
        (errors.InvalidRequest("語" * 9000), "INVALID_ARGUMENT", "語語"),
        (errors.Overloaded("Full."), "RESOURCE_EXHAUSTED", "Full."),
        (errors.QueueTimeout("Late."), "DEADLINE_EXCEEDED", "Late."),
        (errors.ModelUnavailable("Down."), "UNAVAILABLE", "Down."),
        (errors.RemoteError("Bad.", code="é\n"), "UNAVAILABLE", "Bad."),
        (errors.ModelFault("NaN."), "INTERNAL", "NaN."),
        (KeyError("private"), "INTERNAL", "Its log has the cause."),
    ],
)
def test_an_error_is_a_status_before_and_during_a_stream(client, chat, error, code, details):
    client.backend.events.insert(2, error)
    with chat.open("PredictStream", Prompt="Hi") as stream:
        assert next(stream).message == b"Hel"
        with fails(code, details):
            next(stream)
    client.backend.failures["chat"] = error
    with fails(code, details):
        chat.Predict(Prompt="Hi")


def test_a_pin_a_session_and_a_request_id_reach_the_gateway(connect):
    client = connect(aliases={"prod": {"chat": 1, "other": 1}})
    pinned = client.using(model="chat", x_model_fingerprint="old")
    pinned.Predict(Prompt="Hi", CorrelationId="trace")
    target = client.backend.requests[-1].target
    assert (target.fingerprint, target.request_id, pinned.headers["x-request-id"]) == (
        "old",
        "trace",
        "trace",
    )
    for _ in range(16):
        client.using(model="prod", x_session_id="ann").Predict(Prompt="Hi")
    assert len({request.target.model for request in client.backend.requests[1:]}) == 1


@pytest.mark.parametrize("method", ["Predict", "PredictStream"])
def test_a_deadline_and_a_hang_up_stop_the_generation(client, chat, method):
    _, closed = generate_until_told(client)
    with fails("DEADLINE_EXCEEDED"):
        getattr(chat, method)(Prompt="Hi", timeout=1)
    assert closed.wait(20)
    closed.clear()
    with chat.open(method, Prompt="Hi"):
        eventually(lambda: client.http.registry.gateway.request_counts()["chat"] == (1, 0))
    assert closed.wait(20)
    eventually(lambda: outcomes(client) == {"cancelled": 2}, timeout=20)


def test_a_client_that_stops_reading_loses_its_slot(client, chat, monkeypatch):
    monkeypatch.setattr(calls, "CLIENT_TIMEOUT_S", 1)
    _, closed = generate_until_told(client, "x" * 2**19, pause=0)
    with chat.open("PredictStream", Prompt="Hi"):
        assert closed.wait(30)
        eventually(lambda: client.http.registry.gateway.request_counts()["chat"] == (0, 0))
        assert outcomes(client) == {"request_timeout": 1}


def test_large_and_malformed_requests_are_refused(connect):
    client = connect(max_request_mib=4)
    chat = client.using(model="chat")
    with fails("RESOURCE_EXHAUSTED", "larger than max"):
        chat.Predict(Prompt="x" * 5 * 2**20)
    with fails("RESOURCE_EXHAUSTED", "fields and entries"):
        chat.Predict(Prompt="Hi", Temperature=1, Seed=1, StopPrompts=[""] * MAX_FIELDS)
    with fails("RESOURCE_EXHAUSTED", "JSON keys, arrays and objects"):
        chat.Predict(Messages=HI, Tools="[" + "[]," * 2**19)
    for data in (b"\x0a\x01\xff", b"\xff" * 2**19):
        with fails("INVALID_ARGUMENT", "not a backend.PredictOptions"):
            send_bytes(client, "Predict", data)
    assert chat.Predict(Prompt="x" * 2**19, Temperature=1, Seed=1).message == b"Hello"


def test_what_a_later_localai_adds_is_named_or_unimplemented(client):
    field_99 = b"\x98\x06\x01"
    _, call = send_bytes(client, "Predict", PredictOptions(Prompt="Hi").SerializeToString() + field_99)
    assert dict(call.initial_metadata())["x-ignored"] == "field:99"
    assert Result.FromString(send_bytes(client, "LoadModel", field_99)[0]).message.endswith(": field:99.")
    with fails("UNIMPLEMENTED"):
        send_bytes(client, "GenerateImage", b"")


def test_reflection_describes_the_services(client):
    with client.channel() as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"backend.Backend", "grpc.health.v1.Health"} < set(database.get_services())
        service = DescriptorPool(database).FindServiceByName("backend.Backend")
        assert set(service.methods_by_name) == set(METHODS)


def test_the_health_service_follows_readiness(client):
    states = client.http.registry.gateway.view.states
    with client.channel() as channel:
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
        watch = HealthStub(channel).Watch(HealthCheckRequest(service="backend.Backend"), timeout=30)
        assert next(watch).status == HealthCheckResponse.SERVING
        states["chat"] = replace(states["chat"], phase="loading", replicas=0)
        assert next(watch).status == HealthCheckResponse.NOT_SERVING


def test_stopping_waits_for_generations_but_not_for_watches(client, chat):
    finish, _ = generate_until_told(client)
    with chat.open("PredictStream", Prompt="Hi") as stream, client.channel() as channel:
        watch = HealthStub(channel).Watch(HealthCheckRequest())
        next(stream), next(watch)
        stopping = client.http.portal.start_task_soon(client.server.stop, 3600)
        assert next(watch).status == HealthCheckResponse.NOT_SERVING
        assert len(list(itertools.islice(stream, 150))) == 150  # which takes longer than watches are given
        with fails("UNAVAILABLE"):
            client.Health()
        finish.set()
        assert list(stream)[-1].message == b"end"
        stopping.result(30)


def test_a_certificate_turns_tls_on(connect, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    plain = connect(tls=(key.read_bytes(), certificate.read_bytes()))
    assert (
        Client(plain.port, grpc.ssl_channel_credentials(certificate.read_bytes())).Health().message == b"OK"
    )
    with fails("UNAVAILABLE"):
        plain.Health()


def test_a_port_that_is_taken_is_named(client):
    async def start(port):
        await GrpcServer(client.http.registry.gateway, None).start("127.0.0.1", port)

    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(errors.LoadError, match="is taken"):
        client.http.portal.call(start, taken.getsockname()[1])
