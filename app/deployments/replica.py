"""The base class of every model's replica."""

import asyncio
import gc
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar, cast

from ray import serve
from ray.serve.handle import DeploymentHandle

from app import sources
from app.config import BackendConfig, QueueConfig
from app.config.spec import ModelSpec
from app.controller.cluster import model_of
from app.controller.reports import ReplicaReport
from app.deployments.downloads import download_from_registry
from app.deployments.logs import filter_serve_log
from app.deployments.ray_patches import confine_to_loopback
from app.deployments.registry_client import RegistryConnection, poll_registry
from app.deployments.resources import check_gpu, claim_resources, fits_twice, node_suffix
from app.errors import LoadError, ModelUnavailable, RoundhouseError
from app.kernels.memory import trim_heap
from app.messages import Accepted, AdapterFiles, ModelInfo, Result, Target
from app.sources.folders import cache_warning

logger = logging.getLogger("ray.serve")


class LoadedModel(Protocol):
    """What a replica needs of any engine."""

    @property
    def info(self) -> ModelInfo: ...


ConfigT = TypeVar("ConfigT", bound=QueueConfig)
EngineT = TypeVar("EngineT", bound=LoadedModel)

UnaryStream = AsyncIterator[Accepted | Result | RoundhouseError]  # `Accepted`, then the result or an error


class ModelReplica(ABC, Generic[ConfigT, EngineT]):
    """A replica that loads one engine, serves it until it is stopped, and reports to the controller.

    Every call to it is a stream. The first item says that the work has started, which stops the caller's
    timeout. An expected error is an item too, because Serve logs a traceback for each one that is raised.
    """

    engine: EngineT

    async def __init__(self, spec: ModelSpec, registry: DeploymentHandle[Any]) -> None:  # type: ignore[misc]  # Serve awaits it
        confine_to_loopback()
        filter_serve_log()
        context = serve.get_replica_context()
        self.name, self.spec, self.config = model_of(context.deployment), spec, cast(ConfigT, spec.config)
        self._deployment, self._id = context.deployment, context.replica_tag
        self._controller = RegistryConnection(registry).controller
        self._report = ReplicaReport()
        self._reporter = asyncio.create_task(poll_registry(self._send_report))
        download_from_registry(lambda: registry, asyncio.get_running_loop())
        self.cores = claim_resources(self.config.threads if isinstance(self.config, BackendConfig) else 1)
        # A thread for each call in progress, so that a short one never waits for a long one's thread.
        self._threads = ThreadPoolExecutor(max_workers=256)

        self._report = await self._load(await self._wait_until_wanted())
        with suppress(ModelUnavailable):  # keep the loaded model even if the registry is down
            await self._send_report()
        if self._report.error:  # Serve tries again, and then fails the deployment
            self._reporter.cancel()
            raise LoadError(self._report.error)

    async def __del__(self) -> None:
        """Tell the controller that this replica has drained. Serve awaits this."""
        with suppress(AttributeError, ModelUnavailable):  # the constructor may not have run
            self._reporter.cancel()
            await self._controller.report(self._deployment, self._id, ReplicaReport(is_last=True))

    @abstractmethod
    def load(self) -> EngineT:
        """Build the engine. Import it only here, so that no other process pays for importing torch."""

    async def warm_up(self, adapters: list[AdapterFiles]) -> None:
        """Do whatever must be done before the model counts as ready."""

    def set_power(self, percent: int) -> None:
        """Limit the share of time that the engine computes. Only generators have such a limit."""

    def describe(self, report: ReplicaReport) -> ReplicaReport:
        """Add the engine's statistics to a report."""
        return report

    def missing_layers(self) -> tuple[str, ...]:
        """Return the layers that a pipeline is still loading."""
        return ()

    async def check_health(self) -> None:
        check_gpu()

    def fetch(self, source: str, revision: str | None = None) -> Path:
        return sources.fetch(source, self.spec.revisions.get(source, revision))

    async def in_thread(self, work: Callable[..., Result], *args: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)

    @contextmanager
    def serving(self, *targets: Target) -> Iterator[None]:
        """Log the requests that the block serves, and name this node in any error about its files."""
        requests = ", ".join(f"{target.request_id} for '{target.model[:128]}'" for target in targets)
        logger.info("Taking %s.", requests, extra={"log_to_stderr": False})
        try:
            yield
        except LoadError as error:
            raise LoadError(error.message + node_suffix()) from None

    async def stream_result(
        self, work: Callable[[], Awaitable[Result]], *targets: Target
    ) -> UnaryStream[Result]:
        """Run `work`, and stream its single result."""
        try:
            with self.serving(*targets):
                yield Accepted(self._id, self._deployment)
                yield await work()
        except RoundhouseError as error:
            yield error

    async def _wait_until_wanted(self) -> list[AdapterFiles]:
        """Return the adapters to preload. A deployment that a live change has replaced is deleted instead."""
        while True:
            with suppress(ModelUnavailable):
                if (adapters := await self._controller.adapters_to_load(self._deployment)) is not None:
                    return adapters
            await asyncio.sleep(1)

    async def _load(self, adapters: list[AdapterFiles]) -> ReplicaReport:
        start = time.monotonic()
        gc.disable()  # importing torch and transformers makes a million objects, and next to no garbage
        try:
            self.engine = await self.in_thread(self.load)
            await self.warm_up(adapters)
            trim_heap()
        except RoundhouseError as error:
            return ReplicaReport(error=error.message + node_suffix())
        except Exception as error:
            logger.exception("'%s' failed to load.", self.name)
            return ReplicaReport(error=f"{type(error).__name__}: {error}{node_suffix()}")
        finally:
            gc.freeze()
            gc.enable()
        self._cache_warning = cache_warning() if isinstance(self.config, BackendConfig) else None
        for warning in filter(None, [*self.engine.info.warnings, self._cache_warning]):
            logger.warning(warning)
        return ReplicaReport(self.engine.info, round(time.monotonic() - start, 2))

    def current_report(self) -> ReplicaReport:
        if not self._report.info:
            return replace(self._report, missing_layers=self.missing_layers())
        info = self.engine.info  # an encoder's can change, if it falls back to another runtime
        info = replace(info, warnings=(*info.warnings, *filter(None, [self._cache_warning])))
        return self.describe(replace(self._report, info=info, fits_twice=fits_twice()))

    async def _send_report(self) -> None:
        report = self.current_report()
        if (percent := await self._controller.report(self._deployment, self._id, report)) and report.info:
            self.set_power(percent)
