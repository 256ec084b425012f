"""Writes a generation as an HTTP response: one JSON object, or a stream of server-sent events."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import Any

import pydantic_core
from fastapi import Response
from fastapi.responses import StreamingResponse

from app.errors import RoundhouseError
from app.gateway.capture import COMPLETION_PREFIX
from app.gateway.gateway import Generation
from app.http.replies import Json
from app.messages import Delta
from app.messages.outputs import UsageCounter, is_large, random_id
from app.protocol.headers import generation_headers
from app.protocol.ignored import ignore

JsonDict = dict[str, Any]
Events = Iterator[bytes]


def server_sent_event(content: JsonDict, name: str | None = None) -> bytes:
    """Encode one event of a `text/event-stream`."""
    head = f"event: {name}\n".encode() if name else b""
    return head + b"data: " + pydantic_core.to_json(content) + b"\n\n"


def without_reasoning(generation: Generation) -> Generation:
    """Return a generation whose reasoning is counted, but not sent."""
    return replace(generation, deltas=(replace(delta, reasoning="") async for delta in generation.deltas))


class ResponseWriter(ABC):
    """Sends a generation to the client. A subclass defines its protocol's response and events."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        for name in generation.started.ignored:
            ignore(name, "the model's grammar cannot enforce it")
        self.usage = UsageCounter(generation.started.prompt_tokens, generation.started.cached_tokens)
        capture = generation.capture
        if generation.request.store and not capture:
            ignore("store", "`store_completions` is off, or the chat is too large")
        # The reply's id, after its protocol's prefix, finds its capture.
        self.id_suffix = capture.id.removeprefix(COMPLETION_PREFIX) if capture else random_id("")
        self.created = capture.created if capture else int(time.time())

    @abstractmethod
    async def full_response(self, deltas: list[Delta]) -> JsonDict:
        """Return the body of a response that is not streamed."""

    @abstractmethod
    def on_start(self) -> Events:
        """Yield the events that open a stream."""

    @abstractmethod
    def on_delta(self, delta: Delta) -> Events:
        """Yield the events for one delta."""

    @abstractmethod
    def on_end(self) -> Events:
        """Yield the events that close a successful stream."""

    @abstractmethod
    def on_error(self, error: RoundhouseError) -> Events:
        """Yield the events that report an error after the stream has begun."""

    async def on_complete(self) -> None:  # noqa: B027
        """Do whatever must be done after the last delta, and before the client hears that it was the last."""

    async def respond(self) -> Response:
        """Return a streaming response, or wait for the whole generation and return it as JSON."""
        generation = self.generation
        headers = generation_headers(generation)
        if generation.request.stream:
            headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._stream(), headers=headers, media_type="text/event-stream")
        deltas = [self.usage.add(delta) async for delta in generation.deltas]
        return Json(await self.full_response(deltas), headers=headers)

    async def _stream(self) -> AsyncIterator[bytes]:
        """Yield the events of each delta in one write."""
        pending = b"".join(self.on_start())
        try:
            async for delta in self.generation.deltas:
                events = self.on_delta(self.usage.add(delta))
                pending += await asyncio.to_thread(b"".join, events) if is_large(delta) else b"".join(events)
                if pending:
                    yield pending
                    pending = b""
        except RoundhouseError as error:
            yield b"".join(self.on_error(error))
        else:
            await self.on_complete()
            yield b"".join(self.on_end())
