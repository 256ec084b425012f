import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from app.config import BackendConfig
from app.errors import ModelUnavailable, Overloaded, QueueTimeout
from app.gateway.admission import Gate
from app.gateway.backend import ModelState

READY = ModelState("ready", replicas=2, max_ongoing=3, max_queued=4)
LOADING = replace(READY, phase="loading", replicas=0)
FAILED = replace(LOADING, phase="failed", error="out of memory")


def make_gate(state, **config):
    return Gate("chat", BackendConfig(source="org/model", **config), state)


@pytest.mark.parametrize(
    ("state", "queue", "running", "queued"),
    [(READY, True, 6, 4), (READY, False, 6, 0), (LOADING, True, 0, 4), (LOADING, False, 0, 3)],
)
def test_the_slots_and_the_queue_fill_exactly_and_empty_again(state, queue, running, queued):
    gate = make_gate(state, queue=queue)

    async def flood():
        async with AsyncExitStack() as places:
            for _ in range(100):
                await places.enter_async_context(gate.admit())

    with pytest.raises(Overloaded, match=f"{running} running, {queued} queued"):
        asyncio.run(flood())
    assert (gate.running, gate.queued) == (0, 0)


@pytest.mark.parametrize(
    ("first", "then", "config", "error", "message"),
    [
        (READY, READY, {"max_queue_wait_s": 0.01}, QueueTimeout, "max_queue_wait_s"),
        (LOADING, LOADING, {"cold_start_timeout_s": 0.01}, QueueTimeout, "cold_start_timeout_s"),
        (LOADING, READY, {"max_queue_wait_s": 0.01}, QueueTimeout, "max_queue_wait_s"),
        (READY, LOADING, {"cold_start_timeout_s": 0.01}, QueueTimeout, "cold_start_timeout_s"),
        (LOADING, FAILED, {}, ModelUnavailable, "out of memory"),
        (FAILED, FAILED, {}, ModelUnavailable, "out of memory"),
    ],
)
def test_a_wait_ends_by_the_clock_of_the_models_present_state(first, then, config, error, message):
    gate = make_gate(first, **config)

    async def wait():
        async with gate.admit():
            gate.update(then)
            await asyncio.sleep(5)

    with pytest.raises(error, match=message):
        asyncio.run(wait())


@pytest.mark.parametrize(("limit", "starts"), [(0.01, True), (0, False)])
def test_there_is_no_deadline_once_started_or_with_a_limit_of_zero(limit, starts):
    gate = make_gate(READY, max_queue_wait_s=limit, cold_start_timeout_s=limit)

    async def work():
        async with gate.admit() as on_start:
            if starts:
                on_start()
            gate.update(LOADING)
            return await asyncio.sleep(0.05, "done")

    assert asyncio.run(work()) == "done"


def test_a_started_request_is_running_even_if_its_replica_is_not_known_yet():
    gate = make_gate(LOADING)

    async def count():
        async with gate.admit() as on_start:
            before = gate.running, gate.queued
            on_start()
            return before, (gate.running, gate.queued)

    assert asyncio.run(count()) == ((0, 1), (1, 0))


def flood_then(gate, lanes, cap=None):
    """The lanes of the requests that were passed on to Ray, and of those that were refused."""
    passed, refused = [], []

    async def ask(lane):
        try:
            async with gate.admit(lane, cap):
                passed.append(lane)
                await asyncio.Future()
        except Overloaded:
            refused.append(lane)

    async def run():
        tasks = []
        for lane in lanes:
            tasks.append(asyncio.create_task(ask(lane)))
            for _ in range(5):
                await asyncio.sleep(0)
        return "".join(passed), "".join(refused)

    return asyncio.run(run())


def test_a_flood_neither_fills_rays_queue_nor_keeps_another_adapter_out():
    gate = make_gate(replace(READY, replicas=1, max_ongoing=2, max_queued=6))
    assert flood_then(gate, "a" * 9 + "bb" + "a") == ("aaabb", "aaaa")
    assert (gate.running, gate.queued) == (0, 0)


@pytest.mark.parametrize(("queue", "refused"), [(True, ""), (False, "a")])
def test_an_adapters_cap_holds_its_own_requests_back(queue, refused):
    assert flood_then(make_gate(READY, queue=queue), "aaab", cap=2) == ("aab", refused)
