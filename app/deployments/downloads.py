"""Copies pushed versions from the registry to a node that does not share its disk."""

import asyncio
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray.serve.handle import DeploymentHandle

from app.deployments.registry_client import RegistryConnection
from app.registry.versions import CHUNK_BYTES, VersionStore
from app.sources import pushed


def download_from_registry(
    find_registry: Callable[[], DeploymentHandle[Any]], loop: asyncio.AbstractEventLoop
) -> None:
    """Let this process's threads fetch pushed versions. The calls to the registry run on `loop`."""

    async def send(*args: Any) -> Any:
        return await RegistryConnection(find_registry()).call("run", *args)

    def call(*args: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(send(*args), loop).result()

    def download(digest: str, folder: Path) -> None:
        for name, size in call(VersionStore.sizes, digest).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                for offset in range(0, size, CHUNK_BYTES):
                    file.write(call(VersionStore.read, digest, name, offset))

    pushed.download = download


def start_loop() -> asyncio.AbstractEventLoop:
    """Run an event loop on a thread of its own, for an actor that has none."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
