"""What every request passes before a route sees it: the key, the size limit, the watch for a disconnect."""

import asyncio

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.api.failures import respond, route_path
from app.api.keys import Keys
from app.errors import RequestTooLarge, RoundhouseError

# Probes carry no key, and neither does a browser that opens the API reference.
_OPEN_ROUTES = ("/health", "/ready", "/docs", "/openapi.json")


class Guard:
    """Plain ASGI, because Starlette's BaseHTTPMiddleware hides disconnects."""

    def __init__(self, app: ASGIApp, keys: Keys, max_mib: float) -> None:
        self._app = app
        self._keys = keys
        self._max_mib = max_mib

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            if route_path(scope) not in _OPEN_ROUTES:
                self._keys.check_client(request)
            body = await self._read(request)
        except RoundhouseError as error:
            response = await respond(request, error)
            await response(scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            await self._serve_while_connected(scope, body, receive, send)

    async def _read(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("Content-Length", 0)))
        body = bytearray()
        async for chunk in request.stream():  # a chunked body declares no length
            body += chunk
            self._check_size(len(body))
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self._max_mib * 2**20:
            raise RequestTooLarge(f"The request body is over the limit of {self._max_mib:g} MiB.")

    async def _serve_while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Serve cancels on a disconnect too, but a client can switch that off with a header."""
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self._app(scope, replay.get, send))
        disconnect = asyncio.ensure_future(receive())  # after the body, no other message can come
        try:
            await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            work.cancel()
        if work.done():
            work.result()
