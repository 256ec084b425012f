"""Brings a version into service: it is loaded on a replica first, and the old one serves until then."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from app.errors import InvalidRequest, LoadError, ModelIdentityMismatch, ModelUnavailable, RoundhouseError
from app.gateway.gateway import Gateway
from app.messages import AdapterFiles, DetokenizeRequest, Target, TrialLoadRequest
from app.registry.catalog import ORIGINAL, History, Version
from app.registry.changes import AddVersion, SetVersion
from app.registry.histories import number_of
from app.registry.uploads import without_folder
from app.sources.pushed import Kind

_POLL_S = 0.2


class Rollout:
    """The changes to the versions of one adapter or router."""

    def __init__(self, gateway: Gateway, name: str) -> None:
        self._gateway, self._view, self._registry = gateway, gateway.view, gateway.registry
        self._name = name

    async def try_adapter(self, files: AdapterFiles | None) -> None:
        """Have a replica load an adapter that is not in the catalog yet, by sending it an empty request."""
        assert files
        await self._gateway.trial_load(files.base, DetokenizeRequest(Target(self._name, adapter=files), []))

    async def push_adapter(
        self,
        upload: str,
        parts: list[str],
        base: str,
        promote: bool,
        system_prompt: str | None,
        limit: int | None,
        ignore_base_mismatch: bool,
    ) -> int:
        """Add an upload as a version, and return its number. `limit` is its `max_concurrent_requests`."""
        async with self._stored("adapter", upload, parts) as (version, folder):
            await self.try_adapter(
                AdapterFiles(base, folder, None, version.digest, True, ignore_base_mismatch)
            )
            version = replace(
                version,
                system_prompt=system_prompt,
                max_concurrent_requests=limit,
                ignore_base_mismatch=ignore_base_mismatch,
            )
            return await self._add(AddVersion(self._name, base, version, promote))

    async def push_router(self, upload: str, parts: list[str], promote: bool) -> int:
        name = self._name
        async with self._stored("router", upload, parts) as (version, folder):
            info = await self._gateway.trial_load(name, TrialLoadRequest(Target(name), folder))
            version = replace(version, fingerprint=info.fingerprint, labels=info.labels)
            async with self._swapping():
                return await self._add(AddVersion(name, None, version, promote))

    async def set_version(self, change: SetVersion) -> None:
        """Make a version current. This takes no slot, so it works in a flood."""
        await self._registry.look_up(f"{self._name}@{ORIGINAL}")  # its folder may be gone by now
        async with self._swapping():
            await self._registry.change(change)

    async def _add(self, change: AddVersion) -> int:
        await self._registry.change(change)
        history = self._view.catalog.histories.get(self._name)
        if history is None or (number := number_of(history, change.version)) is None:
            raise InvalidRequest(f"The version of '{self._name}' was removed again by another request.")
        return number

    @asynccontextmanager
    async def _stored(self, kind: Kind, upload: str, parts: list[str]) -> AsyncIterator[tuple[Version, str]]:
        """Unpack an upload into its folder, which is deleted after the block unless a version has it."""
        version = await self._registry.storage.uploads.unpack(kind, upload, parts)
        folder = await self._registry.hold_version(upload, version)
        try:
            yield version, folder
        except (LoadError, ModelIdentityMismatch) as error:
            raise InvalidRequest(without_folder(error.message, version.digest), "files") from None
        finally:
            with suppress(RoundhouseError):
                await self._registry.release_version(version.digest)

    @asynccontextmanager
    async def _swapping(self) -> AsyncIterator[None]:
        """Wait until a router has the version that the block sets, and undo that if it fails to load."""
        name, view = self._name, self._view
        before, loads = (
            view.catalog.histories.get(name) or History(None, ORIGINAL),
            view.catalog.loads.get(name),
        )
        yield
        if name not in view.config.routers or view.catalog.loads.get(name) == loads:
            return
        while view.states[name].phase == "loading" and view.states[name].replicas:
            await asyncio.sleep(_POLL_S)
            await self._registry.refresh()
        if error := view.states[name].error:
            await self._registry.change(SetVersion(name, before.current, tuple(before.previous)))
            raise ModelUnavailable(f"'{name}' keeps its version, because the other failed to load: {error}")
