"""Splits a generation into blocks of reasoning, text and tool calls, for the Responses and Messages APIs."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from app.gateway.gateway import Generation
from app.http.generation.response import Events, JsonDict, ResponseWriter
from app.messages import Delta
from app.messages.outputs import random_id

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class OutputBlock:
    """A contiguous part of the output: reasoning, text, or one tool call."""

    kind: BlockKind
    index: int
    name: str | None  # the tool's name, in a tool call
    id_suffix: str = field(default_factory=lambda: random_id(""))
    pieces: list[str] = field(default_factory=list)
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ResponseWriter):
    """A writer for protocols whose output is a list of blocks, each closed before the next opens."""

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self.blocks: list[OutputBlock] = []
        self.last_delta = Delta("", [])
        self._after_calls = Delta("", [])  # the reasoning and text that came once a call had begun

    @abstractmethod
    def current_response(self) -> JsonDict:
        """Return the response object, with the blocks generated so far."""

    @abstractmethod
    def on_block_start(self, block: OutputBlock) -> Events:
        """Yield the events that open a block."""

    @abstractmethod
    def on_block_delta(self, block: OutputBlock, piece: str) -> Events:
        """Yield the events for a piece of text that was added to a block."""

    @abstractmethod
    def on_block_end(self, block: OutputBlock) -> Events:
        """Yield the events that close a block."""

    async def full_response(self, deltas: list[Delta]) -> JsonDict:
        for delta in deltas:
            deque(self.on_delta(delta), maxlen=0)  # build the blocks, and discard the events
        await self.on_complete()
        return self.current_response()

    def on_delta(self, delta: Delta) -> Events:
        self.last_delta = delta
        for kind, name, piece in self._split(delta):
            if name or not self.blocks or self.blocks[-1].kind != kind:
                yield from self._open(kind, name)
            if piece:
                self.blocks[-1].pieces.append(piece)
                yield from self.on_block_delta(self.blocks[-1], piece)
        if delta.finish_reason:
            if not self.blocks:  # clients assume that there is a first block
                yield from self._open("text")
            yield from self._close("incomplete" if delta.finish_reason == "length" else "completed")

    def _open(self, kind: BlockKind, name: str | None = None) -> Events:
        if self.blocks:
            yield from self._close("completed")
        self.blocks.append(OutputBlock(kind, len(self.blocks), name))
        yield from self.on_block_start(self.blocks[-1])

    def _close(self, status: Literal["completed", "incomplete"]) -> Events:
        self.blocks[-1].status = status
        yield from self.on_block_end(self.blocks[-1])

    def _split(self, delta: Delta) -> Iterator[tuple[BlockKind, str | None, str]]:
        """Yield the (block kind, tool name, text) pieces of a delta.

        Text that comes after the first call waits for the end, so that no call is cut in two, and so that the
        order of the blocks does not depend on where one delta ends and the next begins.
        """
        if self.blocks and self.blocks[-1].kind == "call":
            held = self._after_calls
            self._after_calls = replace(
                held, text=held.text + delta.text, reasoning=held.reasoning + delta.reasoning
            )
        else:
            yield from _text_pieces(delta)
        for call in delta.calls:
            yield "call", call.name, call.arguments
        if delta.finish_reason:
            yield from _text_pieces(self._after_calls)


def _text_pieces(delta: Delta) -> Iterator[tuple[BlockKind, None, str]]:
    if delta.reasoning:
        yield "reasoning", None, delta.reasoning
    if delta.text:
        yield "text", None, delta.text
