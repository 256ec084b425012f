"""The registry: the catalog's keeper, and what Serve and the replicas say of each deployment.

It is off the request path. After a restart it reads the catalog from disk, and hears the rest within seconds.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from ray import serve

from app.config import INGRESS, Config
from app.deployments import controller
from app.deployments.loopback import confine_to_loopback
from app.deployments.reports import Report, Reports
from app.errors import RoundhouseError, as_value
from app.gateway.backend import Load, View
from app.messages import AdapterFiles
from app.metrics import Meter, Tallies
from app.registry.catalog import Adapter, Change, SetLoaded
from app.registry.store import Keeper

logger = logging.getLogger("ray.serve")
REPORT_PERIOD_S = 1.0
_SILENCE_S = 5 * REPORT_PERIOD_S  # after which a change no longer waits for a replica


async def keep_in_touch(call: Callable[[], Awaitable[None]]) -> None:
    """Repeat a call to the registry for ever. The caller goes on serving while the registry restarts."""
    while True:
        await asyncio.sleep(REPORT_PERIOD_S)
        try:
            await call()
        except Exception as error:
            logger.warning("The registry did not answer: %r", error)


@dataclass(frozen=True)
class _Follower:
    """What an ingress replica last said, and when."""

    version: str | None  # of its catalog
    load: Load
    at: float


class Registry:
    def __init__(self, config: Config, state_dir: Path, revisions: dict[str, str | None]) -> None:
        confine_to_loopback()
        self._app, self._config = serve.get_replica_context().app_name, config
        self._keeper = Keeper(config, state_dir, revisions)
        self._meter = Meter()
        self._reports = Reports(self._meter)
        self._followers: dict[str, _Follower] = {}
        self._draining_since: float | None = None
        self._scan: asyncio.Task[None] | None = None

    # For model replicas

    async def orders(self, deployment: str) -> tuple[int | None, list[AdapterFiles]]:
        """Which load a new replica should serve, and the adapters that it should have ready."""
        catalog, generator = self._keeper.catalog, self._config.generators.get(deployment)
        return catalog.wanted_load(deployment), catalog.preloaded(
            deployment, generator.preload if generator else False
        )

    async def report(self, deployment: str, replica: str, report: Report) -> tuple[int | None, bool]:
        """The load that it should serve, and whether any replica does."""
        self._reports.add(deployment, replica, report)
        wanted = self._keeper.catalog.wanted_load(deployment)
        return wanted, any((r.phase, r.load) == ("ready", wanted) for r in self._reports.of(deployment))

    async def report_failure(self, deployment: str, cause: str) -> None:
        self._reports.errors[deployment] = cause

    # For ingress replicas

    async def view(self, ingress: str, version: str | None, load: Load, tallies: Tallies) -> View:
        """The catalog is left out if the caller has this `version` of it."""
        self._followers[ingress] = _Follower(version, load, time.monotonic())
        self._meter.merge(tallies)
        if self._scan is None or self._scan.done():
            self._scan = asyncio.create_task(self._scan_and_rest())
        deployments = (await asyncio.to_thread(controller.applications))[self._app].deployments
        catalog, serving = (
            self._keeper.catalog,
            deployments[INGRESS].running if INGRESS in deployments else set(),
        )
        return View(
            self._reports.states(deployments, catalog),
            None if catalog.version == version else catalog,
            [other.load for key, other in self._heard().items() if key != ingress and key in serving],
            draining=self._draining_since is not None,
        )

    async def tallies(self, more: Tallies) -> Tallies:
        self._meter.merge(more)
        return dict(self._meter.tallies)

    async def look_up(self, name: str) -> str:
        await asyncio.to_thread(self._keeper.look_up, name)
        return self._keeper.catalog.version

    async def inspect(self, adapter: Adapter) -> Adapter | RoundhouseError:
        return await as_value(asyncio.to_thread(self._keeper.inspect, adapter))

    async def change(self, ingress: str, change: Change) -> RoundhouseError | None:
        """Returns when all whom it concerns have it, but for the caller, who asks next."""
        if error := await as_value(asyncio.to_thread(self._keeper.apply, change)):
            return error
        deadline = time.monotonic() + _SILENCE_S
        while not self._has_spread(ingress, change) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        return None

    # For whoever stops the server

    async def drain(self) -> int:
        """Have every ingress replica refuse new work. Returns how many requests may still be open."""
        self._draining_since = self._draining_since or time.monotonic()
        heard_by = self._draining_since + REPORT_PERIOD_S
        return sum(
            max(follower.at < heard_by, sum(map(sum, follower.load.values())))
            for follower in self._heard().values()
        )

    def _heard(self) -> dict[str, _Follower]:
        recently = time.monotonic() - _SILENCE_S
        self._followers = {
            key: follower for key, follower in self._followers.items() if follower.at > recently
        }
        return self._followers

    def _has_spread(self, caller: str, change: Change) -> bool:
        catalog = self._keeper.catalog
        if any(other.version != catalog.version for key, other in self._heard().items() if key != caller):
            return False
        if isinstance(change, SetLoaded):
            return all(r.load == catalog.wanted_load(change.model) for r in self._reports.of(change.model))
        return True

    async def _scan_and_rest(self) -> None:
        """However many folders there are, watching them takes a fiftieth of a core."""
        began = time.process_time()
        await asyncio.to_thread(self._keeper.scan)
        await asyncio.sleep(min(50 * (time.process_time() - began), 30))
