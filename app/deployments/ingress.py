"""The ingress deployment, which runs the HTTP application, the gRPC server and the gateway."""

import asyncio
import gc
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from app.config import Config
from app.config.spec import Body
from app.deployments import serve_api
from app.deployments.backend import RayBackend
from app.deployments.binding import DRAIN_S
from app.deployments.logs import filter_serve_log, wants_traces, write_to_file
from app.deployments.ray_patches import confine_to_loopback, limit_http_servers
from app.deployments.registry_client import POLL_TIMEOUT_S, RegistryConnection, poll_registry
from app.deployments.streaming import Inbox
from app.errors import ModelUnavailable, RoundhouseError
from app.gateway import request_log
from app.gateway.gateway import Gateway
from app.http.application import create_app
from app.http.batches.runner import BatchRunner
from app.metrics import MetricSamples
from app.registry.catalog import AdapterEntry, Version
from app.registry.changes import Change
from app.registry.context import current_request, is_in_request
from app.registry.keys import STALE_AFTER_S, check_exposure, environment_keys
from app.registry.state import IngressReport, ModelPlan, RegistrySnapshot
from app.registry.view import RegistryView

logger = logging.getLogger("ray.serve")
_MAX_CONCURRENT_LOOK_UPS = 8  # so that a flood of wrong names cannot keep the registry busy
_LOOK_UP_TIMEOUT_S = 5  # after which a request continues with the view that we have


class Ingress:
    """An ingress replica. It polls the registry for its gateway, and is that gateway's `RegistryClient`."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, config: Config, registry: DeploymentHandle[Any], models: list[DeploymentHandle[Any]]
    ) -> None:
        """`models` only makes the config's deployments part of the application. Backends look them up."""
        confine_to_loopback()
        filter_serve_log()
        limit_http_servers()
        self._id = serve.get_replica_context().replica_tag
        connection = RegistryConnection(
            registry, lambda: current_request().caller if is_in_request() else None
        )
        self._controller, self.storage = connection.controller, connection.storage
        snapshot: RegistrySnapshot = await registry.call.remote("snapshot", self._id, IngressReport(), {})
        assert snapshot.catalog
        self._view = RegistryView(config, snapshot.states, snapshot.catalog)
        self._view.fresh_until = time.monotonic() + STALE_AFTER_S
        self._inbox = Inbox()
        await self._inbox.start()
        self._backends: dict[str, RayBackend] = {}
        self._gateway = Gateway(self._view, self._backends, self)
        self._update_backends()
        write_to_file(
            request_log.logger, f"requests_{serve.get_replica_context().replica_id.unique_id}.jsonl"
        )
        self._spans = None
        if wants_traces(os.environ):
            from app.gateway.tracing import SpanWriter  # without tracing, it is never imported

            self._spans = SpanWriter()
            self._gateway.request_log.tracer = self._spans.write
        self._refresh_lock = asyncio.Lock()  # or an older snapshot could arrive after a newer one
        self._refreshed_at = 0.0
        self._look_ups: dict[str, asyncio.Task[None]] = {}
        keys, http = environment_keys(os.environ), await asyncio.to_thread(serve_api.http_options)
        is_exposed = check_exposure(config, http.host, has_key=any([*keys, snapshot.catalog.keys]))
        self._app = create_app(self._gateway, *keys, is_exposed=is_exposed)
        self._grpc = None
        if config.grpc_port:
            from app.deployments.grpc_server import start_grpc_server  # without gRPC, it is never imported

            self._grpc = await start_grpc_server(self._gateway, self._app.state.keys, http, config.grpc_port)
        gc.freeze()  # a full collection of all that has been imported would pause every stream
        loops = poll_registry(self.refresh), poll_registry(self._gateway.records.save)
        self._tasks = [
            asyncio.create_task(loop) for loop in (*loops, BatchRunner(self._app, self._gateway).run())
        ]

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def __del__(self) -> None:
        """Finish gRPC's calls and save the last records. Serve awaits this once it has drained HTTP."""
        with suppress(AttributeError, RoundhouseError, TimeoutError):  # the constructor may have failed
            if self._grpc:
                await self._grpc.stop(DRAIN_S)
            async with asyncio.timeout(POLL_TIMEOUT_S):
                await self._gateway.records.save()
                async with self._refresh_lock:
                    for task in self._tasks:
                        task.cancel()
                await self._controller.sign_off(self._id)
                if self._spans:
                    await asyncio.to_thread(self._spans.close)

    async def refresh(self) -> None:
        wanted_at = time.monotonic()
        async with self._refresh_lock:
            if self._refreshed_at > wanted_at:  # one poll serves all who were waiting when it was sent
                return
            asked_at = time.monotonic()
            with self._sending_metrics() as samples:
                snapshot = await self._controller.snapshot(self._id, self._gateway.report(), samples)
            self._gateway.update(snapshot)
            self._refreshed_at, self._view.fresh_until = asked_at, asked_at + STALE_AFTER_S
            self._update_backends()

    def _update_backends(self) -> None:
        """Give each model a backend. That of a removed model lives on only in its open requests."""
        states = self._view.states
        for name in self._backends.keys() - states.keys():
            del self._backends[name]
        for name, state in states.items():
            if name not in self._backends:
                self._backends[name] = RayBackend(name, self._inbox, state, self._gateway.queues[name].demand)
            self._backends[name].update(state)

    async def look_up(self, name: str) -> None:
        name = name[:200]
        if name not in self._look_ups:
            if len(self._look_ups) == _MAX_CONCURRENT_LOOK_UPS:
                return
            self._look_ups[name] = asyncio.create_task(self._look_up(name))
        await asyncio.shield(self._look_ups[name])

    async def inspect(self, adapter: AdapterEntry) -> AdapterEntry:
        return await self._controller.inspect(adapter)

    async def change(self, change: Change) -> None:
        await self.refresh()  # our metrics so far are of the time before the change
        try:
            await self._controller.change(self._id, change)
        finally:  # a change that fails may have stopped a model and started it again
            await self.refresh()

    async def plan_model(self, name: str, body: Body, etag: str | None) -> ModelPlan:
        return await self._controller.plan_model(name, body, etag)

    async def hold_version(self, upload: str, version: Version) -> str:
        return await self._controller.hold_version(upload, version)

    async def release_version(self, digest: str) -> None:
        await asyncio.shield(asyncio.create_task(self._controller.release_version(digest), context=Context()))

    async def wake_batches(self) -> None:
        await self._controller.scan_storage()
        await self.refresh()

    async def metrics(self) -> MetricSamples:
        with self._sending_metrics() as samples:
            return await self._controller.metrics(samples)

    @contextmanager
    def _sending_metrics(self) -> Iterator[MetricSamples]:
        """Yield the new samples. If the registry is away, they are kept for the next call."""
        samples = self._gateway.meter.flush()
        try:
            yield samples
        except ModelUnavailable:
            self._gateway.meter.merge(samples)
            raise

    async def _look_up(self, name: str) -> None:
        try:
            async with asyncio.timeout(_LOOK_UP_TIMEOUT_S):
                version = await self._controller.look_up(name)
                if version != self._view.catalog.version or self._view.is_servable(name):
                    await self.refresh()
        except (ModelUnavailable, TimeoutError) as error:
            logger.warning("The registry did not answer: %r", error)
        finally:
            del self._look_ups[name]
