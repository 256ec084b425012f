"""Which requests a queue admits, and how long they wait."""

import asyncio
import math
from dataclasses import replace

import pytest

from app.config import BackendConfig
from app.errors import ModelUnavailable, Overloaded, QueueTimeout
from app.gateway.queue import RequestQueue, Ticket
from app.registry.state import ModelState

READY = ModelState("ready", replicas=2, max_ongoing=3, max_queued=4)
LOADING = replace(READY, phase="loading", replicas=0)
FAILED = replace(LOADING, phase="failed", error="out of memory")


def make_queue(state, **config):
    return RequestQueue("chat", BackendConfig(source="org/model", **config), state)


@pytest.mark.parametrize(
    ("state", "has_queue", "running", "queued"),
    [(READY, True, 6, 4), (READY, False, 6, 0), (LOADING, True, 0, 4), (LOADING, False, 0, 3)],
)
def test_the_slots_and_the_queue_fill_exactly_and_empty_again(state, has_queue, running, queued):
    queue = make_queue(state, queue=has_queue)

    async def ask():
        async with queue.admit(Ticket()):
            await asyncio.Future()

    async def flood():
        await asyncio.gather(*(ask() for _ in range(100)))

    with pytest.raises(Overloaded, match=f"{running} running, {queued} queued"):
        asyncio.run(flood())
    assert (queue.running, queue.queued) == (0, 0)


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
    queue = make_queue(first, **config)

    async def wait():
        async with queue.admit(Ticket()):
            queue.update(queue.config, then)
            await asyncio.sleep(5)

    with pytest.raises(error, match=message):
        asyncio.run(wait())


def test_a_new_config_applies_to_a_request_that_already_waits():
    queue = make_queue(READY, max_queue_wait_s=0)

    async def wait():
        async with queue.admit(Ticket()):
            queue.update(BackendConfig(source="org/model", max_queue_wait_s=0.01), READY)
            await asyncio.sleep(5)

    with pytest.raises(QueueTimeout, match=r"max_queue_wait_s \(0.01 s\)"):
        asyncio.run(wait())


def test_a_start_after_the_request_has_left_changes_nothing():
    """An encoder's batch starts all its requests, also those whose clients have hung up."""
    queue, ticket = make_queue(READY), Ticket()

    async def leave_and_start():
        async with queue.admit(ticket):
            pass
        queue.start(ticket)

    asyncio.run(leave_and_start())
    assert (queue.running, queue.queued, queue.demand()) == (0, 0, 0)


@pytest.mark.parametrize(("limit", "starts"), [(0.01, True), (0, False)])
def test_there_is_no_deadline_once_started_or_with_a_limit_of_zero(limit, starts):
    queue = make_queue(READY, max_queue_wait_s=limit, cold_start_timeout_s=limit)

    async def work():
        async with queue.admit(ticket := Ticket()):
            if starts:
                queue.start(ticket)
            queue.update(queue.config, LOADING)
            return await asyncio.sleep(0.05, "done")

    assert asyncio.run(work()) == "done"


def test_a_started_request_is_running_even_if_its_replica_is_not_known_yet():
    queue = make_queue(LOADING)

    async def count():
        async with queue.admit(ticket := Ticket()):
            before = queue.running, queue.queued
            queue.start(ticket)
            return before, (queue.running, queue.queued)

    assert asyncio.run(count()) == ((0, 1), (1, 0))


def flood_then(queue, models, limit=None):
    """The models of the requests that were given a slot, and of those that were refused."""
    passed, refused = [], []

    async def ask(model):
        try:
            async with queue.admit(Ticket(model, limit or math.inf)):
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


def test_a_flood_gives_up_places_in_a_full_queue_to_another_adapter():
    queue = make_queue(replace(READY, replicas=1, max_ongoing=2, max_queued=6))
    assert flood_then(queue, "a" * 9 + "bbbbb" + "a") == ("aa", "aaaaaba")
    assert (queue.running, queue.queued) == (0, 0)


@pytest.mark.parametrize(("has_queue", "refused"), [(True, ""), (False, "a")])
def test_an_adapters_cap_holds_its_own_requests_back(has_queue, refused):
    assert flood_then(make_queue(READY, queue=has_queue), "aaab", limit=2) == ("aab", refused)


def test_requests_get_slots_in_the_order_of_their_priorities():
    async def run():
        queue, order = make_queue(ModelState("ready", 1, 1, 9)), []

        async def ask(priority):
            async with queue.admit(ticket := Ticket(priority=priority)):
                queue.start(ticket)
                order.append(priority)
                await asyncio.sleep(0.01)

        await asyncio.gather(*map(ask, [3, 2, 0, -1, 2, 1]))
        return order

    assert asyncio.run(run()) == [3, -1, 0, 1, 2, 2]


def test_ingress_replicas_divide_the_slots_of_a_model_without_a_queue():
    async def run():
        state = ModelState("ready", 1, 4, 64)
        queue = RequestQueue("chat", BackendConfig(source="x", queue=False), state)
        queue.update(queue.config, state, ingress_replicas=2)
        async with queue.admit(Ticket()), queue.admit(Ticket()):
            with pytest.raises(Overloaded):
                async with queue.admit(Ticket()):
                    pass

    asyncio.run(run())
