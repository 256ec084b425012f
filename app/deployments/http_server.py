"""Adds the limits that uvicorn lacks to the HTTP servers that Serve starts."""

import asyncio
from typing import Any

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from app.http.uploads import is_upload

MAX_HEAD_BYTES = 2**17  # of a request's URL and headers
HEAD_TIMEOUT_S = 20.0  # counted from when a connection opens or a request begins


class LimitedHttpProtocol(HttpToolsProtocol):
    """uvicorn's protocol, with limits on the size of a request's head and on the time to send it."""

    _timer: asyncio.TimerHandle | None = None
    _head_bytes = 0  # received since the last complete head or the last piece of a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app = _in_front_of_serve(self.app)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.cycle is None or self.cycle.response_complete:  # uvicorn stops its own timer at any byte
            self._start_timer()
        for start in range(0, len(data), MAX_HEAD_BYTES // 2):
            if self.transport.is_closing():
                return
            piece = data[start : start + MAX_HEAD_BYTES // 2]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._refuse(431, f"The URL and the headers are over {MAX_HEAD_BYTES // 1024} KiB.")

    def on_header(self, name: bytes, value: bytes) -> None:
        """Replace bytes that are not UTF-8, because Serve decodes several headers and would answer 500."""
        super().on_header(name, value if value.isascii() else value.decode(errors="replace").encode())

    def on_headers_complete(self) -> None:
        self._stop_timer()
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def _start_timer(self) -> None:
        message = f"The request did not arrive within {HEAD_TIMEOUT_S:g} s."
        self._timer = self._timer or self.loop.call_later(HEAD_TIMEOUT_S, self._refuse, 408, message)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _refuse(self, status: int, message: str) -> None:
        if not self.transport.is_closing():
            head = f"content-type: text/plain\r\ncontent-length: {len(message)}\r\nconnection: close\r\n\r\n"
            self.transport.write(STATUS_LINE[status] + (head + message).encode())
            self.transport.close()


def _in_front_of_serve(app: Any) -> ASGIApp:
    """Hide Serve's list of routes, which needs no key, and read an upload no faster than it is saved."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if is_upload({**scope, "root_path": scope["path"].partition("/v1/")[0]}):
            # To notice a disconnect, Serve would read the whole body into memory.
            scope["headers"] = [*scope["headers"], (b"x-request-disconnect-disabled", b"?1")]
        is_hidden = scope["path"].endswith("/-/routes")
        await (PlainTextResponse("Not Found", 404) if is_hidden else app)(scope, receive, send)

    return serve
