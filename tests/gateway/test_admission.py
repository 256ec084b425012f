import asyncio
import math
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from app.config import BackendConfig
from app.errors import ModelUnavailable, Overloaded, QueueTimeout
from app.gateway.admission import AdmissionController
from app.gateway.dispatch import Ticket
from app.registry.state import ModelState

READY = ModelState("ready", replicas=2, max_ongoing=3, max_queued=4)
LOADING = replace(READY, phase="loading", replicas=0)
FAILED = replace(LOADING, phase="failed", error="out of memory")


def make_admission(state, **config):
    return AdmissionController("chat", BackendConfig(source="org/model", **config), state)


@pytest.mark.parametrize(
    ("state", "queue", "running", "queued"),
    [(READY, True, 6, 4), (READY, False, 6, 0), (LOADING, True, 0, 4), (LOADING, False, 0, 3)],
)
def test_the_slots_and_the_queue_fill_exactly_and_empty_again(state, queue, running, queued):
    admission = make_admission(state, queue=queue)

    async def flood():
        async with AsyncExitStack() as places:
            for _ in range(100):
                await places.enter_async_context(admission.admit(Ticket()))

    with pytest.raises(Overloaded, match=f"{running} running, {queued} queued"):
        asyncio.run(flood())
    assert (admission.running, admission.queued) == (0, 0)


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
    admission = make_admission(first, **config)

    async def wait():
        async with admission.admit(Ticket()):
            admission.update(then)
            await asyncio.sleep(5)

    with pytest.raises(error, match=message):
        asyncio.run(wait())


@pytest.mark.parametrize(("limit", "starts"), [(0.01, True), (0, False)])
def test_there_is_no_deadline_once_started_or_with_a_limit_of_zero(limit, starts):
    admission = make_admission(READY, max_queue_wait_s=limit, cold_start_timeout_s=limit)

    async def work():
        async with admission.admit(Ticket()) as on_start:
            if starts:
                on_start()
            admission.update(LOADING)
            return await asyncio.sleep(0.05, "done")

    assert asyncio.run(work()) == "done"


def test_a_started_request_is_running_even_if_its_replica_is_not_known_yet():
    admission = make_admission(LOADING)

    async def count():
        async with admission.admit(Ticket()) as on_start:
            before = admission.running, admission.queued
            on_start()
            return before, (admission.running, admission.queued)

    assert asyncio.run(count()) == ((0, 1), (1, 0))


def flood_then(admission, models, limit=None):
    """The models of the requests that were passed on to Ray, and of those that were refused."""
    passed, refused = [], []

    async def ask(model):
        try:
            async with admission.admit(Ticket(model, limit or math.inf)):
                passed.append(model)
                await asyncio.Future()
        except Overloaded:
            refused.append(model)

    async def run():
        tasks = []
        for model in models:
            tasks.append(asyncio.create_task(ask(model)))
            for _ in range(5):
                await asyncio.sleep(0)
        return "".join(passed), "".join(refused)

    return asyncio.run(run())


def test_a_flood_neither_fills_rays_queue_nor_keeps_another_adapter_out():
    admission = make_admission(replace(READY, replicas=1, max_ongoing=2, max_queued=6))
    assert flood_then(admission, "a" * 9 + "bb" + "a") == ("aaabb", "aaaa")
    assert (admission.running, admission.queued) == (0, 0)


@pytest.mark.parametrize(("queue", "refused"), [(True, ""), (False, "a")])
def test_an_adapters_cap_holds_its_own_requests_back(queue, refused):
    assert flood_then(make_admission(READY, queue=queue), "aaab", limit=2) == ("aab", refused)


def test_requests_with_priorities_wait_here_and_go_in_their_order():
    async def run():
        admission, order = (
            AdmissionController("m", BackendConfig(source="x"), ModelState("ready", 1, 1, 9)),
            [],
        )

        async def ask(priority):
            async with admission.admit(Ticket(priority=priority)) as on_start:
                on_start()
                order.append(priority)
                await asyncio.sleep(0.01)

        await asyncio.gather(*map(ask, [3, 2, 0, -1, 2, 1]))
        return order

    assert asyncio.run(run()) == [3, -1, 0, 1, 2, 2]


def test_ingress_replicas_divide_the_slots_of_a_model_without_a_queue():
    async def run():
        state = ModelState("ready", 1, 4, 64)
        admission = AdmissionController("chat", BackendConfig(source="x", queue=False), state)
        admission.update(state, ingress_replicas=2)
        async with admission.admit(Ticket()), admission.admit(Ticket()):
            with pytest.raises(Overloaded):
                async with admission.admit(Ticket()):
                    pass

    asyncio.run(run())
