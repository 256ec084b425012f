"""The replica of a generator whose layers are split into pipeline stages."""

import logging
import os
from typing import TYPE_CHECKING

from app.controller.reports import ReplicaReport
from app.deployments.models import GeneratorReplica
from app.deployments.stages import RayStageActors
from app.errors import ReplicaLost
from app.messages import AdapterFiles
from app.models.preflight import check_before_download

if TYPE_CHECKING:
    from app.engine.async_engine import AsyncEngine

logger = logging.getLogger("ray.serve")


class PipelineReplica(GeneratorReplica):
    """A generator replica that schedules and samples, while its stage actors hold the weights."""

    _actors: RayStageActors | None = None

    def load(self) -> "AsyncEngine":
        assert self._actors
        check_before_download(self.config.source, self.source_revision)
        self._actors.check_fit()
        folder = self.fetch(self.config.source, self.config.revision)

        from app.engine.async_engine import AsyncEngine

        return AsyncEngine(self.name, self.fetch_steering(), folder, self.cores, executor=self._actors)

    async def _load(self, adapters: list[AdapterFiles]) -> ReplicaReport:
        self._actors = RayStageActors(self.config, self.source_revision)
        report = await super()._load(adapters)
        if report.error:
            self._actors.close()
        else:
            self._actors.watch(self._exit_on_stage_loss)
        return report

    def missing_layers(self) -> tuple[str, ...]:
        return self._actors.missing if self._actors else ()

    def _exit_on_stage_loss(self, loss: ReplicaLost) -> None:
        """Exit, so that the ingress resumes our requests elsewhere and Serve starts a new replica."""
        logger.error("%s This replica of '%s' ends with it.", loss.message, self.name)
        os._exit(1)
