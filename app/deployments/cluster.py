"""The controller's `Cluster` on Ray Serve. It also ends the replicas that hang."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from pydantic import BaseModel, ValidationError
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import DeploymentSchema, RayActorOptionsSchema

from app import sources
from app.config import REGISTRY, nearest
from app.config.application import format_problem
from app.config.spec import ModelSpec
from app.controller.cluster import ApplicationStatus, DeploymentStatus, Room
from app.controller.reports import SILENCE_S
from app.deployments import serve_api
from app.deployments.binding import bind_model
from app.deployments.room import Nodes
from app.errors import InvalidRequest, LoadError

logger = logging.getLogger("ray.serve")
_SERVE_TIMEOUT_S = 1.0
_MAX_REPLICAS = 10_000
_NESTED_SCHEMAS: dict[str, type[BaseModel]] = {
    "ray_actor_options": RayActorOptionsSchema,
    "autoscaling_config": AutoscalingConfig,
}
_RESOURCE_KEYS = ("ray_actor_options", "placement_group_bundles", "max_replicas_per_node")


class RayCluster:
    """The deployments of the application that this replica belongs to.

    Serve gives a replica that fails its health checks as long to drain as any other, and meanwhile it keeps
    its resources and its requests. So a stopping replica that has also fallen silent is killed.
    """

    def __init__(self) -> None:
        context = serve.get_replica_context()
        self._app = serve_api.RunningApplication(context.app_name, context.code_version)
        self._status: ApplicationStatus | None = None
        self._query: asyncio.Task[None] | None = None
        self._heard_at: dict[str, float] = {}  # by replica
        self._kills: dict[str, asyncio.Task[None]] = {}

    async def status(self) -> ApplicationStatus:
        while True:
            if self._query is None or self._query.done():
                self._query = asyncio.create_task(self._ask_serve())
                self._asked_at = time.monotonic()
            timeout = max(0, self._asked_at + _SERVE_TIMEOUT_S - time.monotonic())
            await asyncio.wait([self._query], timeout=timeout if self._status else None)
            if self._status:
                return self._status
            await asyncio.sleep(_SERVE_TIMEOUT_S)

    def heard_from(self, replica: str) -> None:
        self._heard_at[replica] = time.monotonic()

    async def configured_options(self) -> dict[str, dict[str, Any]] | None:
        return await asyncio.to_thread(self._app.configured_options)

    def check_options(self, spec: ModelSpec) -> None:
        try:
            for key, schema in _NESTED_SCHEMAS.items():
                if isinstance(given := spec.options.get(key), dict):
                    for unknown in given.keys() - schema.model_fields.keys():
                        hint = nearest(unknown, schema.model_fields)
                        raise ValueError(f"{key} has the unknown key '{unknown}' (did you mean '{hint}'?)")
                    schema(**given)
            options = DeploymentSchema.model_validate(spec.options | {"name": "model"}, strict=False)
            resources = {key: value for key, value in spec.options.items() if key in _RESOURCE_KEYS}
            serve.deployment(RayCluster, **resources)  # any class will do: Serve checks the amounts
            if isinstance(options.num_replicas, int) and options.num_replicas > _MAX_REPLICAS:
                raise ValueError(f"num_replicas is over the limit of {_MAX_REPLICAS:,}")
        except ValidationError as error:
            problems = [format_problem(each, ("deployment", *each["loc"])) for each in error.errors()]
            raise InvalidRequest("\n".join(problems), "deployment") from None
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"deployment: {error}", "deployment") from None

    async def prefetch(self, spec: ModelSpec) -> None:
        if len((await asyncio.to_thread(_nodes)).total) == 1 and not spec.pushed_folder:
            await asyncio.to_thread(_fetch, spec)

    async def room_for(self, spec: ModelSpec, old: ModelSpec | None, old_replicas: int) -> Room:
        return (await asyncio.to_thread(_nodes)).room_for(spec, old, old_replicas)

    async def deploy(self, deployment: str, spec: ModelSpec, min_replicas: int = 0) -> None:
        spec = (await asyncio.to_thread(_nodes)).sharing_cpus(spec)
        options = _with_min_replicas(spec.options, min_replicas)
        application = bind_model(deployment, spec, serve.get_deployment_handle(REGISTRY, _check_exists=False))
        try:
            await asyncio.to_thread(self._app.put, application, options)
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"Ray refused the deployment: {getattr(error, 'cause', error)}") from None

    async def delete(self, deployment: str) -> None:
        await asyncio.to_thread(self._app.delete, deployment)

    async def _ask_serve(self) -> None:
        try:
            status = (await asyncio.to_thread(serve_api.applications))[self._app.name]
        except Exception as error:  # it fails in many ways while it restarts
            logger.warning("Serve's controller did not answer: %r", error)
            return
        if not (deployments := status.deployments):  # Serve is building the application again
            return
        known = {replica for deployment in deployments.values() for replica in deployment.replicas}
        self._heard_at = {replica: self._heard_at.get(replica, time.monotonic()) for replica in known}
        self._kills = {replica: kill for replica, kill in self._kills.items() if replica in known}
        alive = {name: self._without_hung(each) for name, each in deployments.items() if name != REGISTRY}
        self._status = replace(status, deployments=alive)

    def _without_hung(self, deployment: DeploymentStatus) -> DeploymentStatus:
        for replica, state in deployment.replicas.items():
            is_silent = time.monotonic() - self._heard_at[replica] > SILENCE_S
            if state == "STOPPING" and is_silent and replica not in self._kills:
                logger.warning("Killing the replica %s, which has stopped answering.", replica)
                kill = asyncio.to_thread(_kill, deployment.actor_names[replica])
                self._kills[replica] = asyncio.create_task(kill)
        alive = {key: state for key, state in deployment.replicas.items() if key not in self._kills}
        return replace(deployment, replicas=alive)


def _kill(actor_name: str) -> None:
    with suppress(RayError, ValueError):  # it has ended already
        ray.kill(serve_api.replica_actor(actor_name))


def _nodes() -> Nodes:
    total = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    free = serve_api.free_resources()
    return Nodes(list(total.values()), [free.get(node, {}) for node in total])


def _fetch(spec: ModelSpec) -> None:
    """Download a model, or find its folder. Converting a GGUF file takes torch, so a replica does that."""
    for key, source in spec.config.sources.items():
        try:
            if not sources.is_gguf(source):
                sources.fetch(source, spec.revisions.get(source))
            else:
                sources.fetch_file(source, spec.revisions.get(source))
        except LoadError as error:
            raise InvalidRequest(f"{key}: {error.message}", key) from None


def _with_min_replicas(options: dict[str, Any], replicas: int) -> dict[str, Any]:
    """Keep an autoscaled deployment at a number of replicas or more, though it has no requests yet."""
    if not (replicas and (given := options.get("autoscaling_config"))):
        return options
    scaling = AutoscalingConfig(**given)
    floor = max(scaling.min_replicas, min(replicas, scaling.max_replicas))
    return options | {"autoscaling_config": given | {"min_replicas": floor, "initial_replicas": None}}
