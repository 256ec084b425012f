"""Converts the messages of any protocol into the form that chat templates take."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, Protocol, Self

from pydantic import Field, model_validator

from app.messages import ImageInput
from app.messages.images import is_image_url
from app.protocol.objects import RequestObject


class HasText(Protocol):
    """A content part that has text."""

    @property
    def text(self) -> str: ...


class ImagePart(RequestObject):
    """The base of each protocol's content part for an image."""

    no_op_keys = frozenset({"cache_control", "prompt_cache_breakpoint"})

    @abstractmethod
    def to_image(self) -> ImageInput: ...

    @model_validator(mode="after")
    def _check_scheme(self) -> Self:
        if not is_image_url(self.to_image().url):
            raise ValueError("an image's URL must begin with data:, http:// or https://")
        return self


class RefusalPart(RequestObject):
    """A refusal in an assistant's earlier message. The model sees it as ordinary text."""

    type: Literal["refusal"]
    text: str = Field(alias="refusal")


def join_text(content: str | Sequence[HasText]) -> str:
    """Return a message's content as one string, with a newline between its parts."""
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def content_parts(content: str | Sequence[HasText | ImagePart]) -> list[str | ImageInput]:
    """Return the texts and images of a message's content."""
    if isinstance(content, str):
        return [content]
    parts: list[str | ImageInput] = []
    for is_image, run in groupby(content, key=lambda part: isinstance(part, ImagePart)):
        group: list[Any] = list(run)
        parts += [part.to_image() for part in group] if is_image else [join_text(group)]
    return parts


@dataclass
class Message:
    """A chat message, or a part of one, in a form that does not depend on the protocol."""

    role: str
    parts: list[str | ImageInput] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    name: str | None = None
    call_id: str | None = None  # in a tool result, the call that it answers

    def to_dict(self) -> dict[str, Any]:
        """Return the message as a chat template takes it."""
        # Empty values are left out, because templates test whether a key is present.
        extras = {"name": self.name, "reasoning_content": _join(self.reasoning), "tool_calls": self.calls}
        message = {"role": self.role, "content": _join(self.parts)}
        result = {} if self.call_id is None else {"tool_call_id": self.call_id}
        return message | result | {key: value for key, value in extras.items() if value}


def merge_consecutive(messages: Iterable[Message]) -> list[Message]:
    """Merge consecutive messages that have the same role. Tool results stay separate."""
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1].role == message.role != "tool":
            merged[-1].parts += message.parts
            merged[-1].reasoning += message.reasoning
            merged[-1].calls += message.calls
        else:
            merged.append(message)
    return merged


def _join(parts: Sequence[str | ImageInput]) -> str:
    """Join the parts that are not empty, with a newline between two texts. An image becomes its marker."""
    runs = groupby(filter(None, parts), key=lambda part: isinstance(part, str))
    return "".join(
        ("\n" if is_text else "").join(part if isinstance(part, str) else part.marker for part in run)
        for is_text, run in runs
    )
