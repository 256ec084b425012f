"""Calls a model by its name: with a place at its gate, and saying which weights are expected."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import TypeVar

from app.api.backends import Backend, OnStart, Registrar
from app.api.directory import Directory
from app.errors import InvalidRequest, ModelIdentityMismatch
from app.messages import Target

Result = TypeVar("Result")
Call = Callable[[Backend, Target, OnStart], Awaitable[Result]]

_RETRY_PAUSES_S = (0, 0.1, 0.5)  # after a replica turned out to have other weights than we believed


class Caller:
    def __init__(self, directory: Directory, backends: Mapping[str, Backend], registrar: Registrar) -> None:
        self.backends = backends
        self._directory, self._registrar = directory, registrar

    async def call(self, target: Target, kind: str, call: Call[Result]) -> Result:
        async with self.place(target.model, kind) as on_start:
            return await self.insist(target, call, on_start)

    @asynccontextmanager
    async def place(self, name: str, *kinds: str) -> AsyncIterator[OnStart]:
        directory = self._directory
        owner, adapters = directory.owner(name), directory.catalog.adapters
        if (actual := directory.config.models[owner].kind) not in kinds:
            raise InvalidRequest(
                f"Model '{name}' is of kind '{actual}'; this route needs kind '{kinds[0]}'.", "model"
            )
        shared = actual == "generator" and any(adapter.base == owner for adapter in adapters.values())
        cap = adapters[name].max_concurrent_requests if name in adapters else None
        async with directory.gates[owner].admit(name if shared else None, cap) as on_start:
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
                await self._registrar.look_up(target.model)
        # Replicas may differ for a while. The name and an adapter's content are still checked.
        return await call(backend, self._directory.expect(target, believe=False), on_start)
