"""The ingress deployment, which runs the HTTP application and the gateway."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle

from app.config import Config
from app.deployments.backend import RayBackend
from app.deployments.loopback import confine_to_loopback
from app.deployments.registry import poll_registry
from app.errors import ModelUnavailable, RoundhouseError
from app.gateway.gateway import Gateway
from app.http.application import create_app
from app.metrics import MetricSamples
from app.registry.catalog import AdapterEntry, Change
from app.registry.responses import StoredResponse
from app.registry.state import RegistrySnapshot
from app.registry.view import RegistryView

logger = logging.getLogger("ray.serve")
_MAX_CONCURRENT_LOOK_UPS = 8  # so that a flood of wrong names cannot keep the registry busy
_LOOK_UP_TIMEOUT_S = 5  # after which a request continues with the view that we have


class RegistryResponses:
    """The `ResponseStoreClient` of an ingress replica."""

    def __init__(self, call: Callable[..., Awaitable[Any]]) -> None:
        self._call = partial(call, "responses", timeout_s=_LOOK_UP_TIMEOUT_S)

    async def put(self, owner: str, stored: StoredResponse) -> bool:
        return bool(await self._call("put", owner, stored))

    async def get(self, owner: str, response_id: str) -> StoredResponse | None:
        return cast(StoredResponse | None, await self._call("get", owner, response_id))

    async def get_items(self, owner: str, item_ids: list[str]) -> dict[str, bytes]:
        return dict(await self._call("get_items", owner, item_ids))

    async def delete(self, owner: str, response_id: str) -> bool:
        return bool(await self._call("delete", owner, response_id))


class Ingress:
    """An ingress replica. It polls the registry for its gateway, and is that gateway's `RegistryClient`."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, config: Config, handles: dict[str, DeploymentHandle[Any]], registry: DeploymentHandle[Any]
    ) -> None:
        confine_to_loopback()
        self._id, self._registry = serve.get_replica_context().replica_tag, registry
        snapshot: RegistrySnapshot = await registry.snapshot.remote(self._id, None, {}, {})
        assert snapshot.catalog
        self._view = RegistryView(config, snapshot.states, snapshot.catalog)
        self._backends = {name: RayBackend(name, handle) for name, handle in handles.items()}
        self.responses = RegistryResponses(self._call_registry)
        self._gateway = Gateway(self._view, self._backends, self)
        self._refresh_lock = asyncio.Lock()  # or an older snapshot could arrive after a newer one
        self._look_ups: dict[str, asyncio.Task[None]] = {}
        self._poller = asyncio.create_task(poll_registry(self.refresh))

    def __serve_build_asgi_app__(self) -> FastAPI:
        keys = os.environ.get("ROUNDHOUSE_API_KEY"), os.environ.get("ROUNDHOUSE_ADMIN_KEY")
        return create_app(self._gateway, *keys)

    async def refresh(self) -> None:
        async with self._refresh_lock:
            version, counts = self._view.catalog.version, self._gateway.request_counts()
            samples = self._gateway.meter.flush()
            self._gateway.update(await self._call_registry("snapshot", self._id, version, counts, samples))
        for name, backend in self._backends.items():
            backend.replicas = self._view.states[name].replicas

    async def look_up(self, name: str) -> None:
        name = name[:200]
        if name not in self._look_ups:
            if len(self._look_ups) == _MAX_CONCURRENT_LOOK_UPS:
                return
            self._look_ups[name] = asyncio.create_task(self._look_up(name))
        await asyncio.shield(self._look_ups[name])

    async def inspect(self, adapter: AdapterEntry) -> AdapterEntry:
        entry: AdapterEntry = await self._call_registry("inspect", adapter, timeout_s=None)  # it may download
        return entry

    async def change(self, change: Change) -> None:
        await self._call_registry("change", self._id, change)
        await self.refresh()

    async def metrics(self) -> MetricSamples:
        samples: MetricSamples = await self._call_registry("metrics", self._gateway.meter.flush())
        return samples

    async def _look_up(self, name: str) -> None:
        try:
            async with asyncio.timeout(_LOOK_UP_TIMEOUT_S):
                version = await self._call_registry("look_up", name)
                if version != self._view.catalog.version or self._view.is_servable(name):
                    await self.refresh()
        except (ModelUnavailable, TimeoutError) as error:
            logger.warning("The registry did not answer: %r", error)
        finally:
            del self._look_ups[name]

    async def _call_registry(self, method: str, *args: Any, timeout_s: float | None = 30) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                result = await getattr(self._registry, method).remote(*args)
        except (RayError, TimeoutError) as error:
            raise ModelUnavailable("The registry is restarting. Send the request again.") from error
        if isinstance(result, RoundhouseError):
            raise result
        return result
