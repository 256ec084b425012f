"""What the replicas of all models share: loading, reporting to the registry, and the form of a reply.

Every call is a stream. Its first item says that the work has started, which stops the caller's deadline.
An expected error is an item too, because Serve logs a traceback for each one that is raised.
"""

import asyncio
import gc
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from ray import serve
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle

from app import sources
from app.config import BackendConfig
from app.deployments.loopback import confine_to_loopback
from app.deployments.registry import Report, keep_in_touch
from app.deployments.resources import claim_resources
from app.errors import LoadError, RoundhouseError
from app.messages import ModelInfo

logger = logging.getLogger("ray.serve")
ConfigT = TypeVar("ConfigT", bound=BackendConfig)
Result = TypeVar("Result")

ACCEPTED = None
Reply = AsyncIterator[Result | RoundhouseError | None]  # ACCEPTED, then the outcome


async def as_value(work: Awaitable[Result]) -> Result | RoundhouseError:
    try:
        return await work
    except RoundhouseError as error:
        return error


class ModelReplica(ABC, Generic[ConfigT]):
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, config: ConfigT, revisions: dict[str, str | None], registry: DeploymentHandle[Any]
    ) -> None:
        confine_to_loopback()
        context = serve.get_replica_context()
        self.name, self.config = context.deployment, config
        self._id, self._revisions, self._registry = context.replica_tag, revisions, registry
        # A thread for each call in progress, so that a short one never waits for a long one's thread.
        self._threads = ThreadPoolExecutor(max_workers=256)
        began = time.monotonic()
        self._info = await self._load_or_report()
        self._load_seconds = round(time.monotonic() - began, 2)
        for warning in self._info.warnings:
            logger.warning(warning)
        with suppress(RayError):  # a loaded model is worth more than its first report
            await self._report()
        self._reporter = asyncio.create_task(keep_in_touch(self._report))

    @abstractmethod
    def load(self, folder: Path, threads: int) -> ModelInfo:
        """Build the engine. Import it here and no sooner: only this process should pay for torch."""

    def stats(self) -> dict[str, int]:
        return {}

    def fetch(self, source: str, revision: str | None = None) -> Path:
        return sources.fetch(source, self._revisions.get(source, revision))

    async def in_thread(self, work: Callable[..., Result], *args: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)

    async def _load_or_report(self) -> ModelInfo:
        threads = claim_resources(self.config.threads)
        gc.disable()  # importing torch and transformers makes a million objects, and next to no garbage
        try:
            folder = await self.in_thread(self.fetch, self.config.source, self.config.revision)
            return await self.in_thread(self.load, folder, threads)
        except Exception as error:
            cause = (
                error.message if isinstance(error, RoundhouseError) else f"{type(error).__name__}: {error}"
            )
            await self._registry.report_failure.remote(self.name, cause)
            raise LoadError(cause) from error
        finally:
            gc.freeze()
            gc.enable()

    async def _report(self) -> None:
        report = Report(self._info, self._load_seconds, self.stats())
        await self._registry.report.remote(self.name, self._id, report)
