"""How slots are shared among keys, adapters and ingress replicas, and between live and offline requests."""

import asyncio
import math
import random

import pytest

from app.config import BackendConfig
from app.gateway import queue as queue_module
from app.gateway.queue import RequestQueue, Ticket
from app.registry.state import ModelState


class Clients:
    """Drives a queue's requests one step at a time. Each starts as soon as it has a slot."""

    def __init__(self, runner):
        self.queue = RequestQueue("chat", BackendConfig(source="x"), ModelState("ready", 1, 8, math.inf))
        self.tasks, self._runner, self._pauses = {}, runner, {}

    def resize(self, slots, ingress_replicas=1, live_elsewhere=0, places=math.inf):
        state = ModelState("ready", 1, slots, places)
        self.queue.update(self.queue.config, state, ingress_replicas, live_elsewhere)
        self._settle()

    def add(self, count, **fields):
        tickets = [Ticket(**fields) for _ in range(count)]
        for ticket in tickets:
            self._pauses[ticket] = asyncio.Queue()
            self.tasks[ticket] = self._runner.get_loop().create_task(self._ask(ticket))
        self._settle()
        return tickets

    def remove(self, *tickets):
        for ticket in tickets:
            self.tasks.pop(ticket).cancel()
        self._settle()

    def pauses(self, tickets):
        """Pause those that should, as each would at its next token, and count them."""
        count = 0
        for ticket in tickets:
            if self.queue.should_pause(ticket):
                count += 1
                self._pauses[ticket].put_nowait(None)
                self._settle()
        return count

    async def _ask(self, ticket):
        async with self.queue.admit(ticket):
            while True:
                self.queue.start(ticket)
                await self._pauses[ticket].get()
                self.queue.release(ticket)
                await self.queue.acquire(ticket)

    def _settle(self):
        loop = self._runner.get_loop()
        loop.run_until_complete(asyncio.sleep(0))
        loop.run_until_complete(asyncio.sleep(0))


@pytest.fixture
def clients(monkeypatch):
    monkeypatch.setattr(queue_module, "PAUSE_AFTER_S", 0)
    monkeypatch.setattr(queue_module, "LIVE_MEMORY_S", 0)
    with asyncio.Runner() as runner:
        yield Clients(runner)


def running(tickets):
    return [ticket for ticket in tickets if ticket.has_slot.is_set()]


def test_a_lone_key_has_every_slot_and_gives_up_just_as_many_as_another_needs(clients):
    flood = clients.add(50, key="a")
    assert (len(running(flood)), clients.pauses(flood)) == (8, 0)
    few = clients.add(2, key="b")
    assert (clients.pauses(flood), running(few)) == (2, few)
    more = clients.add(20, key="b")
    assert (clients.pauses(flood), clients.pauses(few + more), len(running(few + more))) == (2, 0, 4)
    clients.remove(*few, *more)
    assert running(flood) == flood[:8]  # those that were paused go first


def test_nothing_is_paused_for_a_request_that_has_just_come(clients, monkeypatch):
    monkeypatch.setattr(queue_module, "PAUSE_AFTER_S", 3600)
    flood = clients.add(50, key="a")
    clients.add(1, key="b")
    assert clients.pauses(flood) == 0


def test_nothing_is_paused_for_a_request_that_its_adapters_cap_holds_back(clients):
    clients.add(5, key="b", model="capped", limit=1)
    assert clients.pauses(clients.add(50, key="a")) == 0


def test_a_key_gets_a_slot_when_the_shares_do_not_divide(clients):
    clients.resize(4)
    earlier = clients.add(2, key="a") + clients.add(2, key="b")
    late = clients.add(1, key="c")
    assert (clients.pauses(earlier), running(late)) == (1, late)


@pytest.mark.parametrize("places", [0, 4])
def test_a_key_gets_a_slot_although_another_has_filled_the_queue(clients, places):
    clients.resize(8, places=places)
    flood, late = clients.add(8 + places, key="a"), clients.add(1, key="b")
    assert (clients.pauses(flood), running(late)) == (1, late)
    refused = [each for each in flood if clients.tasks[each].done() and clients.tasks[each].exception()]
    assert refused == flood[8:][-1:]


@pytest.mark.parametrize("key", [None, "a"])
def test_within_a_key_another_adapter_is_next(clients, key):
    flood, other = clients.add(50, key=key, model="x"), clients.add(1, key=key, model="y")
    clients.remove(flood[0])
    assert running(other) == other


def test_an_ingress_replica_borrows_idle_slots_and_returns_them(clients):
    clients.resize(8, ingress_replicas=2)
    flood = clients.add(50, key="a")
    assert len(running(flood)) == 8
    for elsewhere, left in [(1, 7), (50, 4), (0, 8)]:
        clients.resize(8, 2, elsewhere)
        clients.pauses(flood)
        assert len(running(flood)) == left


def test_a_request_that_has_released_its_slot_is_still_running_and_is_never_paused(clients):
    slow_reader, *others = clients.add(9, key="a")
    clients.queue.release(slow_reader)
    clients.add(1, key="b")
    assert (running(others), clients.queue.running, clients.pauses([slow_reader])) == (others, 9, 0)


def test_offline_requests_leave_a_slot_free_and_shrink_as_live_requests_come(clients):
    offline = clients.add(50, is_offline=True)
    assert len(running(offline)) == 7
    live = clients.add(1)
    assert (running(live), clients.pauses(offline), len(running(offline))) == (live, 5, 2)
    live += clients.add(7)
    assert (clients.pauses(offline), running(live)) == (2, live)
    clients.remove(*live)
    assert running(offline) == offline[:7]
    clients.resize(16, 2, live_elsewhere=16)
    assert clients.pauses(offline) == 7


def test_demand_is_every_request_that_more_replicas_could_run(clients):
    clients.add(50, is_offline=True)
    assert clients.queue.demand() == 7
    clients.add(30, key="a")
    clients.add(20, key="a", model="adapter")
    clients.add(20, key="b", model="capped", limit=3)
    assert clients.queue.demand() == 7 + 30 + 20 + 3


@pytest.mark.parametrize("seed", range(20))
def test_every_request_runs_in_the_end_and_no_slot_is_idle_meanwhile(clients, seed):
    rng, limits = random.Random(seed), {"x": 1, "y": 100}
    clients.resize(slots := rng.randint(1, 8), rng.randint(1, 3))
    for step in range(100_000):
        if step < 300 and rng.random() < 0.6:
            model, key = rng.choice("xy"), rng.choice("abc") if seed % 2 else None
            fields = {"priority": rng.choice([0, 0, 3]), "is_offline": rng.random() < 0.3}
            clients.add(1, model=model, limit=limits[model], key=key, **fields)
        elif clients.tasks:
            ticket = rng.choice(running(clients.tasks))  # which raises if all are waiting
            if not clients.pauses([ticket]):
                clients.remove(ticket)
        elif step >= 300:
            break
        held, live = running(clients.tasks), [each for each in clients.tasks if not each.is_offline]
        assert sum(each.model == "x" for each in running(live)) <= 1
        if any(each.model == "y" and each not in held for each in live):
            assert len(held) == slots
    assert (clients.tasks, clients.queue.running, clients.queue.demand()) == ({}, 0, 0)
