"""The registry for a gateway that has no Ray, as in a `LocalClient`."""

import asyncio
from pathlib import Path

from app.config import Config
from app.config.spec import Body
from app.errors import InvalidRequest
from app.registry.catalog import AdapterEntry, Version
from app.registry.changes import Change, SetModel
from app.registry.models import ConfiguredModels
from app.registry.state import ModelPlan, RegistrySnapshot
from app.registry.storage import Storage, StorageClient
from app.registry.store import CatalogStore

_FIXED_MODELS = "Only a server can add, change or remove a model."


class LocalRegistry:
    """Holds the catalog and storage in this process. A subclass adds the rest of `RegistryClient`."""

    def __init__(self, config: Config, state_dir: Path) -> None:
        self.catalog_store = CatalogStore(ConfiguredModels(config), state_dir)
        self.stores = Storage(config, state_dir)
        self.storage = StorageClient(self.stores.call)

    def snapshot(self) -> RegistrySnapshot:
        return RegistrySnapshot({}, self.catalog_store.catalog, has_batches=self.stores.batches.has_work)

    async def refresh(self) -> None:
        """Give the gateway a new `snapshot`."""

    async def look_up(self, name: str) -> None:
        await asyncio.to_thread(self.catalog_store.look_up, name)
        await self.refresh()

    async def inspect(self, adapter: AdapterEntry) -> AdapterEntry:
        return await asyncio.to_thread(self.catalog_store.inspect, adapter)

    async def plan_model(self, name: str, body: Body, etag: str | None) -> ModelPlan:
        raise InvalidRequest(_FIXED_MODELS)

    async def change(self, change: Change) -> None:
        if isinstance(change, SetModel):
            raise InvalidRequest(_FIXED_MODELS)
        await asyncio.to_thread(self.catalog_store.apply, change)
        await self.refresh()

    async def hold_version(self, upload: str, version: Version) -> str:
        return await asyncio.to_thread(self.catalog_store.versions.hold, upload, version)

    async def release_version(self, digest: str) -> None:
        await asyncio.to_thread(self.catalog_store.versions.release, digest)

    async def wake_batches(self) -> None:
        await self.refresh()
