"""The controller and its client."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from app.config import INGRESS
from app.config.spec import Body
from app.controller.cluster import Cluster, model_of
from app.controller.deployer import Deployer
from app.controller.planning import plan_model
from app.controller.polls import PollTracker
from app.controller.reports import ReplicaReport, ReportTracker
from app.errors import Conflict, Forbidden
from app.messages import AdapterFiles, Result
from app.metrics import Meter, MetricSamples
from app.registry.alias_figures import AliasFigures
from app.registry.catalog import AdapterEntry, Version
from app.registry.changes import (
    AddVersion,
    Change,
    RevokeKey,
    SetLoaded,
    SetModel,
    SetPower,
    SetVersion,
    UnsavedChange,
)
from app.registry.models import ConfiguredModels
from app.registry.rpc import Client, remote
from app.registry.state import UNAVAILABLE_PHASES, IngressReport, ModelPlan, RegistrySnapshot
from app.registry.storage import StorageReport
from app.registry.store import CatalogStore

logger = logging.getLogger("ray.serve")
REPORT_PERIOD_S = 1.0
_REPLICA_TIMEOUT_S = 5 * REPORT_PERIOD_S  # after which a change no longer waits for a replica


class StateFolder(Protocol):
    """The `state_dir`, and the storage that runs beside the controller."""

    path: Path

    def why_not_lasting(self) -> str | None:
        """Explain why what is saved here would be lost, if it would."""

    def storage_actor(self, not_lasting: str | None) -> Any:
        """Return the handle through which clients reach storage, which is started at the first call."""

    async def scan_storage(self, not_lasting: str | None) -> StorageReport | None:
        """Call `Storage.scan`. Returns None while storage restarts."""


class Controller:
    """Owns the catalog, and the state of every model. Replicas report to it or poll it, every second.

    After a restart it reads the catalog from disk, and the next polls and reports restore the rest.
    """

    def __init__(self, configured: ConfiguredModels, cluster: Cluster, folder: StateFolder) -> None:
        self._cluster, self._folder = cluster, folder
        self._not_lasting = folder.why_not_lasting()
        self._store = CatalogStore(configured, folder.path)
        self._storage_report: StorageReport | None = None
        self._logged: set[str] = set()
        self._meter = Meter()
        self._alias_figures = AliasFigures(self._meter, folder.path, self._store.catalog.aliases)
        self._reports, self._polls = ReportTracker(self._meter), PollTracker(_REPLICA_TIMEOUT_S)
        self._deployer = Deployer(cluster, self._store, self._reports, self._polls.may_use)
        self._model_locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._abandon: dict[str, asyncio.Timeout] = {}  # by model. Expiring one ends its rollout
        self._threads = ThreadPoolExecutor(32)  # adapters may have to be downloaded
        self._background: dict[Callable[[], Awaitable[None]], asyncio.Future[None]] = {}
        self._draining_since: float | None = None
        self._save_deadline = 0.0

    async def start(self) -> None:
        """Deploy the live changes, before Serve can call the application ready without them."""
        await self._refresh()
        await self._deployer.reconcile()

    # For model replicas

    async def adapters_to_load(self, deployment: str) -> list[AdapterFiles] | None:
        """Return what a new replica is to preload, or None if it is not to load its model."""
        await self._refresh()
        return self._deployer.adapters_to_load(model_of(deployment), deployment)

    async def report(self, deployment: str, replica: str, report: ReplicaReport) -> int | None:
        """Take a replica's report, and return its model's `power_percent`."""
        self._reports.add(deployment, replica, report)
        self._cluster.heard_from(replica)
        return self._store.catalog.power_percents.get(model_of(deployment))

    async def stored_versions(self) -> tuple[str, set[str]]:
        return await self._in_thread(self._store.versions.stored)

    async def storage_actor(self) -> Any:
        return self._folder.storage_actor(self._not_lasting)

    # For ingress replicas

    async def snapshot(self, ingress: str, report: IngressReport, samples: MetricSamples) -> RegistrySnapshot:
        """Answer an ingress replica's poll. The catalog is left out if the caller has its version."""
        self._polls.add(ingress, report)
        self._meter.merge(samples)
        self._cluster.heard_from(ingress)
        await self._refresh()
        for work in (self._deployer.reconcile, self._scan_and_sleep):
            if work not in self._background or self._background[work].done():
                self._background[work] = asyncio.ensure_future(work())
        catalog = self._store.catalog
        return RegistrySnapshot(
            self._deployer.states(catalog),
            None if catalog.version == report.version else catalog,
            self._polls.peers_of(ingress),
            draining=self._draining_since is not None,
            has_batches=bool(self._storage_report and self._storage_report.has_batches),
            unconfirmed_replicas=self._polls.count_unconfirmed(catalog.version, ingress),
            not_lasting=self._not_lasting,
        )

    async def sign_off(self, ingress: str) -> None:
        """Forget an ingress replica that has finished its last request."""
        self._polls.forget(ingress)

    async def metrics(self, samples: MetricSamples) -> MetricSamples:
        self._meter.merge(samples)
        return dict(self._meter.samples)

    async def look_up(self, name: str) -> str:
        """Read the files of `name` again, and return the catalog's version."""
        await self._in_thread(self._store.look_up, name)
        return self._store.catalog.version

    async def inspect(self, adapter: AdapterEntry) -> AdapterEntry:
        return await self._in_thread(self._store.inspect, adapter)

    async def plan_model(self, name: str, body: Body, etag: str | None) -> ModelPlan:
        """Check a model's new config. A model that has failed or was unloaded is loaded in any case."""
        state = self._deployer.states(self._store.catalog).get(name)
        if self._model_locks[name].locked():
            raise Conflict(f"Another change to '{name}' is loading. Wait, or remove or unload the model.")
        reload = state is not None and state.phase in UNAVAILABLE_PHASES
        check_options = self._cluster.check_options
        return await self._in_thread(plan_model, self._store, name, body, check_options, etag, reload)

    async def change(self, ingress: str, change: Change) -> None:
        """Apply a change, and wait until the replicas that it affects have it. The caller polls next."""
        # A key from before can always be revoked.
        if self._not_lasting and not isinstance(change, RevokeKey | UnsavedChange):
            raise Forbidden(self._not_lasting)
        if model := self._model_changed_by(change):
            await self._change_model(model, change)
        else:
            await asyncio.to_thread(self._store.apply, change)
        deadline = time.monotonic() + _REPLICA_TIMEOUT_S
        while not self._has_propagated(ingress, change) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        self._alias_figures.follow(self._store.catalog.aliases)

    async def hold_version(self, upload: str, version: Version) -> str:
        return await self._in_thread(self._store.versions.hold, upload, version)

    async def release_version(self, digest: str) -> None:
        await self._in_thread(self._store.versions.release, digest)

    async def scan_storage(self) -> None:
        self._storage_report = await self._folder.scan_storage(self._not_lasting) or self._storage_report

    # For the command that starts and stops the server

    async def warnings(self) -> tuple[str, ...]:
        await self.scan_storage()
        await self._scan_catalog()
        return self._store.catalog.warnings

    async def drain(self) -> bool:
        """Have every ingress replica refuse new work, and return whether any is still busy."""
        now, polls = time.monotonic(), self._polls.recent().values()
        self._draining_since = since = self._draining_since or now
        has_requests = any(any(map(any, poll.report.counts.values())) for poll in polls)
        may_take_requests = any(poll.time < since + REPORT_PERIOD_S for poll in polls)
        await self._alias_figures.save()
        if has_requests or may_take_requests:
            self._save_deadline = now + _REPLICA_TIMEOUT_S  # a full disk must not keep the server running
            return True
        return now < self._save_deadline and any(poll.report.has_unsaved_records for poll in polls)

    def _model_changed_by(self, change: Change) -> str | None:
        """Return the model that may need another deployment after a change."""
        match change:
            case SetModel(name) | SetLoaded(name):
                return name
            case AddVersion(name) | SetVersion(name) if name in self._store.config.routers:
                return name
        return None

    async def _change_model(self, model: str, change: Change) -> None:
        """Load the model as the change would have it, and only then save the change.

        A model's changes run one at a time. Removing or unloading it abandons one that is still loading.
        """
        match change:
            case SetModel(spec=None) | SetLoaded(loaded=False) if model in self._abandon:
                if is_served := model in self._store.catalog.specs:
                    await self._in_thread(self._store.preview, change)  # it may be refused
                if loading := self._abandon.pop(model, None):
                    loading.reschedule(0)
                if loading and not is_served:
                    return
        async with self._model_locks[model]:
            catalog = await self._in_thread(self._store.preview, change)
            try:
                async with (
                    asyncio.timeout(None) as self._abandon[model],
                    self._deployer.rollout(model, catalog),
                ):
                    self._abandon.pop(model, None)
                    await asyncio.to_thread(self._store.apply, change)
            except TimeoutError:
                raise Conflict(f"'{model}' was removed or unloaded while this change was loading.") from None
            finally:
                self._abandon.pop(model, None)
        await self._deployer.reconcile()

    def _has_propagated(self, caller: str, change: Change) -> bool:
        catalog = self._store.catalog
        if not self._polls.others_have(catalog.version, caller):
            return False
        if isinstance(change, SetPower):
            reports = self._reports.of(self._deployer.serving(change.generator)).values()
            return all(
                each.power_percent in (None, catalog.power_percents[change.generator]) for each in reports
            )
        return True

    async def _refresh(self) -> None:
        await self._deployer.refresh()
        ingress = self._deployer.statuses.get(INGRESS)
        self._polls.running = ingress.running if ingress else set()

    async def _scan_and_sleep(self) -> None:
        """Scan storage and the watched folders, and then sleep so long that this takes 2% of a core."""
        await self._alias_figures.save()
        is_starting = any(
            each.phase == "loading" for each in self._deployer.states(self._store.catalog).values()
        )
        if self._storage_report or not is_starting:  # starting storage would take CPU time from the models
            await self.scan_storage()
        start = time.process_time()
        await self._scan_catalog()
        self._not_lasting = await asyncio.to_thread(self._folder.why_not_lasting)  # a node may have joined
        await asyncio.sleep(min(50 * (time.process_time() - start), 30))

    async def _scan_catalog(self) -> None:
        await asyncio.to_thread(self._store.scan, (self._storage_report or StorageReport()).warnings)
        for warning in self._store.catalog.warnings:
            if warning not in self._logged:
                logger.warning(warning)
        self._logged = set(self._store.catalog.warnings)

    async def _in_thread(self, work: Callable[..., Result], *args: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)


class ControllerClient(Client):
    adapters_to_load = remote(Controller.adapters_to_load)
    report = remote(Controller.report)
    stored_versions = remote(Controller.stored_versions)
    storage_actor = remote(Controller.storage_actor)
    snapshot = remote(Controller.snapshot)
    sign_off = remote(Controller.sign_off)
    metrics = remote(Controller.metrics)
    look_up = remote(Controller.look_up)
    inspect = remote(Controller.inspect)
    plan_model = remote(Controller.plan_model)
    change = remote(Controller.change)
    hold_version = remote(Controller.hold_version)
    release_version = remote(Controller.release_version)
    scan_storage = remote(Controller.scan_storage)
    warnings = remote(Controller.warnings)
    drain = remote(Controller.drain)
