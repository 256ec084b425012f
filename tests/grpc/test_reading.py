"""The limits on the messages that the gRPC server takes in."""

import threading
from contextlib import ExitStack

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from app.errors import Overloaded
from app.gateway import rate_limits
from app.grpc import reading
from tests.grpc.client import fails
from tests.grpc.conftest import team


def test_a_service_without_a_key_keeps_no_large_message(client):
    with client.channel() as channel:
        assert b"OK" in channel.unary_unary("/backend.Backend/Health")(b"\xff" * 2**20)  # it is never parsed
        with fails("RESOURCE_EXHAUSTED", "64 KiB"):
            HealthStub(channel).Check(HealthCheckRequest(service="x" * 2**20))
        with fails("NOT_FOUND"):
            HealthStub(channel).Check(HealthCheckRequest(service="x"))


def test_a_message_that_never_arrives_keeps_no_probe_out(client):
    with client.channel() as channel, ExitStack() as stack:
        stack.callback((end := threading.Event()).set)
        stall = channel.stream_unary("/grpc.health.v1.Health/Check")
        stalled = [stall.future(iter(end.wait, True), timeout=30) for _ in range(2)]
        while not any(call.done() for call in stalled):
            assert HealthStub(channel).Check(HealthCheckRequest(), 30).status == HealthCheckResponse.SERVING
        assert {call.code().name for call in stalled if call.done()} == {"RESOURCE_EXHAUSTED"}


def test_large_messages_have_a_total_and_small_ones_always_fit():
    budget = reading.MessageBudget(64)
    for _ in range(2):
        with budget.hold(reading.MESSAGES_IN_MEMORY * 2**26), budget.hold(100), pytest.raises(Overloaded):
            budget.hold(2**20).__enter__()


def test_a_call_that_reaches_no_model_counts_towards_a_rate(client, monkeypatch):
    monkeypatch.setattr(rate_limits, "OTHER_REQUESTS_PER_MINUTE", 0)
    (slow := team(client, "slow", requests_per_minute=1)).Status()
    with fails("RESOURCE_EXHAUSTED", "requests of any kind"):
        slow.Status()
