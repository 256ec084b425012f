"""The messages of a chat completion request. They accept the SDK's response objects unchanged."""

from collections import deque
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from app.errors import InvalidRequest
from app.messages import ImageInput
from app.messages.openai_form import tool_call
from app.protocol.conversation import ImagePart, Message, RefusalPart, content_parts
from app.protocol.fields import (
    MAX_TOOLS,
    TEXT_ONLY,
    CallArguments,
    ContentParts,
    ShortString,
    ToolName,
)
from app.protocol.objects import FailFastList, RequestObject, unsupported


class ChatTextPart(RequestObject):
    """A text part of a message's content."""

    no_op_keys = frozenset({"cache_control", "prompt_cache_breakpoint"})
    hint_keys: ClassVar = {"citations": [[]]}

    type: Literal["text"]
    text: str


class ChatImageUrl(RequestObject):
    """An image's `data:` URL or its address."""

    url: str
    detail: ShortString | None = None


class ChatImagePart(ImagePart):
    """An image in a message's content."""

    no_op_keys = ImagePart.no_op_keys | {"uuid"}  # vLLM's cache key; ours is the content's hash

    type: Literal["image_url"]
    image_url: Annotated[
        ChatImageUrl, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)
    ]

    def to_image(self) -> ImageInput:
        return ImageInput(self.image_url.url, self.image_url.detail)


ChatContent = str | ContentParts[Annotated[ChatTextPart | ChatImagePart, Field(discriminator="type")]]


class ChatFunctionCall(RequestObject):
    """The function name and arguments of a tool call."""

    no_op_keys = frozenset({"parsed_arguments"})

    name: ToolName
    arguments: CallArguments = Field(default={})


class ChatToolCall(RequestObject):
    """A tool call that the assistant made earlier."""

    no_op_keys = frozenset({"index"})

    id: ShortString = ""
    type: Literal["function"] = "function"
    function: ChatFunctionCall


class ChatUserMessage(RequestObject):
    """A user, system or developer message."""

    unsupported_keys = unsupported(tool_calls=[[]])

    role: Literal["system", "developer", "user"]
    content: ChatContent = ""
    name: ShortString | None = None

    def to_message(self) -> Message:
        return Message(self.role, content_parts(self.content), name=self.name)


class ChatAssistantMessage(RequestObject):
    """An assistant's message, with any reasoning and tool calls."""

    no_op_keys = frozenset({"annotations", "cache_control", "id", "parsed", "provider_specific_fields"})
    unsupported_keys = unsupported(TEXT_ONLY, audio=[])

    role: Literal["assistant"]
    content: (
        str | ContentParts[Annotated[ChatTextPart | ChatImagePart | RefusalPart, Field(discriminator="type")]]
    ) = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Annotated[FailFastList[ChatToolCall], Field(max_length=MAX_TOOLS)] = Field(default=[])
    function_call: ChatFunctionCall | None = None  # the older form of `tool_calls`
    name: ShortString | None = None

    def to_message(self) -> Message:
        calls = [tool_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        if self.function_call:
            calls.append(tool_call("", self.function_call.name, self.function_call.arguments))
        reasoning = self.reasoning_content or self.reasoning
        return Message(self.role, [*content_parts(self.content), self.refusal], [reasoning], calls, self.name)


class ChatToolMessage(RequestObject):
    """The result of a tool call."""

    role: Literal["tool", "function"]
    content: ChatContent = ""
    tool_call_id: ShortString = ""
    name: ShortString | None = None

    def to_message(self) -> Message:
        return Message("tool", content_parts(self.content), name=self.name, call_id=self.tool_call_id)


ChatMessage = Annotated[ChatUserMessage | ChatAssistantMessage | ChatToolMessage, Field(discriminator="role")]


def to_messages(chat: list[ChatMessage]) -> list[Message]:
    """Convert a chat. Calls without ids are given some, and results without ids answer those in order."""
    messages, unanswered = [message.to_message() for message in chat], deque[str]()
    for position, message in enumerate(messages):
        for index, call in enumerate(message.calls):
            if not call["id"]:
                call["id"] = f"call_{position}_{index}"
                unanswered.append(call["id"])
        if message.role == "tool" and not message.call_id:
            if not unanswered:
                param = f"messages.{position}.tool_call_id"
                raise InvalidRequest(f"'{param}': Field required.", param)
            message.call_id = unanswered.popleft()
    return messages
