"""Replies that are a row of blocks (a thought, a text, a call), each closed before the next opens."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal

from app.gateway.gateway import Generation
from app.http.generation.reply import Events, Object, Reply, mint
from app.messages import Delta

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    name: str | None  # of the tool that it calls
    key: str = field(default_factory=lambda: mint(""))  # for ids
    pieces: list[str] = field(default_factory=list)
    state: Literal["open", "complete", "cut"] = "open"

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self.blocks: list[Block] = []
        self.last = Delta("", [])

    @abstractmethod
    def snapshot(self) -> Object:
        """The reply as it stands."""

    @abstractmethod
    def opened(self, block: Block) -> Events: ...

    @abstractmethod
    def grew(self, block: Block, piece: str) -> Events: ...

    @abstractmethod
    def closed(self, block: Block) -> Events: ...

    def whole(self, deltas: list[Delta]) -> Object:
        for delta in deltas:
            deque(self.advance(delta), maxlen=0)  # builds the blocks; nobody reads the events
        return self.snapshot()

    def advance(self, delta: Delta) -> Events:
        self.last = delta
        for kind, name, piece in _pieces(delta):
            if name or not self.blocks or self.blocks[-1].kind != kind:
                yield from self._open(kind, name)
            if piece:
                self.blocks[-1].pieces.append(piece)
                yield from self.grew(self.blocks[-1], piece)
        if delta.finish_reason:
            if not self.blocks:  # clients take the first block without looking
                yield from self._open("text")
            yield from self._close("cut" if delta.finish_reason == "length" else "complete")

    def _open(self, kind: Kind, name: str | None = None) -> Events:
        if self.blocks:
            yield from self._close("complete")
        self.blocks.append(Block(kind, len(self.blocks), name))
        yield from self.opened(self.blocks[-1])

    def _close(self, state: Literal["complete", "cut"]) -> Events:
        self.blocks[-1].state = state
        yield from self.closed(self.blocks[-1])


def _pieces(delta: Delta) -> Iterator[tuple[Kind, str | None, str]]:
    """The rest of a call that is under way comes first: any text in the same delta was written after it."""
    rest = list(takewhile(lambda call: call.name is None, delta.calls))
    for call in rest:
        yield "call", None, call.arguments
    if delta.reasoning:
        yield "reasoning", None, delta.reasoning
    if delta.text:
        yield "text", None, delta.text
    for call in delta.calls[len(rest) :]:
        yield "call", call.name, call.arguments
