"""The messages of a chat completion request. They accept the SDK's response objects unchanged."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from app.http.generation.conversation import Message, RefusalPart, join_text, tool_call
from app.http.generation.fields import (
    MAX_TOOLS,
    TEXT_ONLY,
    ContentParts,
    JsonObjectOrString,
    ShortString,
    ToolName,
)
from app.http.inputs import FailFastList, RequestObject


class ChatTextPart(RequestObject):
    """A text part of a message's content."""

    ignored_keys = frozenset({"cache_control", "prompt_cache_breakpoint"})

    type: Literal["text"]
    text: str


class ChatFunctionCall(RequestObject):
    """The function name and arguments of a tool call."""

    ignored_keys = frozenset({"parsed_arguments"})

    name: ToolName
    arguments: JsonObjectOrString = Field(default={})


class ChatToolCall(RequestObject):
    """A tool call that the assistant made earlier."""

    ignored_keys = frozenset({"index"})

    id: ShortString
    type: Literal["function"] = "function"
    function: ChatFunctionCall


class ChatUserMessage(RequestObject):
    """A user, system or developer message."""

    unsupported_keys: ClassVar = {"tool_calls": [[]]}

    role: Literal["system", "developer", "user"]
    content: str | ContentParts[ChatTextPart]
    name: ShortString | None = None

    def to_message(self) -> Message:
        return Message(self.role, [join_text(self.content)], name=self.name)


class ChatAssistantMessage(RequestObject):
    """An assistant's message, with any reasoning and tool calls."""

    ignored_keys = frozenset({"annotations", "parsed"})
    unsupported_keys: ClassVar = {"function_call": [], "audio": []}
    hints: ClassVar = {"function_call": "use 'tool_calls'", "audio": TEXT_ONLY}

    role: Literal["assistant"]
    content: str | ContentParts[Annotated[ChatTextPart | RefusalPart, Field(discriminator="type")]] = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Annotated[FailFastList[ChatToolCall], Field(max_length=MAX_TOOLS)] = Field(default=[])
    name: ShortString | None = None

    def to_message(self) -> Message:
        calls = [tool_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        reasoning = self.reasoning_content or self.reasoning
        return Message(self.role, [join_text(self.content), self.refusal], [reasoning], calls, self.name)


class ChatToolMessage(RequestObject):
    """The result of a tool call."""

    role: Literal["tool"]
    content: str | ContentParts[ChatTextPart] = ""
    tool_call_id: ShortString
    name: ShortString | None = None

    def to_message(self) -> Message:
        return Message(self.role, [join_text(self.content)], name=self.name, call_id=self.tool_call_id)


ChatMessage = Annotated[ChatUserMessage | ChatAssistantMessage | ChatToolMessage, Field(discriminator="role")]
