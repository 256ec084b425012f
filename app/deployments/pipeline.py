"""The replica of a split model. It schedules and samples, and its stages hold the weights."""

import asyncio
import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING

from app.deployments.models import GeneratorReplica
from app.deployments.registry import keep_in_touch
from app.deployments.reports import Report
from app.deployments.stages import Actors
from app.errors import ReplicaLost
from app.messages import AdapterFiles

if TYPE_CHECKING:
    from app.engine.async_engine import TextGenerator

logger = logging.getLogger("ray.serve")


class PipelineReplica(GeneratorReplica):
    _actors: Actors

    def load(self) -> "TextGenerator":
        folder = self.fetch(self.config.source, self.config.revision)

        from app.engine.async_engine import TextGenerator

        return TextGenerator(self.name, self.config, folder, {}, self.cores, hosts=self._actors)

    async def _load(self, state: Report, adapters: list[AdapterFiles]) -> Report:
        self._actors = Actors(self.config, self._revisions.get(self.config.source, self.config.revision))
        progress = asyncio.create_task(keep_in_touch(self._report_missing))
        try:
            state = await super()._load(state, adapters)
        finally:
            progress.cancel()
        if state.error:
            self._actors.close()
        else:
            self._actors.watch(self._give_up)
        return state

    async def _report_missing(self) -> None:
        self._state = replace(self._state, missing_layers=self._actors.missing)
        await self._report()

    def _give_up(self, loss: ReplicaLost) -> None:
        """The ingress then resumes our requests elsewhere, and Serve places a new replica and its stages."""
        logger.error("%s This replica of '%s' ends with it.", loss.message, self.name)
        os._exit(1)
