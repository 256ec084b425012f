"""When a change may be acknowledged."""

from app.controller.polls import PollTracker
from app.registry.keys import STALE_AFTER_S
from app.registry.state import IngressReport


def test_a_new_registry_waits_for_an_ingress_that_has_not_polled_it():
    polls = PollTracker(timeout_s=60)
    polls.add("caller", IngressReport("old"))
    assert not polls.others_have("new", "caller")
    polls.running = {"caller", "other"}
    assert not polls.others_have("new", "caller")
    polls.add("other", IngressReport("old"))
    assert not polls.others_have("new", "caller")
    polls.add("other", IngressReport("new"))
    assert polls.others_have("new", "caller")


def test_a_draining_ingress_is_waited_for_only_while_it_polls():
    for timeout_s, is_forgotten in ((60, False), (0, True)):
        polls = PollTracker(timeout_s)
        polls.running = {"caller"}
        polls.add("draining", IngressReport("old"))
        assert polls.others_have("new", "caller") == is_forgotten


def test_an_ingress_that_serve_has_given_up_is_unconfirmed_until_it_signs_off_or_is_stale(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("app.controller.polls.time.monotonic", lambda: now[0])
    polls = PollTracker(timeout_s=5)
    polls.running = {"caller"}
    for ingress in ("caller", "cut off", "ended"):
        polls.add(ingress, IngressReport("old"))
    now[0] = STALE_AFTER_S - 1
    assert polls.others_have("new", "caller")  # so a change does not wait for them
    assert [polls.count_unconfirmed(version, "caller") for version in ("old", "new")] == [0, 2]
    polls.forget("ended")
    assert polls.count_unconfirmed("new", "caller") == 1
    now[0] += 2
    assert polls.count_unconfirmed("new", "caller") == 0
