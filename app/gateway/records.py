"""Collects usage and routers' decisions in memory, so that no request waits for the database."""

import asyncio
import time
import uuid
from collections import deque
from dataclasses import replace

from app.gateway.routing import RouteDecision
from app.messages import ClassifyRequest
from app.registry.decisions import LoggedDecision
from app.registry.keys import Caller
from app.registry.request_record import MAX_RECENT, Summary
from app.registry.state import RegistryClient
from app.registry.usage import Usage, UsageKey
from app.registry.view import RegistryView

_MAX_UNSAVED_DECISIONS = 4096  # while the registry is away, the oldest are dropped
MAX_LOGGED_CHARACTERS = 4000  # more than a router's longest input holds


class RecordBuffer:
    """One ingress replica's usage and decisions that are not saved yet. Saving is idempotent."""

    def __init__(self, registry: RegistryClient, view: RegistryView) -> None:
        self._view = view
        self._registry, self._id = registry, uuid.uuid4().hex
        self._totals: dict[UsageKey, Usage] = {}
        self._unsaved: dict[UsageKey, Usage] = {}
        self._decisions = deque[LoggedDecision](maxlen=_MAX_UNSAVED_DECISIONS)
        self._requests = deque[tuple[str, Summary]](maxlen=MAX_RECENT)
        self._saving = asyncio.Lock()

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved or self._decisions)

    @property
    def unsaved_usage(self) -> dict[UsageKey, Usage]:
        return dict(self._unsaved)

    def add_usage(self, caller: Caller, model: str, usage: Usage) -> None:
        key = time.strftime("%Y-%m-%d", time.gmtime()), caller.name, model, self._id
        self._totals[key] = self._unsaved[key] = self._totals.get(key, Usage()) + usage

    def add_request(self, caller: Caller, summary: Summary) -> None:
        self._requests.append((caller.id, summary))

    def add_decision(
        self, caller: Caller, request: ClassifyRequest, text: str, decision: RouteDecision
    ) -> RouteDecision:
        """Log the decision for one of a request's texts, and return it with its id."""
        logged = LoggedDecision(
            id=f"dec_{uuid.uuid4().hex}",
            owner=caller.id,
            router=request.target.model,
            created=int(time.time()),
            text=text[:MAX_LOGGED_CHARACTERS],
            history=request.history[-MAX_LOGGED_CHARACTERS:],
            features=request.features,
            label=decision.label or "",
            confidence=decision.confidence,
            model=decision.route.model if decision.route else None,
            fell_back=not decision.confident,
        )
        self._decisions.append(logged)
        return replace(decision, id=logged.id)

    async def save(self) -> None:
        """Send the records to the registry. If that fails, they are kept for the next time."""
        async with self._saving:
            if requests := list(self._requests):
                self._requests.clear()  # the log has them too, so they are sent only once
                await self._registry.storage.requests.add(requests)
            if totals := self.unsaved_usage:
                await self._registry.storage.usage.save(totals)
                self._unsaved = {key: now for key, now in self._unsaved.items() if now != totals.get(key)}
            if decisions := list(self._decisions):
                await self._registry.storage.decisions.save(decisions, self._view.config.decision_log_rows)
                saved = {decision.id for decision in decisions}
                while self._decisions and self._decisions[0].id in saved:
                    self._decisions.popleft()
