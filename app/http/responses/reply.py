"""A response and its events. Each block of the generation is an item of the output."""

import time
from itertools import count

from app.errors import RoundhouseError
from app.gateway.gateway import Generation
from app.http.generation.blocks import Block, BlockReply
from app.http.generation.reply import Events, Object, mint, server_sent_event

_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ITEM_STATUS = {"open": "in_progress", "complete": "completed", "cut": "incomplete"}


class ResponsesReply(BlockReply):
    def __init__(self, generation: Generation, settings: Object) -> None:
        super().__init__(generation)
        self._sequence = count()
        self._envelope = settings | {
            "id": mint("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.request.target.model,
            "store": False,
            "background": False,
            "previous_response_id": None,
            "truncation": "disabled",
        }

    def snapshot(self) -> Object:
        return self._envelope | {
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [_item(block) for block in self.blocks],
            "usage": self._usage() if self.last.finish_reason else None,
        }

    def begin(self) -> Events:
        yield self._event("created", response=self.snapshot())
        yield self._event("in_progress", response=self.snapshot())

    def opened(self, block: Block) -> Events:
        empty: Object = {} if block.kind == "call" else {"content": []}
        yield self._event("output_item.added", output_index=block.index, item=_item(block) | empty)
        if block.kind != "call":
            yield self._event("content_part.added", **_place(block), part=_part(block))

    def grew(self, block: Block, piece: str) -> Events:
        yield self._stream_event(block, "delta", delta=piece)

    def closed(self, block: Block) -> Events:
        if block.kind == "call":
            yield self._stream_event(block, "done", name=block.name, arguments=block.text)
        else:
            yield self._stream_event(block, "done", text=block.text)
            yield self._event("content_part.done", **_place(block), part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=_item(block))

    def end(self) -> Events:
        yield self._event(self._status, response=self.snapshot())

    def fail(self, error: RoundhouseError) -> Events:
        if self.blocks:
            self.blocks[-1].state = "cut"
        failure = {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        yield self._event("failed", response=self.snapshot() | failure)

    @property
    def _status(self) -> str:
        return {None: "in_progress", "length": "incomplete"}.get(self.last.finish_reason, "completed")

    def _event(self, kind: str, **fields: object) -> bytes:
        kind = f"response.{kind}"
        return server_sent_event({"type": kind, "sequence_number": next(self._sequence), **fields}, kind)

    def _stream_event(self, block: Block, stage: str, **fields: object) -> bytes:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._event(f"{_STREAMS[block.kind]}.{stage}", **_place(block), **fields)

    def _usage(self) -> Object:
        return {
            "input_tokens": self.usage.prompt,
            "input_tokens_details": {"cached_tokens": self.usage.cached, "cache_write_tokens": 0},
            "output_tokens": self.usage.generated,
            "output_tokens_details": {"reasoning_tokens": self.usage.reasoning},
            "total_tokens": self.usage.prompt + self.usage.generated,
        }


def _id(block: Block) -> str:
    return _ID_PREFIXES[block.kind] + block.key


def _place(block: Block) -> Object:
    place = {"item_id": _id(block), "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _part(block: Block) -> Object:
    part: Object = {"type": _STREAMS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _item(block: Block) -> Object:
    item: Object = {"id": _id(block), "status": _ITEM_STATUS[block.state]}
    match block.kind:
        case "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        case "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        case "call":
            call = {"call_id": f"call_{block.key}", "name": block.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
