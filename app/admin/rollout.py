"""Brings a version into service: it is loaded on a replica first, and the old one serves until then."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from app.admin.service import Reply
from app.admin.versions import Versions
from app.config import INGRESS, REGISTRY
from app.errors import InvalidRequest, LoadError, ModelIdentityMismatch, RoundhouseError
from app.messages import LoadAdapterRequest, Target, TrialLoadRequest
from app.registry.catalog import ORIGINAL, AdapterEntry, Version
from app.registry.changes import AddVersion, IgnoreBaseMismatch, RegisterAdapter, SetVersion
from app.registry.histories import number_of
from app.registry.references import references
from app.registry.uploads import without_folder
from app.sources.pushed import Kind


class Rollout(Versions):
    """Adds versions of adapters and routers, and switches between them."""

    def check_name_is_free(self, name: str) -> None:
        """Raise if something other than an adapter has this name."""
        if name in {INGRESS, REGISTRY, *self._view.config.models, *self._view.catalog.aliases}:
            raise InvalidRequest(f"The name '{name}' is taken.", "name")

    def new_adapter(
        self, name: str, base_model: str | None, ignore_base_mismatch: bool, settings: dict[str, Any]
    ) -> AdapterEntry:
        """Return the entry of an adapter's next version, without files. What is not given stays as it is."""
        catalog, config = self._view.catalog, self._view.config
        usual = list(config.generators or config.adapter_hosts)
        base = base_model or catalog.base_of(name) or (usual[0] if len(usual) == 1 else "")
        if base not in config.adapter_hosts:
            raise InvalidRequest(f"'base_model' must be one of: {list(config.adapter_hosts)}.", "base_model")
        if settings.get("system_prompt") and base not in config.generators:
            raise InvalidRequest(
                f"'{base}' is no generator, so it takes no 'system_prompt'.", "system_prompt"
            )
        current = catalog.adapter(name)
        kept = {key: getattr(current, key, None) for key in ("system_prompt", "max_concurrent_requests")}
        return AdapterEntry(base, "", "route", ignore_base_mismatch=ignore_base_mismatch, **(kept | settings))

    async def load_adapter(self, name: str, adapter: AdapterEntry, source: str, may_replace: bool) -> Reply:
        """Serve a `new_adapter` from a path or the hub."""
        adapter = await self._registry.inspect(replace(adapter, source=source))
        try:
            await self._try_adapter(name, adapter)
        except (LoadError, ModelIdentityMismatch) as error:
            raise InvalidRequest(error.message, "lora_path") from None
        await self._registry.change(RegisterAdapter(name, adapter, may_replace))
        fingerprint = self._view.fingerprint(name)
        return self._changed({"lora_name": name, "base_model": adapter.base, "fingerprint": fingerprint})

    async def push_adapter(
        self, name: str, adapter: AdapterEntry, upload: str, parts: list[str], promote: bool
    ) -> Reply:
        """Add a `new_adapter` as a version, with the files of an upload."""
        replaced = self._history(name).current
        async with self._stored("adapter", upload, parts) as (version, folder):
            await self._try_adapter(
                name, replace(adapter, source=folder, origin="push", digest=version.digest)
            )
            version = replace(
                version,
                system_prompt=adapter.system_prompt,
                max_concurrent_requests=adapter.max_concurrent_requests,
                ignore_base_mismatch=adapter.ignore_base_mismatch,
            )
            number = await self._add(AddVersion(name, adapter.base, version, promote))
        state = self._view.states[adapter.base].adapters.get(version.digest)
        note = state.note if state and state.phase == "loaded" else None  # a failure is from an earlier push
        reply = self._entry(name) | {"version": number}
        return self._changed(reply, note, self._still_served(name, replaced))

    async def push_router(self, name: str, upload: str, parts: list[str], promote: bool) -> Reply:
        if classifier := self._view.config.routers[name].classifier:
            raise InvalidRequest(f"'{name}' asks '{classifier}', so push a version of that instead.", "name")
        async with self._stored("router", upload, parts) as (version, folder):
            info = await self._gateway.trial_load(name, TrialLoadRequest(Target(name), folder))
            version = replace(version, fingerprint=info.fingerprint, labels=info.labels)
            number = await self._add(AddVersion(name, None, version, promote))
        return self._changed(self._entry(name) | {"version": number})

    async def set_version(self, change: SetVersion, ignore_base_mismatch: bool = False) -> Reply:
        """Make a version current. This needs no slot of the model, so it works while that is overloaded."""
        name, replaced = change.name, self._history(change.name).current
        if ignore_base_mismatch and change.number is not None:
            await self._registry.change(IgnoreBaseMismatch(name, change.number, etag=change.etag))
        await self._registry.look_up(f"{name}@{ORIGINAL}")  # the original's folder may be gone by now
        await self._registry.change(change)
        return self._changed(self._entry(name), self._still_served(name, replaced))

    async def _try_adapter(self, name: str, adapter: AdapterEntry) -> None:
        """Have a replica load an adapter that is not in the catalog yet."""
        assert adapter.files
        routers = [
            router for router, config in self._view.config.routers.items() if config.classifier == name
        ]
        labels = tuple(
            label for routing in map(self._view.routing, routers) if routing for label in routing.routes
        )
        request = LoadAdapterRequest(Target(name, adapter=adapter.files), labels)
        await self._gateway.trial_load(adapter.base, request)

    async def _add(self, change: AddVersion) -> int:
        """Add a version to the catalog, and return its number."""
        await self._registry.change(change)
        if (number := number_of(self._history(change.name), change.version)) is None:
            raise InvalidRequest(f"The version of '{change.name}' was removed again by another request.")
        return number

    def _still_served(self, name: str, replaced: int | None) -> str | None:
        """Return a warning if a version is no longer current, and something names it by its number."""
        found = references(self._view.config, self._view.catalog)[f"{name}@{replaced}"]
        if not found or replaced == self._history(name).current:
            return None
        listed = ", ".join(f"the {each.kind} '{each.name}'" for each in found)
        return f"Version {replaced} of '{name}' is still served through {listed}."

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
