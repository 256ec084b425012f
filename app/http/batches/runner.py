"""Runs the lines of batch jobs by sending each through the application, as its owner would."""

import asyncio
import logging
import uuid
from dataclasses import dataclass, field
from typing import Any

import pydantic_core
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from app.gateway.batch_jobs import BatchJobWorker
from app.gateway.gateway import Gateway
from app.http.guard import BATCH_CALLER
from app.registry.batches.records import Line, LineResult, result_line
from app.registry.keys import Caller

logger = logging.getLogger("ray.serve")
_RETRY_WAITS_S = (1, 4, 15)  # after a server error; once they are used up, the error is the result
_NOTICES = "x-ignored", "x-truncated", "x-route-fallback"  # the headers that are kept in a line's result


@dataclass
class _Reply:
    """The application's answer to one line."""

    status: int = 500
    headers: Headers = field(default_factory=Headers)
    body: bytes = b""


class BatchRunner(BatchJobWorker):
    """Runs each line as a request to the ASGI application."""

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        super().__init__(gateway)
        self._app = app

    async def _run_line(self, line: Line, caller: Caller) -> LineResult:
        """Send a line until it has an answer. It waits out a 429 for as long as that takes."""
        request_id, retry_waits_s = f"req_{uuid.uuid4().hex}", list(_RETRY_WAITS_S)
        while True:
            reply = await self._send(line, caller, request_id)
            if reply.status == 429:
                after = reply.headers.get("Retry-After", "")
                await asyncio.sleep(min(int(after), 60) if after.isdecimal() else 1)
            elif reply.status >= 500 and retry_waits_s:
                await asyncio.sleep(retry_waits_s.pop(0))
            else:
                break
        response = {"status_code": reply.status, "request_id": request_id, "body": _parse(reply.body)}
        if notices := {name: reply.headers[name] for name in _NOTICES if name in reply.headers}:
            response["headers"] = notices
        content = result_line(line.custom_id, response)
        return LineResult(line.id, "completed" if reply.status == 200 else "failed", content)

    async def _send(self, line: Line, caller: Caller, request_id: str) -> _Reply:
        reply, inbox = _Reply(), asyncio.Queue[Message]()
        inbox.put_nowait({"type": "http.request", "body": line.body})

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                reply.status, reply.headers = message["status"], Headers(raw=message["headers"])
            reply.body += message.get("body", b"")

        headers = [(b"content-type", b"application/json"), (b"x-request-id", request_id.encode())]
        scope = {
            "type": "http",
            "method": "POST",
            "path": line.endpoint,
            "query_string": b"",
            "headers": headers,
        }
        try:
            await self._app(scope | {BATCH_CALLER: caller}, inbox.get, send)
        except Exception:  # the application has sent a 500
            logger.exception("A batch's request failed.")
        return reply


def _parse(body: bytes) -> Any:
    return pydantic_core.from_json(body) if body else None
