"""The checks that every request passes before a route sees it."""

import asyncio
from contextlib import AsyncExitStack, suppress

from fastapi import Request
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.errors import RoundhouseError
from app.http.admin.unknown_input import refuse_unknown_input
from app.http.bodies import BodyReader
from app.http.errors import error_response, route_path
from app.http.uploads import is_upload
from app.protocol.headers import CLIENT_TIMEOUT_S, context_headers, offered_keys
from app.registry.context import current_request
from app.registry.keys import ApiKeys

OPEN_ROUTES = ("/health", "/ready")  # probes carry no key
BATCH_CALLER = "roundhouse.batch_caller"  # in the ASGI scope of a batch's line, which has no host and no key


class GuardMiddleware:
    """Checks a request's key and size, cancels it when its client disconnects, and adds common headers.

    It is plain ASGI, because Starlette's BaseHTTPMiddleware hides disconnects.
    """

    def __init__(self, app: ASGIApp, keys: ApiKeys, max_mib: float) -> None:
        self._app = app
        self._keys = keys
        self._bodies = BodyReader(max_mib)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request, context = Request(scope, receive), current_request()
        if route_path(scope) in OPEN_ROUTES:  # they answer at once, and read no body
            await self._app(scope, receive, send)
            return
        async with AsyncExitStack() as stack:
            try:
                context.is_offline = BATCH_CALLER in scope
                context.identify(
                    scope.get(BATCH_CALLER) or self._keys.authenticate(offered_keys(request.headers))
                )
                if is_upload(scope):  # its route reads the body, within limits of its own
                    await self._app(scope, receive, send)
                    return
                body = await stack.enter_async_context(self._bodies.read(request))
            except RoundhouseError as error:
                response = await error_response(request, error)
                await response(scope, receive, send)
            except ClientDisconnect:
                pass
            else:
                await self._serve_while_connected(scope, body, receive, send)

    async def _serve_while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the route, and cancel it on a disconnect. A client can turn Serve's own cancellation off."""

        async def send_with_timeout(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(context_headers(current_request()))
            timer = asyncio.get_running_loop().call_later(CLIENT_TIMEOUT_S, handler.cancel)
            try:
                await send(message)
            finally:
                timer.cancel()

        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        handler = asyncio.ensure_future(self._app(scope, replay.get, send_with_timeout))
        disconnect = asyncio.ensure_future(receive())  # after the body, no other message can come
        try:
            await asyncio.wait([handler, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            await _cancel_and_wait(handler)


async def _cancel_and_wait(handler: asyncio.Future[None]) -> None:
    """Cancel the handler and wait until it ends, so that it never writes to a reply that is closed."""
    handler.cancel()
    while not handler.done():
        with suppress(asyncio.CancelledError):  # Serve cancels us too for the same disconnect
            await asyncio.wait([handler])
    if not handler.cancelled():
        handler.result()


async def require_admin(request: Request) -> None:
    """A FastAPI dependency that requires the admin key, and refuses unknown parameters."""
    request.app.state.keys.check_admin(current_request().caller)
    await refuse_unknown_input(request)
