"""The record of one request, and the most recent records. No record holds a prompt or an answer."""

import time
from collections import deque
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from itertools import islice, pairwise
from typing import Any

from app.registry.usage import Usage

MAX_RECENT = 1000
Summary = dict[str, Any]  # a finished record, as JSON


@dataclass
class RequestRecord:
    """Where a request went, how it ended, and what it spent its time on. Each stage fills in its part."""

    operation: str | None = None  # in the words of OpenTelemetry's GenAI conventions, such as `chat`
    route: list[str] = field(default_factory=list)  # the name that was asked for, and each that it led to
    label: str | None = None  # a router's
    model: str | None = None  # the last that was called
    version: int | None = None  # of a pushed adapter or router
    fingerprint: str | None = None
    usage: Usage = field(default_factory=Usage)
    finish_reasons: list[str] = field(default_factory=list)
    outcome: str | None = None  # `ok`, `cancelled` or an error's code
    retries: int = 0
    arrival: float = field(default_factory=time.time)
    # Each phase's name and start on the monotonic clock. It lasts until the next one starts.
    timeline: list[tuple[str, float]] = field(default_factory=lambda: [("receive", time.monotonic())])

    def pass_through(self, name: str) -> None:
        if name[:200] not in self.route:
            self.route.append(name[:200])

    def enter(self, phase: str, seconds_ago: float = 0) -> None:
        """Record that a phase began, and so that the one before it ended."""
        self.timeline.append((phase, max(self.timeline[-1][1], time.monotonic() - seconds_ago)))

    def milliseconds(self) -> dict[str, float]:
        """Return the time spent in each phase that has ended."""
        totals: dict[str, float] = {}
        for (phase, start), (_, end) in pairwise(self.timeline):
            totals[phase] = totals.get(phase, 0) + 1000 * (end - start)
        return {phase: round(total, 1) for phase, total in totals.items()}

    def summary(self) -> Summary:
        """Return the fields that have a value, once the request has ended."""
        tokens = {key: count for key, count in asdict(self.usage).items() if key != "requests"}
        fields = {
            "time": datetime.fromtimestamp(self.arrival, UTC).isoformat(timespec="milliseconds"),
            "outcome": self.outcome,
            "route": self.route or None,
            "label": self.label,
            "model": self.model,
            "version": self.version,
            "fingerprint": self.fingerprint,
            **(tokens if self.model else {}),
            "finish_reasons": self.finish_reasons or None,
            "retries": self.retries or None,
            "total_ms": round(1000 * (self.timeline[-1][1] - self.timeline[0][1]), 1),
            "ms": self.milliseconds() if self.route else None,
        }
        return {key: value for key, value in fields.items() if value is not None}


class RecentRequests:
    """Holds each caller's last requests to models, from all ingress replicas, in memory."""

    def __init__(self) -> None:
        self._all = deque[Summary](maxlen=MAX_RECENT)
        self._by_owner: dict[str, deque[Summary]] = {}

    async def add(self, records: list[tuple[str, Summary]]) -> None:
        """Add records, each with the id of its caller."""
        for owner, summary in records:
            self._all.append(summary)
            self._by_owner.setdefault(owner, deque(maxlen=MAX_RECENT // 5)).append(summary)

    async def newest(self, owner: str | None, name: str | None, limit: int) -> list[Summary]:
        """Return the records that ended last, of one owner or of all, whose id or route has `name`."""
        records = self._all if owner is None else self._by_owner.get(owner, deque())
        found = (each for each in reversed(records) if name in (None, each["id"], *each["route"]))
        return list(islice(found, limit))
