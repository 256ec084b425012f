"""Keeps one key's requests, on any route, from using up the ingress's time."""

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.errors import RoundhouseError
from app.gateway.turns import Pacer, Turns
from app.http.errors import error_response, route_path
from app.http.guard import OPEN_ROUTES
from app.http.uploads import is_upload
from app.registry.context import current_request

_READS_AT_ONCE, _UPLOADS_AT_ONCE = 2, 16  # of one caller
_READ_SHARE = 0.5  # of the time, which one caller's GET requests may take


class FairShareMiddleware:
    """Counts each request towards its key's rate, and has its GET requests and its uploads take turns.

    Other requests need no turn here, as they queue for a model or for storage. Admin changes never queue.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._reads, self._uploads, self._pacer = Turns(_READS_AT_ONCE), Turns(_UPLOADS_AT_ONCE), Pacer()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_path(scope) in OPEN_ROUTES:
            await self._app(scope, receive, send)
            return
        caller = current_request().caller
        async with AsyncExitStack() as turn:

            async def end_turn_and_send(message: Message) -> None:
                # The turn ends with the reply's start, so that a slow download does not hold it.
                await turn.aclose()
                await send(message)

            try:
                await scope["app"].state.gateway.count_request()
                if scope["method"] == "GET":
                    await turn.enter_async_context(self._turn_to_read(caller.id))
                elif is_upload(scope):
                    await turn.enter_async_context(self._uploads.take(caller.id))
            except RoundhouseError as error:
                response = await error_response(Request(scope), error)
                await response(scope, receive, send)
            else:
                await self._app(scope, receive, end_turn_and_send)

    @asynccontextmanager
    async def _turn_to_read(self, caller: str) -> AsyncIterator[None]:
        async with self._reads.take(caller):
            await self._pacer.wait(caller)
            start = time.monotonic()
            try:
                yield
            finally:
                self._pacer.charge(caller, (time.monotonic() - start) / _READ_SHARE)
