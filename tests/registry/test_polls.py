"""When a change may be acknowledged."""

from app.deployments.polls import PollTracker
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
