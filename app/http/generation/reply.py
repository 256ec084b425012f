"""From a generation to an HTTP response, whole or as server-sent events."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from dataclasses import astuple, dataclass
from typing import Any

import pydantic_core
from fastapi import Response
from fastapi.responses import StreamingResponse

from app.errors import RoundhouseError
from app.gateway.gateway import Generation
from app.http.replies import Json, provenance
from app.messages import Delta

Object = dict[str, Any]
Events = Iterator[bytes]


def mint(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def server_sent_event(content: Object, name: str | None = None) -> bytes:
    head = f"event: {name}\n".encode() if name else b""
    return head + b"data: " + pydantic_core.to_json(content) + b"\n\n"


@dataclass
class Usage:
    """In tokens. `cached` is a part of `prompt`, and `reasoning` a part of `generated`."""

    prompt: int
    cached: int
    generated: int = 0
    reasoning: int = 0

    def count(self, delta: Delta) -> Delta:
        self.cached += delta.cached_tokens
        self.generated += len(delta.token_ids)
        self.reasoning += delta.reasoning_tokens
        if delta.totals:
            self.prompt, self.cached, self.generated, self.reasoning = astuple(delta.totals)
        return delta


class Reply(ABC):
    """A protocol says what its reply and its events are. This class sends them."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.usage = Usage(generation.started.prompt_tokens, generation.started.cached_tokens)

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Object: ...

    @abstractmethod
    def begin(self) -> Events: ...

    @abstractmethod
    def advance(self, delta: Delta) -> Events: ...

    @abstractmethod
    def end(self) -> Events: ...

    @abstractmethod
    def fail(self, error: RoundhouseError) -> Events: ...

    async def respond(self) -> Response:
        generation = self.generation
        headers = provenance(generation.started.fingerprint, generation.decision)
        if generation.request.stream:
            headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._stream(), headers=headers, media_type="text/event-stream")
        deltas = [self.usage.count(delta) async for delta in generation.deltas]
        return Json(self.whole(deltas), headers=headers)

    async def _stream(self) -> AsyncIterator[bytes]:
        """Events that are ready together leave together, because each write costs a call through Ray."""
        ready = b"".join(self.begin())
        try:
            async for delta in self.generation.deltas:
                if ready := ready + b"".join(self.advance(self.usage.count(delta))):
                    yield ready
                    ready = b""
        except RoundhouseError as error:
            yield b"".join(self.fail(error))
        else:
            yield b"".join(self.end())
