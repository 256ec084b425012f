"""The ingress's calls to a deployment, when they fail or are cancelled."""

import asyncio
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock, patch

import pytest
from ray.serve.handle import DeploymentResponseGenerator

from app.deployments.backend import RayBackend, _Call, _Ending
from app.deployments.models import GeneratingReplica
from app.deployments.streaming import StreamAddress
from app.errors import ModelFault, ReplicaLost, StreamPaused
from app.messages import Accepted, Target, TokenizeRequest
from tests.http.conftest import READY


async def items(*values):
    for value in values:
        if isinstance(value, Exception):
            raise value
        yield value


def test_a_generation_that_goes_through_the_outbox_still_sends_serve_a_message():
    async def run():
        replica = SimpleNamespace(_events=lambda _: items(), _outboxes=AsyncMock())
        return [item async for item in GeneratingReplica.generate(replica, None, StreamAddress("", 0))]

    assert asyncio.run(run()) == [None]


def call_with(*attempts):
    handle, inbox = Mock(), Mock()
    inbox.open_stream = lambda _: nullcontext()
    handle.options().call.remote.side_effect = [items(*attempt) for attempt in attempts]
    with patch("ray.serve.get_deployment_handle", return_value=handle):
        backend = RayBackend("m", inbox, replace(READY, deployment="m", deployments=frozenset("m")), int)
    return asyncio.run(backend.call(TokenizeRequest(Target("m"), []), Mock()))


def test_only_a_call_that_reached_no_model_is_sent_again_and_not_for_ever():
    failure, answer = [RuntimeError("Unexpected error")], [Accepted("r"), [1]]
    assert call_with(failure, failure, answer) == [1]
    for attempts in ([failure] * 3, [[Accepted("r"), *failure]]):
        with pytest.raises(ModelFault):
            call_with(*attempts, answer)


@pytest.mark.parametrize(
    ("rest", "releases"), [([], 1), ([StreamPaused("slow")], 1), ([ReplicaLost("lost")], 0)]
)
def test_a_slot_is_released_before_the_client_reads_unless_the_call_failed(rest, releases):
    async def response():
        for item in [Accepted("r"), *rest]:
            yield item

    async def run():
        (call := _Call("m", "m", on_release := Mock())).start(response())
        await call._reader
        return on_release.call_count

    assert asyncio.run(run()) == releases


def test_a_call_that_is_cancelled_just_as_a_replica_accepts_it_is_stopped():
    async def run():
        read, assignment, call = asyncio.Future(), asyncio.Future(), _Call("m", "m")

        class Result:
            cancel = read.cancel

            async def __anext__(self):
                return await read

        call.start(DeploymentResponseGenerator(assignment, Mock(), _is_router_running_in_separate_loop=False))
        await asyncio.sleep(0)
        assignment.set_result(Result())
        call.cancel(_Ending.FINISHED)
        await asyncio.wait([call._reader])
        return read.cancelled()

    assert asyncio.run(run())
