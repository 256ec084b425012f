"""The ingress: the HTTP application, linked to the models and kept up to date by the registry."""

import asyncio
import logging
import os
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle

from app.config import Config
from app.deployments.link import Link
from app.deployments.loopback import confine_to_loopback
from app.deployments.registry import keep_in_touch
from app.errors import ModelUnavailable, RoundhouseError
from app.gateway.backend import View
from app.gateway.directory import Directory
from app.gateway.gateway import Gateway
from app.http.application import create_app
from app.metrics import Tallies
from app.registry.catalog import Adapter, Change

logger = logging.getLogger("ray.serve")
_LOOK_UPS = 8  # at once, so that a flood of wrong names cannot keep the registry busy
_LOOK_UP_S = 5  # without the registry, a request goes on with what we know


class Ingress:
    """It is also the gateway's Registrar."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, config: Config, handles: dict[str, DeploymentHandle[Any]], registry: DeploymentHandle[Any]
    ) -> None:
        confine_to_loopback()
        self._id, self._registry = serve.get_replica_context().replica_tag, registry
        view: View = await registry.view.remote(self._id, None, {}, {})
        assert view.catalog
        self._directory = Directory(config, view.states, view.catalog)
        self._links = {name: Link(name, handle) for name, handle in handles.items()}
        self._gateway = Gateway(self._directory, self._links, self)
        self._in_order = asyncio.Lock()  # or an older view could arrive after a newer one
        self._looking: dict[str, asyncio.Task[None]] = {}
        self._follower = asyncio.create_task(keep_in_touch(self.refresh))

    def __serve_build_asgi_app__(self) -> FastAPI:
        keys = os.environ.get("ROUNDHOUSE_API_KEY"), os.environ.get("ROUNDHOUSE_ADMIN_KEY")
        return create_app(self._gateway, *keys)

    async def look_up(self, name: str) -> None:
        name = name[:200]
        if name not in self._looking:
            if len(self._looking) == _LOOK_UPS:
                return
            self._looking[name] = asyncio.create_task(self._look_up(name))
        await asyncio.shield(self._looking[name])

    async def inspect(self, adapter: Adapter) -> Adapter:
        inspected: Adapter = await self._ask("inspect", adapter, timeout_s=None)  # it may download
        return inspected

    async def change(self, change: Change) -> None:
        await self._ask("change", self._id, change)
        await self.refresh()

    async def tallies(self) -> Tallies:
        tallies: Tallies = await self._ask("tallies", self._gateway.meter.take())
        return tallies

    async def _look_up(self, name: str) -> None:
        try:
            async with asyncio.timeout(_LOOK_UP_S):
                version = await self._ask("look_up", name)
                if version != self._directory.catalog.version or self._directory.is_servable(name):
                    await self.refresh()
        except (ModelUnavailable, TimeoutError) as error:
            logger.warning("The registry did not answer: %r", error)
        finally:
            del self._looking[name]

    async def refresh(self) -> None:
        directory, meter = self._directory, self._gateway.meter
        async with self._in_order:
            directory.update(
                await self._ask("view", self._id, directory.catalog.version, directory.own_load, meter.take())
            )
        for name, link in self._links.items():
            link.replicas = self._directory.gates[name].state.replicas

    async def _ask(self, method: str, *args: Any, timeout_s: float | None = 30) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                outcome = await getattr(self._registry, method).remote(*args)
        except (RayError, TimeoutError) as error:
            raise ModelUnavailable("The registry is restarting. Send the request again.") from error
        if isinstance(outcome, RoundhouseError):
            raise outcome
        return outcome
