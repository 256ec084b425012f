"""Copies pushed versions from the registry to a node that does not share its disk, and sweeps its caches."""

import asyncio
import itertools
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from functools import cache
from pathlib import Path
from typing import Any

from ray.serve.handle import DeploymentHandle

from app.deployments.registry_client import RegistryConnection
from app.messages import Result
from app.registry.versions import CHUNK_BYTES
from app.sources import caches, pushed

logger = logging.getLogger("ray.serve")
SWEEP_PERIOD_S = 30.0
_SWEEPS_PER_TRIM = 20
_CALL_TIMEOUT_S = 30


def download_from_registry(
    find_registry: Callable[[], DeploymentHandle[Any]], loop: asyncio.AbstractEventLoop
) -> None:
    """Let this process fetch pushed versions, and start its sweeps. Calls to the registry run on `loop`."""

    @cache
    def registry() -> RegistryConnection:
        return RegistryConnection(find_registry())

    def wait(call: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(call, loop).result(_CALL_TIMEOUT_S)

    def download(digest: str, folder: Path) -> None:
        for name, size in wait(registry().storage.versions.sizes(digest)).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                for offset in range(0, size, CHUNK_BYTES):
                    file.write(wait(registry().storage.versions.read(digest, name, offset)))

    pushed.download = download
    stored = lambda: wait(registry().controller.stored_versions())  # noqa: E731
    threading.Thread(target=_sweep, args=[stored], daemon=True).start()


def _sweep(stored: Callable[[], tuple[str, set[str]]]) -> None:
    """Keep this node's caches free of pruned versions, and within their limits."""
    for count in itertools.count():
        time.sleep(SWEEP_PERIOD_S)
        try:
            for purpose in caches.LIMITS_GB if count % _SWEEPS_PER_TRIM == 0 else ():
                caches.trim(purpose)
            pushed.delete_pruned_copies(stored)
        except Exception as error:  # the registry may be restarting
            logger.warning("The caches were not swept: %r", error)


def start_loop() -> asyncio.AbstractEventLoop:
    """Run an event loop on a thread of its own, for an actor that has none."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
