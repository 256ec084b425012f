"""The thread that loads a model and then runs the HTTP application on an event loop of its own."""

import asyncio
import atexit
import logging
import os
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Receive, Scope, Send

from app.config import Config
from app.errors import ModelUnavailable, RoundhouseError
from app.memory import return_memory

if TYPE_CHECKING:
    from app.client.backend import LocalBackend

logger = logging.getLogger(__name__)
KEY = "local"  # the admin routes want one, though nobody outside the process can reach them


@dataclass(frozen=True)
class Loaded:
    backend: "LocalBackend"
    app: ASGIApp
    loop: asyncio.AbstractEventLoop
    seconds: float


class Host:
    """Any thread may call it. A load that has failed is tried again at the next use."""

    def __init__(self, config: Config) -> None:
        self.loaded: Loaded | None = None
        self.error: str | None = None
        self._config = config
        self._lock = threading.RLock()  # `stop` may be called by the garbage collector
        self._stopped = Future[None]()
        self._settled = threading.Event()  # the latest load, one way or the other
        self._thread: threading.Thread | None = None
        self._process: int | None = None  # that the thread is in

    @property
    def state(self) -> str:
        if self._stopped.done():
            return "closed"
        if self._thread and not self._settled.is_set():
            return "loading"
        return "ready" if self.loaded else "failed" if self.error else "unloaded"

    def load(self) -> threading.Event:
        """Begin, if need be. The event is set when the load has ended."""
        if self._process not in (None, os.getpid()):
            raise ModelUnavailable("This client was loaded before a fork. Make a new one in each process.")
        with self._lock:
            if self._stopped.done():
                raise ModelUnavailable("This client is closed.")
            if self.state in ("unloaded", "failed"):
                self._process, self._settled, self.error = os.getpid(), threading.Event(), None
                self._thread = threading.Thread(target=self._run, name="roundhouse", daemon=True)
                self._thread.start()
                atexit.register(self.close)
            return self._settled

    def ready(self) -> Loaded:
        with self._lock:
            if self._stopped.done():
                raise ModelUnavailable("This client is closed.")
            if not self.loaded:
                raise ModelUnavailable(
                    f"The model failed to load: {self.error or 'it is being tried again.'}"
                )
            return self.loaded

    def call(self, scope: Scope, receive: Receive, send: Send) -> Future[None]:
        async def serve(app: ASGIApp) -> None:
            await app(scope, receive, send)

        with self._lock:  # so that the loop has it before it hears of a stop
            loaded = self.ready()
            return asyncio.run_coroutine_threadsafe(serve(loaded.app), loaded.loop)

    def stop(self) -> None:
        with self._lock:
            if not self._stopped.done():
                self._stopped.set_result(None)

    def close(self) -> None:
        """End the open requests, and wait until the memory is free."""
        self.stop()
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="roundhouse-") as state_dir:
                self._load_and_serve(Path(state_dir))
        except Exception as error:
            self.error = error.message if isinstance(error, RoundhouseError) else repr(error)
            logger.error("The model failed to load: %s", self.error)
        self.loaded = None
        return_memory()
        atexit.unregister(self.close)
        self._settled.set()

    def _load_and_serve(self, state_dir: Path) -> None:
        began = time.monotonic()
        # Here, as they take seconds: a client is made at once.
        from app.api.application import create_app
        from app.client.backend import LocalBackend

        async def serve() -> None:
            with closing(backend.generator):  # while the loop is still there for its last events
                await backend.preload()
                app, loop = create_app(backend.gateway, None, KEY), asyncio.get_running_loop()
                self.loaded = Loaded(backend, app, loop, round(time.monotonic() - began, 2))
                self._settled.set()
                watcher = asyncio.create_task(backend.watch())
                await asyncio.wrap_future(self._stopped)
                requests = asyncio.all_tasks() - {asyncio.current_task()}
                for task in requests | {watcher}:
                    task.cancel()
                await asyncio.gather(*requests, return_exceptions=True)
                del app.state.gateway  # FastAPI's caches keep an application for ever

        backend = LocalBackend(self._config, state_dir)
        asyncio.run(serve())
