"""One generation at one model, from its place in the queue to its last delta."""

import itertools
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from typing import cast

from app.gateway.backend import Backend, OnStart
from app.gateway.caller import Caller
from app.gateway.directory import Directory
from app.gateway.retry import with_failover
from app.gateway.routing import Decision
from app.messages import Chat, Delta, GenerateRequest, Started, Target
from app.metrics import Meter, outcome_of


@dataclass(frozen=True)
class Generation:
    """A generation that has produced its first token."""

    request: GenerateRequest  # its target is the model that answers, which is never a router or an alias
    decision: Decision | None  # what sent the request there
    started: Started
    deltas: AsyncIterator[Delta]


class Run:
    def __init__(self, directory: Directory, caller: Caller, meter: Meter, request: GenerateRequest) -> None:
        self._caller, self._meter = caller, meter
        self._name = request.target.model
        self._owner = directory.owner(self._name)
        self._gate = directory.gates[self._owner]
        self._patience_s = directory.config.models[self._owner].max_queue_wait_s or None
        if isinstance(request.prompt, Chat):
            request = replace(request, prompt=directory.instructed(self._name, request.prompt))
        self._request = request
        self._arrived, self._outcome = time.monotonic(), "cancelled"

    @asynccontextmanager
    async def open(self, decision: Decision | None) -> AsyncIterator[Generation]:
        attempts = itertools.count()

        async def begin(backend: Backend, expected: Target, on_start: OnStart) -> Generation:
            asked = replace(self._request, target=expected, attempt=next(attempts))
            events = with_failover(
                backend, asked, self._patience_s, lambda: self._count("failovers"), self._gate.shortage
            )
            started = cast(Started, await anext(await stack.enter_async_context(aclosing(events))))
            on_start()
            rest = cast(AsyncIterator[Delta], events)
            first = await anext(rest)
            self._observe("time_to_first_token_seconds", time.monotonic() - self._arrived)
            self._count("prompt_tokens", started.prompt_tokens)
            self._count("cached_tokens", started.cached_tokens)
            return Generation(asked, decision, started, self._measured(first, rest))

        try:
            async with (
                self._caller.place(self._name, "generator", "remote") as on_start,
                AsyncExitStack() as stack,
            ):
                yield await self._caller.insist(self._request.target, begin, on_start)
        except Exception as error:
            self._outcome = outcome_of(error)
            raise
        finally:
            self._meter.add("requests", model=self._name, outcome=self._outcome)

    async def _measured(self, first: Delta, rest: AsyncIterator[Delta]) -> AsyncIterator[Delta]:
        began, later = time.monotonic(), 0
        try:
            self._count_tokens(first)
            yield first
            async for delta in rest:
                later += self._count_tokens(delta)
                yield delta
        except Exception as error:  # a stream's route turns it into an event, so `open` never sees it
            self._outcome = outcome_of(error)
            raise
        self._outcome = "ok"
        if later:
            self._observe("time_per_token_seconds", (time.monotonic() - began) / later)

    def _count_tokens(self, delta: Delta) -> int:
        totals = delta.totals
        generated = totals.generated if totals else len(delta.token_ids)
        self._count("generated_tokens", generated)
        self._count("cached_tokens", totals.cached if totals else delta.cached_tokens)
        if totals:
            self._count("prompt_tokens", totals.prompt)
        return generated

    def _count(self, family: str, amount: float = 1) -> None:
        self._meter.add(family, amount, model=self._owner)

    def _observe(self, family: str, seconds: float) -> None:
        self._meter.observe(family, seconds, model=self._owner)
