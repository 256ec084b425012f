"""Writes the response object and the events of the Responses API."""

import time
from collections.abc import Awaitable, Callable
from itertools import count

import pydantic_core

from app.errors import RoundhouseError
from app.gateway.gateway import Generation
from app.http.generation.blocks import BlockWriter, OutputBlock
from app.http.generation.response import Events, JsonDict, server_sent_event, without_reasoning
from app.http.responses.request import ResponsesRequest
from app.http.responses.tools import CUSTOM_INPUT

_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_CONTENT_TYPES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_SAMPLING_FIELDS = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_FIXED_FIELDS = {  # which the specification requires in every response
    "background": False,
    "completed_at": None,
    "max_tool_calls": None,
    "prompt_cache_key": None,
    "safety_identifier": None,
    "service_tier": "default",
    "top_logprobs": 0,
}

Save = Callable[[JsonDict], Awaitable[bool]]


class ResponsesWriter(BlockWriter):
    """Writes a response in which each block of the generation is an output item."""

    def __init__(self, generation: Generation, body: ResponsesRequest, save: Save | None) -> None:
        super().__init__(generation if body.shows_reasoning else without_reasoning(generation))
        self._save = save
        self._tools = {tool.function.name: tool for tool in body.offered_tools}
        sampling = generation.started.sampling or generation.request.sampling
        self._event_count = count()
        self._common_fields = body.echoed_fields() | {
            "id": f"resp_{self.id_suffix}",
            "object": "response",
            "created_at": self.created,
            "model": generation.request.target.model,
            "max_output_tokens": generation.request.max_tokens,
            "store": save is not None,
            **{name: getattr(sampling, name) for name in _SAMPLING_FIELDS},
            **_FIXED_FIELDS,
        }

    async def on_complete(self) -> None:
        self._common_fields["completed_at"] = int(time.time())
        if self._save:
            self._common_fields["store"] = await self._save(self.current_response())

    def current_response(self) -> JsonDict:
        return self._common_fields | {
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [self._output_item(block) for block in self.blocks],
            "usage": self._usage() if self.last_delta.finish_reason else None,
        }

    def on_start(self) -> Events:
        yield self._event("created", response=self.current_response())
        yield self._event("in_progress", response=self.current_response())

    def on_block_start(self, block: OutputBlock) -> Events:
        empty: JsonDict = {} if block.kind == "call" else {"content": []}
        yield self._event(
            "output_item.added", output_index=block.index, item=self._output_item(block) | empty
        )
        if block.kind != "call":
            yield self._event("content_part.added", **_position(block), part=_content_part(block))

    def on_block_delta(self, block: OutputBlock, piece: str) -> Events:
        if not self._is_custom(block):  # a custom tool's input is sent whole, once it can be unwrapped
            yield self._content_event(block, "delta", delta=piece)

    def on_block_end(self, block: OutputBlock) -> Events:
        item = self._output_item(block)
        if self._is_custom(block):
            yield self._event("custom_tool_call_input.delta", **_position(block), delta=item["input"])
            yield self._event("custom_tool_call_input.done", **_position(block), input=item["input"])
        elif block.kind == "call":
            yield self._content_event(block, "done", name=item["name"], arguments=block.text)
        else:
            yield self._content_event(block, "done", text=block.text)
            yield self._event("content_part.done", **_position(block), part=_content_part(block))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def on_end(self) -> Events:
        yield self._event(self._status, response=self.current_response())

    def on_error(self, error: RoundhouseError) -> Events:
        if self.blocks:
            self.blocks[-1].status = "incomplete"
        failure = {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        yield self._event("failed", response=self.current_response() | failure)

    @property
    def _status(self) -> str:
        return {None: "in_progress", "length": "incomplete"}.get(self.last_delta.finish_reason, "completed")

    def _event(self, kind: str, **fields: object) -> bytes:
        kind = f"response.{kind}"
        return server_sent_event({"type": kind, "sequence_number": next(self._event_count), **fields}, kind)

    def _content_event(self, block: OutputBlock, stage: str, **fields: object) -> bytes:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._event(f"{_CONTENT_TYPES[block.kind]}.{stage}", **_position(block), **fields)

    def _is_custom(self, block: OutputBlock) -> bool:
        return block.name in self._tools and self._tools[block.name].is_custom

    def _output_item(self, block: OutputBlock) -> JsonDict:
        item: JsonDict = {"id": _item_id(block), "status": block.status}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_content_part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_content_part(block)]}
        item |= {"call_id": f"call_{block.id_suffix}", "name": block.name}
        if (tool := self._tools.get(block.name or "")) and tool.namespace:
            item |= {"name": tool.name, "namespace": tool.namespace}
        if self._is_custom(block):
            return item | {"type": "custom_tool_call", "input": _custom_input(block.text)}
        return item | {"type": "function_call", "arguments": block.text}

    def _usage(self) -> JsonDict:
        return {
            "input_tokens": self.usage.prompt,
            "input_tokens_details": {"cached_tokens": self.usage.cached, "cache_write_tokens": 0},
            "output_tokens": self.usage.generated,
            "output_tokens_details": {"reasoning_tokens": self.usage.reasoning},
            "total_tokens": self.usage.prompt + self.usage.generated,
        }


def _item_id(block: OutputBlock) -> str:
    return _ID_PREFIXES[block.kind] + block.id_suffix


def _position(block: OutputBlock) -> JsonDict:
    """Return the fields by which an event names its block."""
    position = {"item_id": _item_id(block), "output_index": block.index}
    return position if block.kind == "call" else position | {"content_index": 0}


def _content_part(block: OutputBlock) -> JsonDict:
    part: JsonDict = {"type": _CONTENT_TYPES[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _custom_input(arguments: str) -> str:
    """Return a custom tool's input from the arguments, perhaps partial, of its stand-in function."""
    try:
        return str(pydantic_core.from_json(arguments, allow_partial="trailing-strings").get(CUSTOM_INPUT, ""))
    except (AttributeError, ValueError):  # there are no arguments yet, or they are not a JSON object
        return arguments
