"""How slots are shared among keys, and between live requests and batches."""

import random

import pytest

from app.gateway import dispatch
from app.gateway.dispatch import Dispatcher, Ticket


@pytest.fixture
def dispatcher(monkeypatch):
    monkeypatch.setattr(dispatch, "PAUSE_AFTER_S", 0)
    monkeypatch.setattr(dispatch, "_LIVE_MEMORY_S", 0)
    (dispatcher := Dispatcher()).update(8, 1, 0)
    return dispatcher


def add(dispatcher, count, started=True, **fields):
    tickets = [Ticket(**fields) for _ in range(count)]
    for ticket in tickets:
        dispatcher.add(ticket)
        if started:
            dispatcher.mark_started(ticket)
    return tickets


def dispatched(tickets):
    return [ticket for ticket in tickets if ticket.dispatched.is_set()]


def pauses(dispatcher, tickets):
    return sum(map(dispatcher.pause_if_needed, dispatched(tickets)))


def test_a_lone_key_has_every_slot_and_gives_up_just_as_many_as_another_needs(dispatcher):
    flood = add(dispatcher, 50, key="a")
    assert (len(dispatched(flood)), pauses(dispatcher, flood)) == (8, 0)
    few = add(dispatcher, 2, started=False, key="b")
    assert (len(dispatched(few)), pauses(dispatcher, flood)) == (2, 2)
    more = add(dispatcher, 20, started=False, key="b")
    assert (len(dispatched(few + more)), pauses(dispatcher, flood), pauses(dispatcher, few + more)) == (
        4,
        2,
        0,
    )
    for ticket in few + more:
        dispatcher.remove(ticket)
    assert dispatched(flood) == flood[:8]  # those that were paused go first


def test_nothing_is_paused_for_a_request_that_has_just_come(dispatcher, monkeypatch):
    monkeypatch.setattr(dispatch, "PAUSE_AFTER_S", 3600)
    flood = add(dispatcher, 50, key="a")
    add(dispatcher, 1, started=False, key="b")
    assert pauses(dispatcher, flood) == 0


def test_within_a_key_another_adapter_is_next(dispatcher):
    flood, other = add(dispatcher, 50, key="a", model="x"), add(dispatcher, 1, key="a", model="y")
    dispatcher.remove(flood[0])
    assert dispatched(other) == other


def test_a_batch_leaves_a_slot_free_and_shrinks_as_live_requests_come(dispatcher):
    lines = add(dispatcher, 50, is_batch=True)
    assert len(dispatched(lines)) == 7
    live = add(dispatcher, 1)
    assert (pauses(dispatcher, lines), len(dispatched(lines))) == (5, 2)
    live += add(dispatcher, 7)
    assert (pauses(dispatcher, lines), dispatched(live)) == (2, live)
    for ticket in live:
        dispatcher.remove(ticket)
    assert dispatched(lines) == lines[:7]
    dispatcher.update(16, 2, live_elsewhere=16)
    assert pauses(dispatcher, lines) == 7


@pytest.mark.parametrize("seed", range(20))
def test_every_request_is_dispatched_in_the_end(dispatcher, seed):
    rng, open_tickets = random.Random(seed), []
    dispatcher.update(rng.randint(1, 8), rng.randint(1, 3), 0)
    limits = {"x": 1, "y": 100}
    for step in range(100_000):
        if step < 300 and rng.random() < 0.6:
            model, key = rng.choice("xy"), rng.choice("abc") if seed % 2 else None
            ticket = Ticket(model, limits[model], rng.choice([0, 0, 3]), key, is_batch=rng.random() < 0.3)
            dispatcher.add(ticket)
            open_tickets.append(ticket)
        elif open_tickets:
            ticket = rng.choice(dispatched(open_tickets))  # which raises if all are held
            if not dispatcher.pause_if_needed(ticket):
                dispatcher.remove(ticket)
                open_tickets.remove(ticket)
        elif step >= 300:
            break
        assert sum(each.model == "x" and not each.is_batch for each in dispatched(open_tickets)) <= 1
    assert (open_tickets, dispatcher.live_dispatched) == ([], 0)
