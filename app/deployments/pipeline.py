"""The replica of a generator whose layers are split into pipeline stages."""

import asyncio
import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING

from app.deployments.models import GeneratorReplica
from app.deployments.registry import poll_registry
from app.deployments.reports import ReplicaReport
from app.deployments.stages import RayStageActors
from app.errors import ReplicaLost
from app.messages import AdapterFiles

if TYPE_CHECKING:
    from app.engine.async_engine import AsyncEngine

logger = logging.getLogger("ray.serve")


class PipelineReplica(GeneratorReplica):
    """A generator replica that schedules and samples, while its stage actors hold the weights."""

    _actors: RayStageActors

    def load(self) -> "AsyncEngine":
        folder = self.fetch(self.config.source, self.config.revision)

        from app.engine.async_engine import AsyncEngine

        return AsyncEngine(self.name, self.fetch_steering(), folder, self.cores, executor=self._actors)

    async def _load(self, report: ReplicaReport, adapters: list[AdapterFiles]) -> ReplicaReport:
        self._actors = RayStageActors(
            self.config, self._revisions.get(self.config.source, self.config.revision)
        )
        progress = asyncio.create_task(poll_registry(self._report_missing))
        try:
            report = await super()._load(report, adapters)
        finally:
            progress.cancel()
        if report.error:
            self._actors.close()
        else:
            self._actors.watch(self._exit_on_stage_loss)
        return report

    async def _report_missing(self) -> None:
        self._report = replace(self._report, missing_layers=self._actors.missing)
        await self._send_report()

    def _exit_on_stage_loss(self, loss: ReplicaLost) -> None:
        """Exit, so that the ingress resumes our requests elsewhere and Serve starts a new replica."""
        logger.error("%s This replica of '%s' ends with it.", loss.message, self.name)
        os._exit(1)
