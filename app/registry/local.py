"""The registry for a gateway that has no Ray, as in a `LocalClient`."""

import asyncio
from pathlib import Path

from app.config import Config
from app.registry.catalog import AdapterEntry, Version
from app.registry.changes import Change
from app.registry.state import RegistrySnapshot
from app.registry.storage import Storage, StorageClient
from app.registry.store import CatalogStore


class LocalRegistry:
    """Holds the catalog and storage in this process. A subclass adds the rest of `RegistryClient`."""

    def __init__(self, config: Config, state_dir: Path) -> None:
        self.catalog_store, self.stores = CatalogStore(config, state_dir, {}), Storage(config, state_dir)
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

    async def change(self, change: Change) -> None:
        await asyncio.to_thread(self.catalog_store.apply, change)
        await self.refresh()

    async def hold_version(self, upload: str, version: Version) -> str:
        return await asyncio.to_thread(self.catalog_store.versions.hold, upload, version)

    async def release_version(self, digest: str) -> None:
        await asyncio.to_thread(self.catalog_store.versions.release, digest)

    async def wake_batches(self) -> None:
        await self.refresh()
