"""Anthropic's messages and their content blocks. Each block is a piece of a turn."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from app.http.generation.fields import JsonObject, Label, Parts, ToolName
from app.http.generation.turns import Call, Turn, joined
from app.http.inputs import Part


class Block(Part):
    harmless = frozenset({"cache_control"})


class TextBlock(Block):
    harmless = Block.harmless | {"parsed_output"}
    unsupported: ClassVar = {"citations": [[]]}

    type: Literal["text"]
    text: str

    def turn(self, role: str) -> Turn:
        return Turn(role, [self.text])


class ThinkingBlock(Block):
    harmless = Block.harmless | {"signature"}

    type: Literal["thinking"]
    thinking: str

    def turn(self, role: str) -> Turn:
        return Turn(role, thoughts=[self.thinking])


class ToolUseBlock(Block):
    harmless = Block.harmless | {"caller"}

    type: Literal["tool_use"]
    id: Label
    name: ToolName
    input: JsonObject

    def turn(self, role: str) -> Turn:
        return Turn(role, calls=[Call(self.id, self.name, self.input)])


class ToolResultBlock(Block):
    unsupported: ClassVar = {"status": ["completed"]}

    type: Literal["tool_result"]
    tool_use_id: Label
    content: str | Parts[TextBlock] = ""
    is_error: bool = False

    def turn(self, role: str) -> Turn:
        """Templates have no mark for a failed call, so the text has to say it."""
        text = joined(self.content)
        return Turn("tool", [f"Error: {text}" if self.is_error else text], call_id=self.tool_use_id)


class UserMessage(Part):
    role: Literal["user", "system"]
    content: str | Parts[Annotated[TextBlock | ToolResultBlock, Field(discriminator="type")]]


class AssistantMessage(Part):
    role: Literal["assistant"]
    content: str | Parts[Annotated[TextBlock | ThinkingBlock | ToolUseBlock, Field(discriminator="type")]]


Message = Annotated[UserMessage | AssistantMessage, Field(discriminator="role")]


def pieces(message: Message) -> list[Turn]:
    if isinstance(message.content, str):
        return [Turn(message.role, [message.content])]
    return [block.turn(message.role) for block in message.content] or [Turn(message.role)]
