"""What the controller knows of the ingress replicas, from their polls."""

import time
from dataclasses import dataclass

from app.registry.keys import STALE_AFTER_S
from app.registry.state import IngressReport


@dataclass(frozen=True)
class IngressPoll:
    """The latest poll of one ingress replica."""

    report: IngressReport
    time: float


class PollTracker:
    """Keeps each ingress replica's latest poll. One counts as recent for `timeout_s`."""

    def __init__(self, timeout_s: float) -> None:
        self.running: set[str] | None = None  # according to Serve, once it has answered
        self._timeout_s = timeout_s
        self._polls: dict[str, IngressPoll] = {}

    def add(self, ingress: str, report: IngressReport) -> None:
        self._polls[ingress] = IngressPoll(report, time.monotonic())
        self._polls = self._since(STALE_AFTER_S)

    def forget(self, ingress: str) -> None:
        self._polls.pop(ingress, None)

    def recent(self) -> dict[str, IngressPoll]:
        return self._since(self._timeout_s)

    def peers_of(self, caller: str) -> dict[str, IngressReport]:
        """Return the reports of the other ingress replicas that take requests."""
        others = (self.running or set()) - {caller}
        return {key: poll.report for key, poll in self.recent().items() if key in others}

    def others_have(self, version: str, caller: str) -> bool:
        """Return whether every ingress replica but the caller is known to have a version of the catalog.

        A running replica may not have polled, because this registry has just started or has been replaced.
        """
        return self.running is not None and not self._count_without(version, caller, self.recent())

    def may_use(self, deployment: str) -> bool:
        """Return whether an ingress replica sends requests to a deployment, or has yet to report."""
        polls = self.recent()
        is_unknown = self.running is None or bool(self.running - polls.keys())
        return is_unknown or any(deployment in poll.report.deployments for poll in polls.values())

    def count_unconfirmed(self, version: str, caller: str) -> int:
        """Count the other ingress replicas that may lack a version, and may still accept teams' keys.

        That includes one that is cut off, even once Serve has given it up, as clients may still reach it.
        """
        return self._count_without(version, caller, self._since(STALE_AFTER_S))

    def _count_without(self, version: str, caller: str, polls: dict[str, IngressPoll]) -> int:
        versions = dict.fromkeys(self.running or ()) | {key: p.report.version for key, p in polls.items()}
        return sum(theirs != version for key, theirs in versions.items() if key != caller)

    def _since(self, seconds_ago: float) -> dict[str, IngressPoll]:
        oldest = time.monotonic() - seconds_ago
        return {key: poll for key, poll in self._polls.items() if poll.time > oldest}
