"""Calls a model by its name: with a place at its gate, and saying which weights are expected."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

from app.errors import InvalidRequest, ModelIdentityMismatch, ModelUnavailable, ReplicaLost
from app.gateway.backend import Backend, OnStart, Registrar
from app.gateway.directory import Directory
from app.messages import Target
from app.metrics import Meter, outcome_of

Result = TypeVar("Result")
Call = Callable[[Backend, Target, OnStart], Awaitable[Result]]

_RETRY_PAUSES_S = (0, 0.1, 0.5)  # after a replica turned out to have other weights than we believed


class Caller:
    def __init__(
        self, directory: Directory, backends: Mapping[str, Backend], registrar: Registrar, meter: Meter
    ) -> None:
        self.backends = backends
        self._directory, self._registrar, self._meter = directory, registrar, meter

    async def call(self, target: Target, kind: str, call: Call[Result]) -> Result:
        """It is sent once more if its replica is lost."""
        with self.counted(target.model):
            try:
                async with self.place(target.model, kind) as on_start:
                    return await self.insist(target, call, on_start)
            except ReplicaLost:
                self._meter.add("failovers", model=self._directory.owner(target.model))
            async with self.place(target.model, kind) as on_start:
                return await self.insist(target, call, on_start)

    @contextmanager
    def counted(self, name: str) -> Iterator[None]:
        outcome = "cancelled"
        try:
            yield
            outcome = "ok"
        except Exception as error:
            outcome = outcome_of(error)
            raise
        finally:
            self._meter.add("requests", model=name, outcome=outcome)

    @asynccontextmanager
    async def place(self, name: str, *kinds: str) -> AsyncIterator[OnStart]:
        directory, arrived = self._directory, time.monotonic()
        owner, adapters = directory.owner(name), directory.catalog.adapters
        if (actual := directory.config.models[owner].kind) not in kinds:
            raise InvalidRequest(
                f"Model '{name}' is of kind '{actual}'; this route needs kind '{kinds[0]}'.", "model"
            )
        if directory.draining:
            raise ModelUnavailable("The server is stopping.")
        shared = actual == "generator" and any(adapter.base == owner for adapter in adapters.values())
        cap = adapters[name].max_concurrent_requests if name in adapters else None
        async with directory.gates[owner].admit(name if shared else None, cap) as stop_the_clock:

            def on_start() -> None:
                stop_the_clock()
                self._meter.observe("queue_wait_seconds", time.monotonic() - arrived, model=owner)

            yield on_start

    async def insist(self, target: Target, call: Call[Result], on_start: OnStart) -> Result:
        """Call a replica with what we believe of `target`. If that was wrong, believe anew and call again."""
        backend = self.backends[self._directory.owner(target.model)]
        for pause in _RETRY_PAUSES_S[:1] if target.fingerprint else _RETRY_PAUSES_S:
            try:
                return await call(backend, self._directory.expect(target), on_start)
            except ModelIdentityMismatch:
                backend.reconnect()
                await asyncio.sleep(pause)
                # A client's pin is no reason to read an adapter's files again.
                await (
                    self._registrar.refresh() if target.fingerprint else self._registrar.look_up(target.model)
                )
        # Replicas may differ for a while. The name and an adapter's content are still checked.
        return await call(backend, self._directory.expect(target, believe=False), on_start)
