"""The registry's view of Serve's replicas. It also ends those that hang."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace

import ray
from ray.exceptions import RayError

from app.config import REGISTRY
from app.deployments import controller
from app.deployments.controller import DeploymentStatus

logger = logging.getLogger("ray.serve")
_CONTROLLER_TIMEOUT_S = 1.0
_SILENCE_S = 8.0  # less than it takes a hung replica to fail its health checks


class ReplicaWatcher:
    """Asks Serve's controller about an application's deployments, and keeps its last answer.

    Serve gives a replica that fails its health checks as long to drain as any other, and meanwhile it keeps
    its resources and its requests. So a stopping replica that has also fallen silent is killed.
    """

    def __init__(self, app: str) -> None:
        self._app = app
        self._deployments: dict[str, DeploymentStatus] | None = None
        self._query: asyncio.Task[None] | None = None
        self._heard_at: dict[str, float] = {}  # by replica
        self._kills: dict[str, asyncio.Task[None]] = {}

    def heard_from(self, replica: str) -> None:
        self._heard_at[replica] = time.monotonic()

    async def deployments(self) -> dict[str, DeploymentStatus]:
        """Return each deployment's status, without hung replicas. It is stale while the head is down."""
        while True:
            if self._query is None or self._query.done():
                self._query = asyncio.create_task(self._ask_controller())
                self._asked_at = time.monotonic()
            timeout = max(0, self._asked_at + _CONTROLLER_TIMEOUT_S - time.monotonic())
            await asyncio.wait([self._query], timeout=timeout if self._deployments else None)
            if self._deployments:
                return self._deployments
            await asyncio.sleep(_CONTROLLER_TIMEOUT_S)

    async def _ask_controller(self) -> None:
        try:
            deployments = (await asyncio.to_thread(controller.applications))[self._app].deployments
        except Exception as error:  # it fails in many ways while it restarts
            logger.warning("Serve's controller did not answer: %r", error)
            return
        known = {replica for deployment in deployments.values() for replica in deployment.replicas}
        self._heard_at = {replica: self._heard_at.get(replica, time.monotonic()) for replica in known}
        self._kills = {replica: kill for replica, kill in self._kills.items() if replica in known}
        self._deployments = {
            name: each if name == REGISTRY else self._without_hung(each) for name, each in deployments.items()
        }

    def _without_hung(self, deployment: DeploymentStatus) -> DeploymentStatus:
        for replica, state in deployment.replicas.items():
            is_silent = time.monotonic() - self._heard_at[replica] > _SILENCE_S
            if state == "STOPPING" and is_silent and replica not in self._kills:
                logger.warning("Killing the replica %s, which has stopped answering.", replica)
                kill = asyncio.to_thread(_kill, deployment.actor_names[replica])
                self._kills[replica] = asyncio.create_task(kill)
        alive = {
            replica: state for replica, state in deployment.replicas.items() if replica not in self._kills
        }
        return replace(deployment, replicas=alive)


def _kill(actor_name: str) -> None:
    with suppress(RayError, ValueError):  # it has ended already
        ray.kill(controller.replica_actor(actor_name))
