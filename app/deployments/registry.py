"""The registry: what Serve knows of each deployment, joined with what its replicas say of themselves.

It is off the request path, and all that it holds is reported again within seconds of a restart.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ray import serve

from app.api.backends import ModelState, Phase
from app.deployments import controller
from app.deployments.loopback import confine_to_loopback
from app.messages import ModelInfo

logger = logging.getLogger("ray.serve")
REPORT_PERIOD_S = 1.0


async def keep_in_touch(call: Callable[[], Awaitable[None]]) -> None:
    """Repeat a call to the registry for ever. The caller goes on serving while the registry restarts."""
    while True:
        await asyncio.sleep(REPORT_PERIOD_S)
        try:
            await call()
        except Exception as error:
            logger.warning("The registry did not answer: %r", error)


@dataclass(frozen=True)
class Report:
    """From a replica that has loaded its model."""

    info: ModelInfo
    load_seconds: float
    stats: dict[str, int]


class Registry:
    def __init__(self) -> None:
        confine_to_loopback()
        self._app = serve.get_replica_context().app_name
        self._reports: dict[str, Report] = {}  # by replica
        self._latest: dict[str, Report] = {}  # by deployment; outlives a model that goes to sleep
        self._errors: dict[str, str] = {}

    async def report(self, deployment: str, replica: str, report: Report) -> None:
        self._reports[replica] = self._latest[deployment] = report
        self._errors.pop(deployment, None)

    async def report_failure(self, deployment: str, cause: str) -> None:
        self._errors[deployment] = cause

    async def states(self) -> dict[str, ModelState]:
        deployments = (await asyncio.to_thread(controller.applications))[self._app].deployments
        alive = {replica for deployment in deployments.values() for replica in deployment.replicas}
        self._reports = {replica: report for replica, report in self._reports.items() if replica in alive}
        return {name: self._state(name, deployment) for name, deployment in deployments.items()}

    def _state(self, name: str, deployment: controller.Deployment) -> ModelState:
        if not deployment.wanted_replicas:
            self._errors.pop(name, None)  # or it would fail the request that wakes the model for another try
        error = self._errors.get(name) or deployment.failure
        latest = self._latest.get(name)
        stats: Counter[str] = Counter()
        for replica in self._reports.keys() & deployment.running:
            stats.update(self._reports[replica].stats)
        return ModelState(
            phase=_phase(deployment, error),
            replicas=len(deployment.running),
            max_ongoing=deployment.max_ongoing,
            max_queued=deployment.max_queued,
            info=latest.info if latest else None,
            load_seconds=latest.load_seconds if latest else None,
            error=error,
            stats=dict(stats),
        )


def _phase(deployment: controller.Deployment, error: str | None) -> Phase:
    if deployment.running:
        return "ready"
    if not deployment.wanted_replicas and not deployment.failure:
        return "sleeping"
    return "failed" if error else "loading"
