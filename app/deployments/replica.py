"""The base class of every model's replica."""

import asyncio
import gc
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from ray import serve
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle

from app import sources
from app.config import BackendConfig, QueueConfig
from app.deployments.downloads import download_from_registry
from app.deployments.logs import filter_serve_log
from app.deployments.ray_patches import confine_to_loopback
from app.deployments.registry import POLL_TIMEOUT_S, poll_registry
from app.deployments.reports import ReplicaReport, ReportReply
from app.deployments.resources import check_gpu, claim_resources, node_suffix
from app.errors import LoadError, ModelUnavailable, RoundhouseError
from app.kernels.memory import return_memory, trim_heap
from app.messages import Accepted, AdapterFiles, ModelInfo, Result, Target
from app.registry.state import DesiredState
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
    """A replica that loads and unloads one engine as the registry tells it, and reports its state.

    Every call to it is a stream. The first item says that the work has started, which stops the caller's
    timeout. An expected error is an item too, because Serve logs a traceback for each one that is raised.
    """

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, config: ConfigT, revisions: dict[str, str | None], registry: DeploymentHandle[Any]
    ) -> None:
        confine_to_loopback()
        filter_serve_log()
        context = serve.get_replica_context()
        self.name, self.config = context.deployment, config
        self.engine: EngineT | None = None
        self._id, self._revisions, self._registry = context.replica_tag, revisions, registry
        self._desired = DesiredState(None)
        download_from_registry(lambda: registry, asyncio.get_running_loop())
        self.cores = claim_resources(config.threads if isinstance(config, BackendConfig) else 1)
        # A thread for each call in progress, so that a short one never waits for a long one's thread.
        self._threads = ThreadPoolExecutor(max_workers=256)
        self._active_calls = 0
        self._cache_warning: str | None = None  # as of the last load
        self._peer_is_ready = False  # whether some replica serves the desired load
        self._reload_lock = asyncio.Lock()
        self._reloads: set[asyncio.Task[None]] = set()
        self._report = ReplicaReport(load_id=None, phase="unloaded")

        await self._reload()
        if self._report.error:  # Serve tries again, and then fails the deployment
            await self._registry.report_failure.remote(self.name, self._report.error)
            raise LoadError(self._report.error)
        with suppress(RayError, TimeoutError):  # keep the loaded model even if the registry is down
            await self._send_report()
        self._reporter = asyncio.create_task(poll_registry(self._send_report))

    @abstractmethod
    def load(self) -> EngineT:
        """Build the engine. Import it only here, so that no other process pays for importing torch."""

    async def warm_up(self, engine: EngineT, adapters: list[AdapterFiles]) -> None:
        """Do whatever must be done before the model counts as ready."""

    async def close(self, engine: EngineT) -> None:
        """Release what dropping the engine would not."""

    def set_power(self, engine: EngineT, percent: int) -> None:
        """Limit the share of time that the engine computes. Only generators have such a limit."""

    def describe(self, engine: EngineT, report: ReplicaReport) -> ReplicaReport:
        """Add the engine's statistics to a report."""
        return report

    @property
    def serves_while_loading(self) -> bool:
        """Whether a new load replaces the engine only once it has succeeded. Both are in memory meanwhile."""
        return False

    async def check_health(self) -> None:
        if self._report.error and self._peer_is_ready:  # it would take requests that its peers can answer
            raise LoadError(self._report.error)
        if self.engine:
            check_gpu()

    @property
    def closing(self) -> bool:
        return bool(self._reloads) and not self._active_calls

    def fetch(self, source: str, revision: str | None = None) -> Path:
        return sources.fetch(source, self._revisions.get(source, revision))

    async def in_thread(self, work: Callable[..., Result], *args: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)

    @asynccontextmanager
    async def acquire_engine(self, *targets: Target) -> AsyncIterator[EngineT]:
        """Wait for any load to finish, and keep the engine loaded until the end of the block."""
        requests = ", ".join(f"{target.request_id} for '{target.model[:128]}'" for target in targets)
        logger.info("Taking %s.", requests, extra={"log_to_stderr": False})
        async with self._reload_lock:
            if self.engine is None:
                cause = f"failed to load: {self._report.error}" if self._report.error else "was unloaded."
                raise ModelUnavailable(f"Model '{self.name}' {cause}")
            self._active_calls += 1
        try:
            yield self.engine
        except LoadError as error:
            raise LoadError(error.message + node_suffix()) from None
        finally:
            self._active_calls -= 1

    async def stream_result(
        self, work: Callable[[EngineT], Awaitable[Result]], *targets: Target
    ) -> UnaryStream[Result]:
        """Run `work` on the engine, and stream its single result."""
        try:
            async with self.acquire_engine(*targets) as engine:
                yield Accepted(self._id)
                yield await work(engine)
        except RoundhouseError as error:
            yield error

    async def _send_report(self) -> None:
        report = self.describe(self.engine, self._report) if self.engine else self._report
        if report.info and self._cache_warning:
            report = replace(
                report, info=replace(report.info, warnings=(*report.info.warnings, self._cache_warning))
            )
        report = replace(report, serves_while_loading=bool(self.engine) and self.serves_while_loading)
        async with asyncio.timeout(POLL_TIMEOUT_S):
            reply: ReportReply = await self._registry.report.remote(self.name, self._id, report)
        desired, self._peer_is_ready = reply.load_id, reply.is_served
        if self.engine and reply.power_percent:
            self.set_power(self.engine, reply.power_percent)
        if desired != self._report.load_id and not self._reloads:
            self._report = ReplicaReport(desired, "unloading" if desired is None else "loading")
            swaps = desired is not None and report.serves_while_loading
            self._reloads.add(reload := asyncio.create_task(self._swap() if swaps else self._reload()))
            reload.add_done_callback(self._reloads.remove)

    async def _reload(self) -> None:
        """Unload the engine once its calls have finished, and then load whatever the registry asks for."""
        async with self._reload_lock:
            while self._active_calls:
                await asyncio.sleep(0.05)
            if self.engine:
                await self.close(self.engine)
                self.engine = None
                await self.in_thread(return_memory)
            self._desired = await self._desired_state()
            load_id = self._desired.load_id
            self._report = ReplicaReport(load_id, "unloaded" if load_id is None else "loading")
            if load_id is not None:
                self._report = await self._load(self._report, self._desired.preload)

    async def _swap(self) -> None:
        """Load an engine beside the one that is serving. If that fails, the old one stays, with the error."""
        self._desired = await self._desired_state()
        report = await self._load(self._report, [])
        self._report = replace(report, phase="ready")
        await self.in_thread(return_memory)

    async def _desired_state(self) -> DesiredState:
        while True:
            with suppress(RayError, TimeoutError):
                async with asyncio.timeout(10 * POLL_TIMEOUT_S):
                    desired: DesiredState = await self._registry.desired_state.remote(self.name)
                return desired
            await asyncio.sleep(1)

    async def _load(self, report: ReplicaReport, adapters: list[AdapterFiles]) -> ReplicaReport:
        start = time.monotonic()
        gc.disable()  # importing torch and transformers makes a million objects, and next to no garbage
        try:
            engine = await self.in_thread(self.load)
            await self.warm_up(engine, adapters)
            trim_heap()
        except RoundhouseError as error:
            return replace(report, phase="failed", error=error.message + node_suffix())
        except Exception as error:
            logger.exception("'%s' failed to load.", self.name)
            return replace(report, phase="failed", error=f"{type(error).__name__}: {error}{node_suffix()}")
        finally:
            gc.freeze()
            gc.enable()
        self.engine = engine
        self._cache_warning = cache_warning() if isinstance(self.config, BackendConfig) else None
        for warning in filter(None, [*engine.info.warnings, self._cache_warning]):
            logger.warning(warning)
        return replace(
            report, phase="ready", info=engine.info, load_seconds=round(time.monotonic() - start, 2)
        )
