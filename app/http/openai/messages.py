"""The messages of a chat completion request. The SDK's own reply objects can be sent back as they are."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from app.http.generation.fields import MAX_TOOLS, TEXT_ONLY, EncodedObject, Label, Parts, ToolName
from app.http.generation.turns import Call, Turn, joined
from app.http.inputs import Items, Part


class TextPart(Part):
    harmless = frozenset({"cache_control", "prompt_cache_breakpoint"})

    type: Literal["text"]
    text: str


class RefusalPart(Part):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class CalledFunction(Part):
    harmless = frozenset({"parsed_arguments"})

    name: ToolName
    arguments: EncodedObject = Field(default={})


class ToolCall(Part):
    harmless = frozenset({"index"})

    id: Label
    type: Literal["function"] = "function"
    function: CalledFunction


class PlainMessage(Part):
    unsupported: ClassVar = {"tool_calls": [[]]}

    role: Literal["system", "developer", "user"]
    content: str | Parts[TextPart]
    name: Label | None = None

    def turn(self) -> Turn:
        return Turn(self.role, [joined(self.content)], name=self.name)


class AssistantMessage(Part):
    harmless = frozenset({"annotations", "parsed"})
    unsupported: ClassVar = {"function_call": [], "audio": []}
    advice: ClassVar = {"function_call": "use 'tool_calls'", "audio": TEXT_ONLY}

    role: Literal["assistant"]
    content: str | Parts[Annotated[TextPart | RefusalPart, Field(discriminator="type")]] = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Annotated[Items[ToolCall], Field(max_length=MAX_TOOLS)] = Field(default=[])
    name: Label | None = None

    def turn(self) -> Turn:
        calls = [Call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        thought = self.reasoning_content or self.reasoning
        return Turn(self.role, [joined(self.content), self.refusal], [thought], calls, self.name)


class ToolMessage(Part):
    role: Literal["tool"]
    content: str | Parts[TextPart] = ""
    tool_call_id: Label
    name: Label | None = None

    def turn(self) -> Turn:
        return Turn(self.role, [joined(self.content)], name=self.name, call_id=self.tool_call_id)


Message = Annotated[PlainMessage | AssistantMessage | ToolMessage, Field(discriminator="role")]
