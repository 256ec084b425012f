"""The ingress: the HTTP application, linked to the models and kept up to date by the registry."""

import asyncio
import os
from typing import Any

from fastapi import FastAPI
from ray.serve.handle import DeploymentHandle

from app.api.application import create_app
from app.api.gateway import Gateway
from app.config import Config
from app.deployments.link import Link
from app.deployments.loopback import confine_to_loopback
from app.deployments.registry import keep_in_touch


class Ingress:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, config: Config, handles: dict[str, DeploymentHandle[Any]], registry: DeploymentHandle[Any]
    ) -> None:
        confine_to_loopback()
        self._registry = registry
        self._links = {name: Link(handle) for name, handle in handles.items()}
        self._gateway = Gateway(config, self._links, await self._registry.states.remote())
        self._follower = asyncio.create_task(keep_in_touch(self._refresh))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._gateway, os.environ.get("ROUNDHOUSE_API_KEY"))

    async def _refresh(self) -> None:
        self._gateway.update(await self._registry.states.remote())
        for name, link in self._links.items():
            link.replicas = self._gateway.gates[name].state.replicas
