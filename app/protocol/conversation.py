"""Converts the messages of any protocol into the form that chat templates take."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from pydantic import Field

from app.protocol.objects import RequestObject


class HasText(Protocol):
    """A content part that has text."""

    @property
    def text(self) -> str: ...


class RefusalPart(RequestObject):
    """A refusal in an assistant's earlier message. The model sees it as ordinary text."""

    type: Literal["refusal"]
    text: str = Field(alias="refusal")


def join_text(content: str | Sequence[HasText]) -> str:
    """Return a message's content as one string, with a newline between its parts."""
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def tool_call(call_id: str, name: str, arguments: dict[str, Any] | str) -> dict[str, Any]:
    """Return a tool call in OpenAI's form. Chat templates take `arguments` as a dict, and clients as JSON."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass
class Message:
    """A chat message, or a part of one, in a form that does not depend on the protocol."""

    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    name: str | None = None
    call_id: str | None = None  # in a tool result, the call that it answers

    def to_dict(self) -> dict[str, Any]:
        """Return the message as a chat template takes it."""
        # Empty values are left out, because templates test whether a key is present.
        extras = {"name": self.name, "reasoning_content": _join(self.reasoning), "tool_calls": self.calls}
        message = {"role": self.role, "content": _join(self.texts)}
        result = {} if self.call_id is None else {"tool_call_id": self.call_id}
        return message | result | {key: value for key, value in extras.items() if value}


def merge_consecutive(messages: Iterable[Message]) -> list[Message]:
    """Merge consecutive messages that have the same role. Tool results stay separate."""
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1].role == message.role != "tool":
            merged[-1].texts += message.texts
            merged[-1].reasoning += message.reasoning
            merged[-1].calls += message.calls
        else:
            merged.append(message)
    return merged


def _join(texts: list[str]) -> str:
    """Join the texts that are not empty, with newlines."""
    return "\n".join(filter(None, texts))
