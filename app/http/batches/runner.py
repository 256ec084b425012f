"""Runs batches' lines in an ingress replica, by sending each through the application as its owner would."""

import asyncio
import logging
import uuid
from dataclasses import dataclass, field
from typing import Any

import pydantic_core
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from app.errors import RoundhouseError
from app.gateway.gateway import Gateway
from app.http.guard import BATCH_CALLER
from app.registry.batches.records import Line, LineId, LineResult, result_line
from app.registry.keys import RESERVED_NAMES, Caller

logger = logging.getLogger("ray.serve")
_PERIOD_S = 0.5
_MIN_EXCHANGE_PERIOD_S = 0.05  # so that one transaction saves several results
_RETRY_WAITS_S = (1, 4, 15)  # after a server error, which is then the line's result
_NOTICES = "x-ignored", "x-truncated", "x-route-fallback"  # they say that a line did not get all it asked


@dataclass
class _Reply:
    """The application's answer to one line."""

    status: int = 500
    headers: Headers = field(default_factory=Headers)
    body: bytes = b""


class BatchRunner:
    """Takes lines from the registry, runs them, and hands their results back."""

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app, self._view, self._registry = app, gateway.view, gateway.registry
        self._id = uuid.uuid4().hex
        self._running: dict[LineId, tuple[Line, asyncio.Task[LineResult]]] = {}  # until their result is saved
        self._advancing: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Work whenever there are batches, for ever."""
        while True:
            try:
                if self._view.draining:  # their lines stay pending, and run after the next start
                    self._stop({batch for batch, _ in self._running})
                elif self._view.has_batches or self._running:
                    self._start_advancing()
                    await self._cancel_revoked()  # first, because on a full disk the exchange fails
                    await self._exchange()
            except Exception as error:
                logger.warning("Batches wait for the registry: %r", error)
                await asyncio.sleep(2 * _PERIOD_S)
            await self._wait_for_result()

    def _start_advancing(self) -> None:
        async def advance() -> None:
            try:
                await self._registry.storage.batches.advance()
            except RoundhouseError as error:
                logger.warning("A batch cannot go on yet: %s", error.message)
            await asyncio.sleep(_PERIOD_S)

        if self._advancing is None or self._advancing.done():
            self._advancing = asyncio.create_task(advance())

    async def _exchange(self) -> None:
        results = [task.result() for _, task in self._running.values() if task.done()]
        unfinished = {key: len(line.body) for key, (line, task) in self._running.items() if not task.done()}
        assignment = await self._registry.storage.batches.exchange(self._id, results, unfinished)
        for result in results:
            del self._running[result.id]
        for line in assignment.lines:
            self._running[line.id] = line, asyncio.create_task(self._run_line(line))
        self._stop(set(assignment.stopped))

    async def _cancel_revoked(self) -> None:
        revoked = {line.id[0]: line.owner for line, _ in self._running.values() if self._is_revoked(line)}
        self._stop(set(revoked))
        for batch, owner in revoked.items():
            await self._registry.storage.batches.cancel(owner, batch)

    async def _wait_for_result(self) -> None:
        if tasks := [task for _, task in self._running.values()]:
            await asyncio.sleep(_MIN_EXCHANGE_PERIOD_S)
            await asyncio.wait(tasks, timeout=_PERIOD_S, return_when=asyncio.FIRST_COMPLETED)
        else:
            await asyncio.sleep(_PERIOD_S)

    def _stop(self, batches: set[str]) -> None:
        for key in [key for key in self._running if key[0] in batches]:
            self._running.pop(key)[1].cancel()

    def _is_revoked(self, line: Line) -> bool:
        key = self._view.catalog.keys.get(line.owner)
        return line.caller not in RESERVED_NAMES and (key is None or bool(key.revoked))

    async def _run_line(self, line: Line) -> LineResult:
        """Send a line until it has an answer. It waits out a 429 for as long as that takes."""
        caller = Caller(line.caller, self._view.catalog.keys.get(line.owner))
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
