"""What the replicas of all models share: loading and unloading, reporting, and the form of a reply.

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
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from ray import serve
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle

from app import sources
from app.config import BackendConfig, QueueConfig
from app.deployments.loopback import confine_to_loopback
from app.deployments.registry import keep_in_touch
from app.deployments.reports import Report
from app.deployments.resources import check_card, claim_resources, where
from app.errors import LoadError, ModelUnavailable, RoundhouseError
from app.memory import return_memory
from app.messages import AdapterFiles, ModelInfo, Target

logger = logging.getLogger("ray.serve")


class Engine(Protocol):
    info: ModelInfo


ConfigT = TypeVar("ConfigT", bound=QueueConfig)
EngineT = TypeVar("EngineT", bound=Engine)
Result = TypeVar("Result")

ACCEPTED = None
Reply = AsyncIterator[Result | RoundhouseError | None]  # ACCEPTED, then the outcome


class ModelReplica(ABC, Generic[ConfigT, EngineT]):
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, config: ConfigT, revisions: dict[str, str | None], registry: DeploymentHandle[Any]
    ) -> None:
        confine_to_loopback()
        context = serve.get_replica_context()
        self.name, self.config = context.deployment, config
        self.engine: EngineT | None = None
        self._id, self._revisions, self._registry = context.replica_tag, revisions, registry
        self.cores = claim_resources(config.threads if isinstance(config, BackendConfig) else 1)
        # A thread for each call in progress, so that a short one never waits for a long one's thread.
        self._threads = ThreadPoolExecutor(max_workers=256)
        self._calls = 0
        self._outdone = False  # whether another replica has loaded what it should have
        self._switching = asyncio.Lock()
        self._switches: set[asyncio.Task[None]] = set()
        self._state = Report(load=None, phase="unloaded")

        await self._switch()
        if self._state.error:  # Serve tries again, and then fails the deployment
            await self._registry.report_failure.remote(self.name, self._state.error)
            raise LoadError(self._state.error)
        with suppress(RayError):  # a loaded model is worth more than its first report
            await self._report()
        self._reporter = asyncio.create_task(keep_in_touch(self._report))

    @abstractmethod
    def load(self) -> EngineT:
        """Build the engine. Import it here and no sooner: only this process should pay for torch."""

    async def warm_up(self, engine: EngineT, adapters: list[AdapterFiles]) -> None:
        """What must be done before the model counts as ready."""

    async def close(self, engine: EngineT) -> None:
        """What dropping the engine would not undo."""

    def describe(self, engine: EngineT, report: Report) -> Report:
        return report

    async def check_health(self) -> None:
        if self._state.error and self._outdone:  # idle as it is, it would draw requests only to refuse them
            raise LoadError(self._state.error)
        if self.engine:
            check_card()

    @property
    def closing(self) -> bool:
        return bool(self._switches) and not self._calls

    def fetch(self, source: str, revision: str | None = None) -> Path:
        return sources.fetch(source, self._revisions.get(source, revision))

    async def in_thread(self, work: Callable[..., Result], *args: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)

    @asynccontextmanager
    async def in_use(self, *targets: Target) -> AsyncIterator[EngineT]:
        """The engine, once any load is over. It stays loaded to the end of the block."""
        asked = ", ".join(f"{target.request_id} for '{target.model[:128]}'" for target in targets)
        logger.info("Taking %s.", asked, extra={"log_to_stderr": False})
        async with self._switching:
            if self.engine is None:
                why = f"failed to load: {self._state.error}" if self._state.error else "was unloaded."
                raise ModelUnavailable(f"Model '{self.name}' {why}")
            self._calls += 1
        try:
            yield self.engine
        except LoadError as error:
            raise LoadError(error.message + where()) from None
        finally:
            self._calls -= 1

    async def reply(self, work: Callable[[EngineT], Awaitable[Result]], *targets: Target) -> Reply[Result]:
        try:
            async with self.in_use(*targets) as engine:
                yield ACCEPTED
                yield await work(engine)
        except RoundhouseError as error:
            yield error

    async def _report(self) -> None:
        report = self.describe(self.engine, self._state) if self.engine else self._state
        wanted, self._outdone = await self._registry.report.remote(self.name, self._id, report)
        if wanted != self._state.load and not self._switches:
            self._state = Report(wanted, "unloading" if wanted is None else "loading")
            self._switches.add(switch := asyncio.create_task(self._switch()))
            switch.add_done_callback(self._switches.remove)

    async def _switch(self) -> None:
        """Drop what is loaded, once its calls are over, and load what the registry wants."""
        async with self._switching:
            while self._calls:
                await asyncio.sleep(0.05)
            if self.engine:
                await self.close(self.engine)
                self.engine = None
                await self.in_thread(return_memory)
            wanted, adapters = await self._orders()
            self._state = Report(wanted, "unloaded" if wanted is None else "loading")
            if wanted is not None:
                self._state = await self._load(self._state, adapters)

    async def _orders(self) -> tuple[int | None, list[AdapterFiles]]:
        while True:
            with suppress(RayError):
                orders: tuple[int | None, list[AdapterFiles]] = await self._registry.orders.remote(self.name)
                return orders
            await asyncio.sleep(1)

    async def _load(self, state: Report, adapters: list[AdapterFiles]) -> Report:
        began = time.monotonic()
        gc.disable()  # importing torch and transformers makes a million objects, and next to no garbage
        try:
            engine = await self.in_thread(self.load)
            await self.warm_up(engine, adapters)
        except RoundhouseError as error:
            return replace(state, phase="failed", error=error.message + where())
        except Exception as error:
            logger.exception("'%s' failed to load.", self.name)
            return replace(state, phase="failed", error=f"{type(error).__name__}: {error}{where()}")
        finally:
            gc.freeze()
            gc.enable()
        self.engine = engine
        for warning in engine.info.warnings:
            logger.warning(warning)
        return replace(
            state, phase="ready", info=engine.info, load_seconds=round(time.monotonic() - began, 2)
        )
