"""The console in Chromium, over the scripted backend. tests/e2e/test_console.py has it over real models."""

import asyncio
import socket
import threading
from contextlib import ExitStack

import pytest
import uvicorn

from app.http.application import create_app
from app.messages import Delta, Started
from tests.console.browser import chromium, watched_page
from tests.http.conftest import ScriptedBackend, make_gateway
from tests.servers import eventually


class PausingBackend(ScriptedBackend):
    """At a `threading.Event` among its events, it waits for the test to set that."""

    def __init__(self):
        super().__init__()
        self.open_streams = 0

    async def generate(self, request, on_release):
        self.open_streams += 1
        try:
            async for event in super().generate(request, on_release):
                if not isinstance(event, threading.Event):
                    yield event
                    continue
                while not event.is_set():
                    await asyncio.sleep(0.01)
        finally:
            self.open_streams -= 1


def halting(backend, after=1):
    """Have replies stop after this many of their two deltas, until the result is set."""
    go_on = threading.Event()
    backend.events = [Started("abc", 5, 2), Delta("Hel", [1]), Delta("lo", [2, 3], "stop")]
    backend.events.insert(1 + after, go_on)
    return go_on


def last_history(backend, model):
    """The texts of the messages that `model` was last sent."""
    request = [request for request in backend.requests if request.target.model == model][-1]
    return [message["content"] for message in request.prompt.messages]


class Site:
    """The application on a port of its own, under a route prefix as Serve would put it."""

    def __init__(self, gateway, api_key, prefix, admin_key=None):
        self.app, self._prefix, self._port = create_app(gateway, api_key, admin_key), prefix, 0
        self.start()
        self.url = f"http://127.0.0.1:{self._port}{prefix}"

    def start(self):
        async def mounted(scope, receive, send):
            await self.app(scope | {"root_path": self._prefix}, receive, send)

        listener = socket.create_server(("127.0.0.1", self._port))
        self._port = listener.getsockname()[1]
        options = {"lifespan": "off", "ws": "none", "log_config": None, "timeout_graceful_shutdown": 0.1}
        self._server = uvicorn.Server(uvicorn.Config(mounted, loop="asyncio", **options))
        self._thread = threading.Thread(target=self._server.run, args=([listener],))
        self._thread.start()
        eventually(lambda: self._server.started, pause=0.01)

    def stop(self):
        self._server.should_exit = True
        self._thread.join()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def backend():
    return PausingBackend()


@pytest.fixture
def gateway(backend):
    gateway = make_gateway(backend)
    gateway.registry.metrics.side_effect = lambda: dict(gateway.meter.samples)
    return gateway


@pytest.fixture
def visit(browser, gateway):
    """Opens a page. Its `site` is the server."""
    with ExitStack() as stack:

        def visit(path="/", api_key=None, prefix="", admin_key=None, **options):
            site = Site(gateway, api_key, prefix, admin_key)
            stack.callback(site.stop)
            page = stack.enter_context(watched_page(browser, site.url + path, **options))
            page.site = site
            return page

        yield visit
