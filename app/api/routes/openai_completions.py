"""OpenAI's chat and text completions, streamed or not."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from app.api.failures import describe
from app.api.gateway import Generation
from app.api.inputs import Fingerprint, Lifetime, Models
from app.api.replies import Json, provenance, server_sent_event
from app.api.routes.openai_bodies import ChatBody, CompletionBody, GenerationBody
from app.errors import RoundhouseError
from app.messages import FinishReason

router = APIRouter(tags=["OpenAI"])


@router.post("/v1/chat/completions")
async def chat(body: ChatBody, models: Models, lifetime: Lifetime, pinned: Fingerprint = None) -> Response:
    generation = await lifetime.enter_async_context(models.generate(body.request(pinned)))
    return await ChatReply(generation).respond(body)


@router.post("/v1/completions")
async def complete(
    body: CompletionBody, models: Models, lifetime: Lifetime, pinned: Fingerprint = None
) -> Response:
    generation = await lifetime.enter_async_context(models.generate(body.request(pinned)))
    return await TextReply(generation).respond(body)


class TextReply:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": generation.model,
            "system_fingerprint": generation.started.fingerprint,
        }

    def whole(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def piece(self, text: str, first: bool) -> dict[str, Any]:
        return {"text": text}

    async def respond(self, body: GenerationBody) -> Response:
        headers = provenance(self._generation.started.fingerprint, self._generation.decision)
        if body.stream:
            headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            events = self._events(body.stream_options.include_usage)
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        deltas = [delta async for delta in self._generation.deltas]
        choice = _choice(self.whole("".join(delta.text for delta in deltas)), deltas[-1].finish_reason)
        usage = self._usage(sum(len(delta.token_ids) for delta in deltas))
        reply = self._envelope | {"object": self.whole_object, "choices": [choice], "usage": usage}
        return Json(reply, headers=headers)

    async def _events(self, include_usage: bool) -> AsyncIterator[bytes]:
        chunk = self._envelope | {"object": self.chunk_object} | ({"usage": None} if include_usage else {})
        tokens, first = 0, True
        try:
            async for delta in self._generation.deltas:
                tokens += len(delta.token_ids)
                if first or delta.text or delta.finish_reason:
                    choice = _choice(self.piece(delta.text, first), delta.finish_reason)
                    yield server_sent_event(chunk | {"choices": [choice]})
                first = False
        except RoundhouseError as error:
            yield server_sent_event({"error": describe(error)[1]})
            return
        if include_usage:
            yield server_sent_event(chunk | {"choices": [], "usage": self._usage(tokens)})
        yield b"data: [DONE]\n\n"

    def _usage(self, completion_tokens: int) -> dict[str, Any]:
        started = self._generation.started
        return {
            "prompt_tokens": started.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": started.prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": started.cached_tokens},
        }


class ChatReply(TextReply):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def whole(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}

    def piece(self, text: str, first: bool) -> dict[str, Any]:
        return {"delta": ({"role": "assistant"} if first else {}) | {"content": text}}


def _choice(content: dict[str, Any], finish_reason: FinishReason | None) -> dict[str, Any]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
