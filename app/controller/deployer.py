"""Gives each of the catalog's models a deployment, and replaces it when the model changes.

A deployment never changes what it serves. A model's new version gets a new one, which takes over once its
replicas have loaded. The old one is deleted when no ingress replica uses it any more.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from app.config import INGRESS
from app.config.spec import ModelSpec, digest_of
from app.controller.cluster import VERSION_MARK, Cluster, DeploymentStatus, Room, model_of
from app.controller.reports import ReportTracker
from app.errors import DependencyConflict, InvalidRequest, RoundhouseError
from app.messages import AdapterFiles
from app.registry.catalog import Catalog
from app.registry.state import ModelState
from app.registry.store import CatalogStore

logger = logging.getLogger("ray.serve")
POLL_S = 0.25
_MAX_TRIED_ADAPTERS = 16
_PAUSED_STREAMS_S = 30  # for which they delay a version that has no room. They may never get a slot again


@dataclass
class _Rollout:
    """A model's new version, which is not in the catalog yet."""

    deployment: str
    adapters: list[AdapterFiles]  # those that its replicas load before they count as ready
    stops_old_first: bool = False


class Deployer:
    """Keeps Serve's deployments in line with the catalog."""

    def __init__(
        self, cluster: Cluster, store: CatalogStore, reports: ReportTracker, is_in_use: Callable[[str], bool]
    ) -> None:
        self._is_in_use = is_in_use  # whether an ingress replica may need a deployment
        self.statuses: dict[str, DeploymentStatus] = {}
        self._cluster, self._store, self._reports = cluster, store, reports
        self._rollouts: dict[str, _Rollout] = {}  # by model
        self._errors: dict[str, str] = {}  # of a failed reload or update, by the deployment that stays
        # These two record our calls to Serve. Applying the config again undoes them.
        self._scaling: dict[str, dict[str, Any] | None] = {}  # by deployment. None: that of a rollout
        self._deleted: set[str] = set()
        self._deployed_at: float | None = None
        self._lock = asyncio.Lock()
        self._room_lock = asyncio.Lock()  # so that no other change takes the room that one has found or made

    async def refresh(self) -> None:
        """Fetch the status of the deployments, and the config's `deployments` if it was applied again."""
        status = await self._cluster.status()
        if status.deployed_at != self._deployed_at:
            if (options := await self._cluster.configured_options()) is not None:
                await asyncio.to_thread(self._store.configure, self._store.configured.with_options(options))
            self._scaling, self._deleted, self._deployed_at = {}, set(), status.deployed_at
        self.statuses = {name: each for name, each in status.deployments.items() if name not in self._deleted}

    def deployment_for(self, model: str, catalog: Catalog) -> str | None:
        """Return the deployment that serves a catalog's model, or None if that is unloaded or removed.

        The config's own deployment has the model's name, and is used for as long as it fits.
        """
        if model not in catalog.specs or model in catalog.unloaded:
            return None
        digest, loads = catalog.specs[model].replica_digest, catalog.loads.get(model, 0)
        own = f"{model}{VERSION_MARK}{digest_of([digest, loads])[:8]}"
        configured = self._store.configured.specs.get(model)
        fits = configured and configured.replica_digest == digest and model in self.statuses
        is_reload = loads != self._store.catalog.loads.get(model, 0)
        return model if fits and own not in self.statuses and not is_reload else own

    def serving(self, model: str) -> str | None:
        """Return the deployment that takes a model's new requests."""
        rollout = self._rollouts.get(model)
        return (
            None if rollout and rollout.stops_old_first else self.deployment_for(model, self._store.catalog)
        )

    def adapters_to_load(self, model: str, deployment: str) -> list[AdapterFiles] | None:
        """Return what a new replica is to preload, or None if its deployment is not wanted."""
        if (rollout := self._rollouts.get(model)) and rollout.deployment == deployment:
            return rollout.adapters
        return self._store.catalog.preloaded(model) if deployment == self.serving(model) else None

    def states(self, catalog: Catalog) -> dict[str, ModelState]:
        states, replica_ids = {}, self._reports.replica_ids(self.statuses)
        for model in catalog.specs:
            ids = frozenset(replica_ids.get(model, ()))
            state = self._state(model, serving := self.serving(model))
            if model in catalog.unloaded:
                state = replace(state, phase="unloading" if ids else "unloaded")
            state = replace(state, error=state.error or self._errors.get(serving or ""))
            own = frozenset(name for name in self.statuses if model_of(name) == model)
            states[model] = replace(
                state, replica_ids=ids, deployments=own, is_changing=model in self._rollouts
            )
        return states

    async def reconcile(self) -> None:
        """Add the deployments that are missing, update their scaling, and delete those that are not used."""
        async with self._lock:
            catalog, configured = self._store.catalog, self._store.configured.specs
            serving = {model: self.serving(model) for model in catalog.specs}
            loading = {rollout.deployment for rollout in self._rollouts.values()}
            for deployment in (self.statuses.keys() | self._scaling.keys()) - self._wanted():
                if not self._is_in_use(deployment) and deployment not in self._wanted():  # we may have waited
                    await self._delete(deployment)
            for model, name in serving.items():
                spec, as_built = catalog.specs[model], configured[model].scaling if name == model else None
                if name and name not in loading and self._scaling.get(name, as_built) != spec.scaling:
                    try:
                        await self._cluster.deploy(name, spec)
                    except InvalidRequest as error:  # it must not hold up the other models
                        self._errors[name] = error.message
                    self._deleted.discard(name)
                    self._scaling[name] = spec.scaling

    @asynccontextmanager
    async def rollout(self, model: str, catalog: Catalog) -> AsyncIterator[None]:
        """Load a model as a future catalog has it, for a block that then makes that the present one.

        The old version serves until then, unless there is no room for both. If loading or the block fails,
        the old version stays or comes back.
        """
        new, old = self.deployment_for(model, catalog), self.serving(model)
        if new is None or new == old:
            await self._check_can_scale(model, catalog)
            yield
            return
        new_adapters = catalog.new_adapters(self._store.catalog).values()
        tried = [each.files for each in new_adapters if each.files][:_MAX_TRIED_ADAPTERS]
        rollout = self._rollouts[model] = _Rollout(new, catalog.preloaded(model) + tried)
        room_lock = AsyncExitStack()
        try:
            if old:  # it may have to stop first, and its requests should not wait for a download
                await self._cluster.prefetch(catalog.specs[model])
            await room_lock.enter_async_context(self._room_lock)
            replicas = await self._start(model, rollout, old, catalog)
            if not rollout.stops_old_first:
                await room_lock.aclose()
            await self._wait_until_loaded(model, new, replicas, catalog)
            self._check_adapters(new, tried)
            yield
        except BaseException as error:
            async with self._lock:
                await self._delete(new)
            if (
                old
                and isinstance(error, InvalidRequest)
                and catalog.specs[model] == self._store.catalog.specs[model]
            ):
                self._errors[old] = error.message
            if rollout.stops_old_first and old and isinstance(error, RoundhouseError):
                await self._bring_back(model, old)
            raise
        finally:
            del self._rollouts[model]
            await room_lock.aclose()

    async def _check_can_scale(self, model: str, catalog: Catalog) -> None:
        spec, present = catalog.specs.get(model), self._store.catalog.specs.get(model)
        if spec and present and spec.options.get("num_replicas") != present.options.get("num_replicas"):
            await self._cluster.room_for(spec, present, self._state(model, self.serving(model)).replicas)

    async def _start(self, model: str, rollout: _Rollout, old: str | None, catalog: Catalog) -> int:
        """Deploy a new version, and return how many of its replicas must have loaded before it takes over."""
        old_replicas = len(self.statuses[old].replicas) if old in self.statuses else 0
        room = await self._find_room(model, catalog.specs[model], old_replicas)
        has_memory = all(report.fits_twice for report in self._reports.of(old).values())
        if old and room.fits_instead and not (room.beside and has_memory):
            logger.warning("There is no room for two versions of '%s', so its requests will wait.", model)
            rollout.stops_old_first = True
            await self._stop(old)
        await self._deploy(rollout.deployment, model, catalog, max(1, old_replicas))
        return 1 if rollout.stops_old_first else max(1, room.beside)

    async def _stop(self, deployment: str) -> None:
        """Delete a deployment that takes no new requests, and wait until its replicas have drained."""
        deadline = time.monotonic() + _PAUSED_STREAMS_S
        while self._is_in_use(deployment) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)
        async with self._lock:
            await self._delete(deployment)
        while self._reports.of(deployment):
            await asyncio.sleep(POLL_S)

    async def _find_room(self, model: str, spec: ModelSpec, old_replicas: int) -> Room:
        """Find room for a new version. If it is lacking, first wait for replicas that are being stopped."""
        deadline = time.monotonic() + spec.config.cold_start_timeout_s
        old = self._store.catalog.specs.get(model)
        while self._reports.deployments() - self._wanted() and time.monotonic() < deadline:
            with suppress(DependencyConflict):
                if (room := await self._cluster.room_for(spec, old, old_replicas)).beside:
                    return room
            await asyncio.sleep(POLL_S)
        return await self._cluster.room_for(spec, old, old_replicas)

    def _wanted(self) -> set[str | None]:
        loading = (rollout.deployment for rollout in self._rollouts.values())
        return {INGRESS, *map(self.serving, self._store.catalog.specs), *loading}

    async def _bring_back(self, model: str, old: str) -> None:
        """Load the version again that was stopped to make room."""
        catalog = self._store.catalog
        name = self.deployment_for(model, catalog) or old
        self._rollouts[model] = _Rollout(name, catalog.preloaded(model))
        await self._deploy(name, model, catalog, 1)
        with suppress(InvalidRequest):  # `/status` shows it
            await self._wait_until_loaded(model, name, 1, catalog)

    async def _wait_until_loaded(self, model: str, deployment: str, replicas: int, catalog: Catalog) -> None:
        """Wait for as long as a replica is loading, since it may have much to download."""
        timeout_s, last_seen = catalog.specs[model].config.cold_start_timeout_s, time.monotonic()
        while True:
            await self.refresh()
            state, status = self._state(model, deployment), self.statuses.get(deployment)
            if state.error:
                raise InvalidRequest(f"'{model}' failed to load, so nothing was changed: {state.error}")
            if status and state.info and state.replicas >= min(replicas, status.target_replicas or 1):
                return
            if any(not report.info for report in self._reports.of(deployment).values()):
                last_seen = time.monotonic()
            elif timeout_s and time.monotonic() - last_seen > timeout_s:
                raise InvalidRequest(
                    f"Ray did not start '{model}' within cold_start_timeout_s ({timeout_s:g} s), so nothing "
                    f"was changed. {status.message if status else ''}"
                )
            await asyncio.sleep(POLL_S)

    def _check_adapters(self, deployment: str, adapters: list[AdapterFiles]) -> None:
        for report in self._reports.of(deployment).values():
            for files in adapters:
                if (state := report.adapters.get(files.digest)) and state.phase == "failed":
                    raise InvalidRequest(f"{files.source} cannot be served: {state.note}", "adapters")

    def _state(self, model: str, deployment: str | None) -> ModelState:
        return self._reports.state(model, deployment, self.statuses.get(deployment or ""))

    async def _deploy(self, deployment: str, model: str, catalog: Catalog, min_replicas: int) -> None:
        async with self._lock:
            self._reports.forget(deployment)
            self._scaling[deployment] = None
            await self._cluster.deploy(deployment, catalog.specs[model], min_replicas)
            self._deleted.discard(deployment)

    async def _delete(self, deployment: str) -> None:
        await self._cluster.delete(deployment)
        self._deleted.add(deployment)
        self.statuses.pop(deployment, None)
        self._scaling.pop(deployment, None)
        self._errors.pop(deployment, None)
        self._reports.forget(deployment)
