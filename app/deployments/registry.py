"""The registry deployment, whose only replica runs the controller and starts storage."""

import asyncio
from contextvars import Context
from typing import Any

from ray import serve

from app.controller.controller import Controller
from app.deployments.cluster import RayCluster
from app.deployments.ray_patches import confine_to_loopback
from app.deployments.state_dir import RegistryFolder
from app.errors import as_value
from app.registry.models import ConfiguredModels


class RegistryReplica:
    """The registry's only replica."""

    async def __init__(self, configured: ConfiguredModels, origin: str) -> None:  # type: ignore[misc]  # Serve awaits it
        confine_to_loopback()
        folder = RegistryFolder(configured.config, origin, serve.get_replica_context().app_name)
        cluster = RayCluster()
        # The config may have been applied again since the application was built.
        while (options := await cluster.configured_options()) is None:
            await asyncio.sleep(1)
        self._controller = Controller(configured.with_options(options), cluster, folder)
        await self._controller.start()

    async def call(self, method: str, *args: Any) -> Any:
        """Answer a `ControllerClient`. A change goes on even if the request that began it is cancelled."""
        work = as_value(getattr(self._controller, method)(*args))
        return await asyncio.shield(asyncio.create_task(work, context=Context()))
