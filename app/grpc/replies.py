"""Writes a generation as LocalAI's `Reply` messages."""

import asyncio
import time

import pydantic_core

from app.gateway.gateway import Generation
from app.grpc.backend_pb2 import ChatDelta, Reply, ToolCallDelta
from app.grpc.calls import Call
from app.messages import Delta
from app.messages.outputs import UsageCounter, is_large, join_tool_calls, merge_deltas
from app.protocol.headers import generation_headers
from app.protocol.ignored import ignore
from app.protocol.openai.logprobs import chat_logprobs


class ReplyWriter:
    """Sends a generation to the client: a reply for each delta if it streams, and otherwise one for all."""

    def __init__(self, generation: Generation, call: Call, arrival: float) -> None:
        self._generation, self._call = generation, call
        self._usage = UsageCounter(generation.started.prompt_tokens, generation.started.cached_tokens)
        self._arrival, self._first_token_at = arrival, time.monotonic()

    async def write(self) -> None:
        generation = self._generation
        for name in generation.started.ignored:
            ignore(name, "the model's grammar cannot enforce it")
        await self._call.send_headers(generation.request.target, generation_headers(generation))
        if not generation.request.stream:
            await self._send(merge_deltas([self._usage.add(delta) async for delta in generation.deltas]))
            return
        async for delta in generation.deltas:
            self._usage.add(delta)
            if _has_output(delta) or delta.logprobs or delta.finish_reason or delta.totals:
                await self._send(delta)

    async def _send(self, delta: Delta) -> None:
        if delta.finish_reason:
            self._call.trailers["x-finish-reason"] = delta.finish_reason
        reply = await asyncio.to_thread(self._reply, delta) if is_large(delta) else self._reply(delta)
        await self._call.send(reply)

    def _reply(self, delta: Delta) -> Reply:
        """Every reply has the counts so far, because LocalAI takes them from the last that it gets."""
        calls = [
            ToolCallDelta(index=index, id=call.get("id"), **call["function"])
            for index, call in join_tool_calls(delta.calls).items()
        ]
        chat_delta = ChatDelta(content=delta.text, reasoning_content=delta.reasoning, tool_calls=calls)
        return Reply(
            message=delta.text.encode(),
            tokens=self._usage.generated,
            prompt_tokens=self._usage.prompt,
            timing_prompt_processing=1000 * (self._first_token_at - self._arrival),
            timing_token_generation=1000 * (time.monotonic() - self._first_token_at),
            logprobs=pydantic_core.to_json(chat_logprobs(delta.logprobs)) if delta.logprobs else b"",
            chat_deltas=[chat_delta] if _has_output(delta) else [],
        )


def _has_output(delta: Delta) -> bool:
    return bool(delta.text or delta.reasoning or delta.calls)
