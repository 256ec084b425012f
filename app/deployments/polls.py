"""What the registry knows of the ingress replicas, from their polls."""

import time
from dataclasses import dataclass

from app.registry.state import IngressReport


@dataclass(frozen=True)
class IngressPoll:
    """The latest poll of one ingress replica."""

    report: IngressReport
    time: float


class PollTracker:
    """Keeps each ingress replica's latest poll for `timeout_s`."""

    def __init__(self, timeout_s: float) -> None:
        self.running: set[str] | None = None  # according to Serve, once it has answered
        self._timeout_s = timeout_s
        self._polls: dict[str, IngressPoll] = {}

    def add(self, ingress: str, report: IngressReport) -> None:
        self._polls[ingress] = IngressPoll(report, time.monotonic())

    def recent(self) -> dict[str, IngressPoll]:
        oldest = time.monotonic() - self._timeout_s
        self._polls = {key: poll for key, poll in self._polls.items() if poll.time > oldest}
        return self._polls

    def peers_of(self, caller: str) -> dict[str, IngressReport]:
        """Return the reports of the other ingress replicas that take requests."""
        others = (self.running or set()) - {caller}
        return {key: poll.report for key, poll in self.recent().items() if key in others}

    def others_have(self, version: str, caller: str) -> bool:
        """Return whether every ingress replica but the caller is known to have a version of the catalog.

        A running replica may not have polled, because this registry has just started or has been replaced.
        """
        if self.running is None:
            return False
        versions = dict.fromkeys(self.running) | {key: p.report.version for key, p in self.recent().items()}
        return all(theirs == version for key, theirs in versions.items() if key != caller)
