"""The registry deployment, which owns the catalog and tracks the state of every model."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ray import serve
from ray.exceptions import RayError

from app.config import INGRESS, Config
from app.deployments.polls import PollTracker
from app.deployments.ray_patches import confine_to_loopback
from app.deployments.reports import ReplicaReport, ReportReply, ReportTracker
from app.deployments.state_dir import RegistryFolder
from app.deployments.storage import start_storage
from app.deployments.watcher import ReplicaWatcher
from app.errors import Forbidden, as_value
from app.messages import Result
from app.metrics import Meter, MetricSamples
from app.registry.alias_figures import AliasFigures
from app.registry.catalog import AdapterEntry, Version
from app.registry.changes import Change, RevokeKey, SetLoaded, SetPower, VersionChange
from app.registry.rpc import Client, remote
from app.registry.state import DesiredState, IngressReport, RegistrySnapshot
from app.registry.storage import StorageReport
from app.registry.store import CatalogStore

logger = logging.getLogger("ray.serve")
REPORT_PERIOD_S = 1.0
POLL_TIMEOUT_S = 3.0
_REPLICA_TIMEOUT_S = 5 * REPORT_PERIOD_S  # after which a change no longer waits for a replica


async def poll_registry(call: Callable[[], Awaitable[None]]) -> None:
    """Repeat a call to the registry for ever. The caller keeps serving while the registry restarts."""
    while True:
        await asyncio.sleep(REPORT_PERIOD_S)
        try:
            await call()
        except Exception as error:
            logger.warning("The registry did not answer: %r", error)


class RegistryReplica:
    """The registry's only replica. Model replicas report to it and ingress replicas poll it, every second.

    Only stored responses and gRPC's selections put it on a request's path. A restart loses the responses. It
    then reads the catalog from disk, and the next polls and reports restore the rest.
    """

    def __init__(self, config: Config, origin: str, revisions: dict[str, str | None]) -> None:
        confine_to_loopback()
        self._app, self._config = serve.get_replica_context().app_name, config
        self._folder = RegistryFolder(config, origin, self._app)
        self._not_lasting = self._folder.why_not_lasting()
        self._store = CatalogStore(config, self._folder.path, revisions)
        self._storage = start_storage(config, self._folder.path, self._not_lasting)
        self._storage_report = StorageReport()
        self._logged: set[str] = set()
        self._log_warnings()
        self._meter = Meter()
        self._alias_figures = AliasFigures(self._meter, self._folder.path, self._store.catalog.aliases)
        self._reports = ReportTracker(self._meter)
        self._watcher = ReplicaWatcher(self._app)
        self._file_threads = ThreadPoolExecutor(32)  # for the stores. Adapters may have to be downloaded
        self._polls = PollTracker(_REPLICA_TIMEOUT_S)
        self._draining_since: float | None = None
        self._save_deadline = 0.0
        self._scan: asyncio.Task[None] | None = None

    async def call(self, method: str, *args: Any) -> Any:
        """Answer a `ControllerClient`."""
        return await as_value(getattr(self, method)(*args))

    # For model replicas

    async def desired_state(self, deployment: str) -> DesiredState:
        catalog, generator = self._store.catalog, self._config.generators.get(deployment)
        preload = catalog.preloaded(deployment, generator.preload if generator else False)
        return DesiredState(
            catalog.desired_load_id(deployment), preload, catalog.router_folders.get(deployment)
        )

    async def report(self, deployment: str, replica: str, report: ReplicaReport) -> ReportReply:
        self._reports.add(deployment, replica, report)
        self._watcher.heard_from(replica)
        catalog = self._store.catalog
        desired = catalog.desired_load_id(deployment)
        is_served = any(each.is_ready(desired) and not each.error for each in self._reports.of(deployment))
        return ReportReply(desired, is_served, catalog.power_percents.get(deployment))

    async def report_failure(self, deployment: str, cause: str) -> None:
        self._reports.errors[deployment] = cause

    # For ingress replicas

    async def snapshot(self, ingress: str, report: IngressReport, samples: MetricSamples) -> RegistrySnapshot:
        """Answer an ingress replica's poll. The catalog is left out if the caller has its version."""
        self._polls.add(ingress, report)
        self._meter.merge(samples)
        if self._scan is None or self._scan.done():
            self._scan = asyncio.create_task(self._scan_and_sleep())
        self._watcher.heard_from(ingress)
        deployments = await self._watcher.deployments()
        catalog = self._store.catalog
        self._polls.running = deployments[INGRESS].running if INGRESS in deployments else set()
        return RegistrySnapshot(
            self._reports.states(deployments, catalog),
            None if catalog.version == report.version else catalog,
            self._polls.peers_of(ingress),
            draining=self._draining_since is not None,
            has_batches=self._storage_report.has_batches,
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
        await self._read_files(self._store.look_up, name)
        return self._store.catalog.version

    async def inspect(self, adapter: AdapterEntry) -> AdapterEntry:
        return await self._read_files(self._store.inspect, adapter)

    async def change(self, ingress: str, change: Change) -> None:
        """Apply a change, and wait until the replicas that it affects have it. The caller polls next."""
        if self._not_lasting and not isinstance(change, RevokeKey):  # a key from before can always be revoked
            raise Forbidden(self._not_lasting)
        await asyncio.to_thread(self._store.apply, change)
        deadline = time.monotonic() + _REPLICA_TIMEOUT_S
        while not self._has_propagated(ingress, change) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        self._alias_figures.follow(self._store.catalog.aliases)

    async def hold_version(self, upload: str, version: Version) -> str:
        return await self._read_files(self._store.versions.hold, upload, version)

    async def release_version(self, digest: str) -> None:
        await self._read_files(self._store.versions.release, digest)

    async def stored_versions(self) -> tuple[str, set[str]]:
        return await self._read_files(self._store.versions.stored)

    async def scan_storage(self) -> None:
        with suppress(RayError):  # Ray restarts it
            self._storage_report = await self._storage.scan.remote(self._not_lasting)

    async def storage_actor(self) -> Any:
        return self._storage

    # For the command that starts and stops the server

    async def warnings(self) -> tuple[str, ...]:
        await self.scan_storage()
        return tuple(dict.fromkeys((*self._storage_report.warnings, *self._store.catalog.warnings)))

    async def drain(self) -> int:
        """Have every ingress replica refuse new work. Returns 0 once all requests are over and saved."""
        self._draining_since = self._draining_since or time.monotonic()
        notified_by = self._draining_since + REPORT_PERIOD_S
        polls, now = self._polls.recent().values(), time.monotonic()
        requests = sum(
            max(poll.time < notified_by, sum(map(sum, poll.report.counts.values()))) for poll in polls
        )
        await self._alias_figures.save()
        if requests:
            self._save_deadline = now + _REPLICA_TIMEOUT_S  # a full disk must not keep the server running
        return requests or (
            now < self._save_deadline and any(poll.report.has_unsaved_records for poll in polls)
        )

    async def _read_files(self, read: Callable[..., Result], *args: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._file_threads, read, *args)

    def _has_propagated(self, caller: str, change: Change) -> bool:
        catalog = self._store.catalog
        if not self._polls.others_have(catalog.version, caller):
            return False
        if isinstance(change, SetLoaded | VersionChange):  # an adapter's name has no replicas
            model = change.model if isinstance(change, SetLoaded) else change.name
            desired = catalog.desired_load_id(model)
            return all(report.load_id == desired for report in self._reports.of(model))
        if isinstance(change, SetPower):
            percent = catalog.power_percents[change.generator]
            return all(each.power_percent in (None, percent) for each in self._reports.of(change.generator))
        return True

    def _log_warnings(self) -> None:
        for warning in self._store.catalog.warnings:
            if warning not in self._logged:
                logger.warning(warning)
        self._logged = set(self._store.catalog.warnings)

    async def _scan_and_sleep(self) -> None:
        """Scan the watched folders, and then sleep long enough that scanning takes 2% of a core."""
        await self._alias_figures.save()
        await self.scan_storage()
        start = time.process_time()
        await asyncio.to_thread(self._store.scan, self._storage_report.warnings)
        self._log_warnings()
        self._not_lasting = await asyncio.to_thread(self._folder.why_not_lasting)  # a node may have joined
        await asyncio.sleep(min(50 * (time.process_time() - start), 30))


class ControllerClient(Client):
    snapshot = remote(RegistryReplica.snapshot)
    sign_off = remote(RegistryReplica.sign_off)
    metrics = remote(RegistryReplica.metrics)
    look_up = remote(RegistryReplica.look_up)
    inspect = remote(RegistryReplica.inspect)
    change = remote(RegistryReplica.change)
    hold_version = remote(RegistryReplica.hold_version)
    release_version = remote(RegistryReplica.release_version)
    stored_versions = remote(RegistryReplica.stored_versions)
    scan_storage = remote(RegistryReplica.scan_storage)
    storage_actor = remote(RegistryReplica.storage_actor)
