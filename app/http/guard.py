"""What every request passes before a route sees it: the key, the limits, the watch for a disconnect."""

import asyncio
from contextlib import suppress

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.errors import RequestTooLarge, RoundhouseError
from app.gateway.tracing import adopt_id
from app.http.errors import respond, route_path
from app.http.keys import Keys

_OPEN_ROUTES = ("/health", "/ready")  # probes carry no key
MAX_VALUES = 2**21  # in a body, whose parsing holds up every other request
PATIENCE_S = 60.0  # with a client that neither sends nor reads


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
        request = Request(scope, _patient(receive))
        adopt_id(request)
        try:
            if route_path(scope) not in _OPEN_ROUTES:
                self._keys.check_client(request)
            body = await self._read(request)
        except RoundhouseError as error:
            response = await respond(request, error)
            await response(scope, receive, send)
        except (ClientDisconnect, TimeoutError):
            pass
        else:
            await self._serve_while_connected(scope, body, receive, send)

    async def _read(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("Content-Length", 0)))
        body = bytearray()
        async for chunk in request.stream():  # a chunked body declares no length
            body += chunk
            self._check_size(len(body))
        if sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
            raise RequestTooLarge(f"The request body has over {MAX_VALUES} commas and opening brackets.")
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self._max_mib * 2**20:
            raise RequestTooLarge(f"The request body is over the limit of {self._max_mib:g} MiB.")

    async def _serve_while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Serve cancels on a disconnect too, but a client can switch that off with a header."""

        async def send_or_give_up(message: Message) -> None:
            timer = asyncio.get_running_loop().call_later(PATIENCE_S, work.cancel)
            try:
                await send(message)
            finally:
                timer.cancel()

        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self._app(scope, replay.get, send_or_give_up))
        disconnect = asyncio.ensure_future(receive())  # after the body, no other message can come
        try:
            await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            await _end(work)


async def _end(work: asyncio.Future[None]) -> None:
    """Cancel it once and outlast it, or it could send on a closed reply and fail unseen."""
    work.cancel()
    while not work.done():
        with suppress(asyncio.CancelledError):  # the server's own answer to the same disconnect
            await asyncio.wait([work])
    if not work.cancelled():
        work.result()


def _patient(receive: Receive) -> Receive:
    return lambda: asyncio.wait_for(receive(), PATIENCE_S)
