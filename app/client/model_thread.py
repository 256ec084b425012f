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
from app.kernels.memory import return_memory

if TYPE_CHECKING:
    from app.client.backend import LocalBackend

logger = logging.getLogger(__name__)
LOCAL_KEY = "local"  # the admin routes want one, though nobody outside the process can reach them


@dataclass(frozen=True)
class RunningEngine:
    """A loaded model, with the HTTP application and the event loop that serve it."""

    backend: "LocalBackend"
    app: ASGIApp
    loop: asyncio.AbstractEventLoop
    seconds: float


class ModelThread:
    """Owns the thread of one `LocalClient`. Any thread may call it, and a failed load is retried on use."""

    def __init__(self, config: Config) -> None:
        self.loaded: RunningEngine | None = None
        self.error: str | None = None
        self._config = config
        self._lock = threading.RLock()  # `stop` may be called by the garbage collector
        self._stopped = Future[None]()
        self._load_ended = threading.Event()  # set when the latest load has succeeded or failed
        self._awaited = threading.Event()  # set when a caller waits for that load, and so runs no torch
        self._paused = False  # whether the load is paused until then
        self._thread: threading.Thread | None = None
        self._pid: int | None = None  # the id of the process that started the thread

    @property
    def state(self) -> str:
        if self._stopped.done():
            return "closed"
        if self._thread and not self._load_ended.is_set():
            return "downloaded" if self._paused else "loading"
        return "ready" if self.loaded else "failed" if self.error else "unloaded"

    def load(self, awaited: bool) -> threading.Event:
        """Start loading if need be, and return an event that is set when the load has ended."""
        if self._pid not in (None, os.getpid()):
            raise ModelUnavailable("This client was loaded before a fork. Make a new one in each process.")
        if not threading.main_thread().is_alive():  # Python has shut its thread pools down
            raise ModelUnavailable("The script has ended. Join your threads before its last line.")
        # This takes seconds, but cannot run in the background: transformers breaks concurrent imports.
        import app.client.backend  # noqa: F401

        with self._lock:
            if self._stopped.done():
                raise ModelUnavailable("This client is closed.")
            if self.state in ("unloaded", "failed"):
                self._pid, self._load_ended, self.error = os.getpid(), threading.Event(), None
                self._awaited.clear()
                self._thread = threading.Thread(target=self._run, name="roundhouse", daemon=True)
                self._thread.start()
                atexit.register(self.close)
            if awaited:
                self._awaited.set()
            return self._load_ended

    def ready(self) -> RunningEngine:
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

        with self._lock:  # so that the loop has it before any stop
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
        return_memory(may_be_frozen=False)  # whatever is frozen is the user's
        atexit.unregister(self.close)
        self._load_ended.set()

    def _load_and_serve(self, state_dir: Path) -> None:
        start = time.monotonic()
        from app.client.backend import LocalBackend, ModelFolders
        from app.http.application import create_app
        from app.http.batches.runner import BatchRunner

        async def serve() -> None:
            with closing(backend.generator):  # while the loop is still there for its last events
                await backend.preload()
                app, loop = create_app(backend.gateway, None, LOCAL_KEY), asyncio.get_running_loop()
                self.loaded = RunningEngine(backend, app, loop, round(time.monotonic() - start, 2))
                self._load_ended.set()
                watcher = asyncio.gather(backend.watch(), BatchRunner(app, backend.gateway).run())
                await asyncio.wrap_future(self._stopped)
                requests = asyncio.all_tasks() - {asyncio.current_task()}
                for task in requests:
                    task.cancel()
                await asyncio.gather(watcher, *requests, return_exceptions=True)
                del app.state.gateway  # FastAPI's caches keep an application for ever

        folders = ModelFolders.fetch(self._config)
        if folders.built_by_transformers:
            start += self._pause_until_awaited()
        if not self._stopped.done():
            backend = LocalBackend(self._config, folders, state_dir)
            asyncio.run(serve())

    def _pause_until_awaited(self) -> float:
        """Block until a caller waits for the model, and return for how many seconds."""
        self._paused, start = not self._awaited.is_set(), time.monotonic()
        self._awaited.wait()
        self._paused = False
        return time.monotonic() - start
