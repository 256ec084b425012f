"""Writes the message object and the events of Anthropic's Messages API."""

import pydantic_core

from app.errors import ModelFault, RoundhouseError
from app.gateway.gateway import Generation
from app.http.errors import describe_as_anthropic
from app.http.generation.blocks import BlockWriter, OutputBlock
from app.http.generation.response import Events, JsonDict, server_sent_event

_STOP_REASONS = {None: None, "stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# For each kind of block: the type of its deltas, and the key that holds their text.
_DELTA_TYPES = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesWriter(BlockWriter):
    """Writes a message in which each block of the generation is a content block."""

    def __init__(self, generation: Generation, shows_reasoning: bool) -> None:
        super().__init__(generation)
        self._id = f"msg_{self.id_suffix}"
        self._shows_reasoning = shows_reasoning

    def current_response(self) -> JsonDict:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.generation.request.target.model,
            "content": [self._content_block(block) for block in self.blocks],
            **self._stop_fields(),
            "usage": self._usage(),
        }

    def on_start(self) -> Events:
        yield _event("message_start", message=self.current_response())

    def on_block_start(self, block: OutputBlock) -> Events:
        yield _event("content_block_start", index=block.index, content_block=self._content_block(block))

    def on_block_delta(self, block: OutputBlock, piece: str) -> Events:
        if block.kind != "reasoning" or self._shows_reasoning:
            kind, key = _DELTA_TYPES[block.kind]
            yield _event("content_block_delta", index=block.index, delta={"type": kind, key: piece})

    def on_block_end(self, block: OutputBlock) -> Events:
        yield _event("content_block_stop", index=block.index)

    def on_end(self) -> Events:
        yield _event("message_delta", delta=self._stop_fields(), usage=self._usage())
        yield _event("message_stop")

    def on_error(self, error: RoundhouseError) -> Events:
        yield server_sent_event(describe_as_anthropic(error), "error")

    def _content_block(self, block: OutputBlock) -> JsonDict:
        match block.kind:
            case "reasoning":
                reasoning = block.text if self._shows_reasoning else ""
                return {"type": "thinking", "thinking": reasoning, "signature": ""}
            case "text":
                return {"type": "text", "text": block.text}
            case "call":
                return {
                    "type": "tool_use",
                    "id": f"toolu_{block.id_suffix}",
                    "name": block.name,
                    "input": _tool_input(block),
                }

    def _stop_fields(self) -> JsonDict:
        if self.last_delta.finish_reason == "stop" and self.last_delta.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.last_delta.stop_string}
        return {"stop_reason": _STOP_REASONS[self.last_delta.finish_reason], "stop_sequence": None}

    def _usage(self) -> JsonDict:
        """Return the usage. Unlike OpenAI's, Anthropic's `input_tokens` excludes cached tokens."""
        return {
            "input_tokens": self.usage.prompt - self.usage.cached,
            "cache_read_input_tokens": self.usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.generated,
            "output_tokens_details": {"thinking_tokens": self.usage.reasoning},
        }


def _event(kind: str, **fields: object) -> bytes:
    return server_sent_event({"type": kind, **fields}, kind)


def _tool_input(call: OutputBlock) -> object:
    """Parse a call's arguments. If `max_tokens` cut the call short, return those that are complete."""
    try:
        return pydantic_core.from_json(call.text.strip() or "{}", allow_partial=True)
    except ValueError as error:
        raise ModelFault(f"The model's arguments for '{call.name}' are not JSON: {error}.") from None
