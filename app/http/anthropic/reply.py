"""Anthropic's message and its events."""

import pydantic_core

from app.errors import ModelFault, RoundhouseError
from app.gateway.gateway import Generation
from app.http.errors import describe_as_anthropic
from app.http.generation.blocks import Block, BlockReply
from app.http.generation.reply import Events, Object, mint, server_sent_event

_STOP_REASONS = {None: None, "stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# The type of a block's deltas, and the key that holds the piece.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    def __init__(self, generation: Generation, shows_thoughts: bool) -> None:
        super().__init__(generation)
        self._id = mint("msg_")
        self._shows_thoughts = shows_thoughts

    def snapshot(self) -> Object:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.generation.request.target.model,
            "content": [self._content(block) for block in self.blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def begin(self) -> Events:
        yield _event("message_start", message=self.snapshot())

    def opened(self, block: Block) -> Events:
        yield _event("content_block_start", index=block.index, content_block=self._content(block))

    def grew(self, block: Block, piece: str) -> Events:
        if block.kind != "reasoning" or self._shows_thoughts:
            kind, key = _DELTAS[block.kind]
            yield _event("content_block_delta", index=block.index, delta={"type": kind, key: piece})

    def closed(self, block: Block) -> Events:
        yield _event("content_block_stop", index=block.index)

    def end(self) -> Events:
        yield _event("message_delta", delta=self._ending(), usage=self._usage())
        yield _event("message_stop")

    def fail(self, error: RoundhouseError) -> Events:
        yield server_sent_event(describe_as_anthropic(error), "error")

    def _content(self, block: Block) -> Object:
        match block.kind:
            case "reasoning":
                thought = block.text if self._shows_thoughts else ""
                return {"type": "thinking", "thinking": thought, "signature": ""}
            case "text":
                return {"type": "text", "text": block.text}
            case "call":
                return {
                    "type": "tool_use",
                    "id": f"toolu_{block.key}",
                    "name": block.name,
                    "input": _input(block),
                }

    def _ending(self) -> Object:
        if self.last.finish_reason == "stop" and self.last.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.last.stop_string}
        return {"stop_reason": _STOP_REASONS[self.last.finish_reason], "stop_sequence": None}

    def _usage(self) -> Object:
        """Unlike OpenAI's count of the input, Anthropic's leaves the cached tokens out."""
        return {
            "input_tokens": self.usage.prompt - self.usage.cached,
            "cache_read_input_tokens": self.usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.generated,
            "output_tokens_details": {"thinking_tokens": self.usage.reasoning},
        }


def _event(kind: str, **fields: object) -> bytes:
    return server_sent_event({"type": kind, **fields}, kind)


def _input(call: Block) -> object:
    """Of a call that `max_tokens` cut short, the arguments that were finished."""
    try:
        return pydantic_core.from_json(call.text.strip() or "{}", allow_partial=True)
    except ValueError as error:
        raise ModelFault(f"The model's arguments for '{call.name}' are not JSON: {error}.") from None
