"""The messages of a conversation, gathered from any protocol into the form that chat templates take."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol


class HasText(Protocol):
    @property
    def text(self) -> str: ...


def joined(content: str | Sequence[HasText]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass
class Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    name: str | None = None
    call_id: str | None = None  # of the call whose result this is

    def message(self) -> dict[str, Any]:
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.calls
        ]
        # Templates ask whether a key is there, not whether it is empty.
        extras = {"name": self.name, "reasoning_content": _lines(self.thoughts), "tool_calls": calls}
        message = {"role": self.role, "content": _lines(self.texts)}
        result = {} if self.call_id is None else {"tool_call_id": self.call_id}
        return message | result | {key: value for key, value in extras.items() if value}


def merged(pieces: Iterable[Turn]) -> list[Turn]:
    """One turn for each run of one speaker's pieces. The results of calls stay apart."""
    turns: list[Turn] = []
    for piece in pieces:
        if turns and turns[-1].role == piece.role != "tool":
            turns[-1].texts += piece.texts
            turns[-1].thoughts += piece.thoughts
            turns[-1].calls += piece.calls
        else:
            turns.append(piece)
    return turns


def _lines(texts: list[str]) -> str:
    return "\n".join(filter(None, texts))
