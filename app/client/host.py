"""The thread that loads a model and then runs the HTTP application on an event loop of its own."""

import asyncio
import atexit
import importlib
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
        self._awaited = threading.Event()  # somebody waits for that load, and so runs no torch meanwhile
        self._held = False  # until then
        self._thread: threading.Thread | None = None
        self._process: int | None = None  # that the thread is in

    @property
    def state(self) -> str:
        if self._stopped.done():
            return "closed"
        if self._thread and not self._settled.is_set():
            return "downloaded" if self._held else "loading"
        return "ready" if self.loaded else "failed" if self.error else "unloaded"

    def load(self, awaited: bool) -> threading.Event:
        """Begin, if need be. The event is set when the load has ended."""
        if self._process not in (None, os.getpid()):
            raise ModelUnavailable("This client was loaded before a fork. Make a new one in each process.")
        if not threading.main_thread().is_alive():  # Python has shut its thread pools down
            raise ModelUnavailable("The script has ended. Join your threads before its last line.")
        # Not before, as it takes seconds. Not in the background, as transformers breaks an import beside it.
        importlib.import_module("app.client.backend")
        with self._lock:
            if self._stopped.done():
                raise ModelUnavailable("This client is closed.")
            if self.state in ("unloaded", "failed"):
                self._process, self._settled, self.error = os.getpid(), threading.Event(), None
                self._awaited.clear()
                self._thread = threading.Thread(target=self._run, name="roundhouse", daemon=True)
                self._thread.start()
                atexit.register(self.close)
            if awaited:
                self._awaited.set()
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
            try:
                await app(scope, receive, send)
            except Exception:
                logger.exception("A request failed.")
                raise

        with self._lock:  # so that the loop has it before it hears of a stop
            loaded = self.ready()
            return asyncio.run_coroutine_threadsafe(serve(loaded.app), loaded.loop)

    def stop(self) -> None:
        with self._lock:
            if not self._stopped.done():
                self._stopped.set_result(None)
            self._awaited.set()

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
        from app.client.backend import Folders, LocalBackend
        from app.http.application import create_app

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

        folders = Folders.fetch(self._config)
        if folders.built_by_transformers:
            began += self._hold()
        if not self._stopped.done():
            backend = LocalBackend(self._config, folders, state_dir)
            asyncio.run(serve())

    def _hold(self) -> float:
        """Returns for how many seconds."""
        self._held, began = not self._awaited.is_set(), time.monotonic()
        self._awaited.wait()
        self._held = False
        return time.monotonic() - began
