"""Logs a line for each HTTP request."""

import logging
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.http.guard import BATCH_CALLER

logger = logging.getLogger("ray.serve")


class AccessLogMiddleware:
    """Logs a request's method, path, status and duration. Serve's own line has `/` for an unknown path."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or BATCH_CALLER in scope:
            await self._app(scope, receive, send)
            return
        start, status = time.monotonic(), "CANCELLED"

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            path, milliseconds = quote(scope["path"][:200], safe="/@:"), (time.monotonic() - start) * 1000
            extra = {"serve_access_log": True}  # which Serve's `enable_access_log` applies to
            logger.info("%s %s %s %.1fms", scope["method"], path, status, milliseconds, extra=extra)
