"""The messages and content blocks of a request to Anthropic's Messages API."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from app.messages import ImageInput
from app.messages.openai_form import tool_call
from app.protocol.conversation import ImagePart, Message, content_parts
from app.protocol.fields import ContentParts, JsonObject, ShortString, ToolName, drop_hosted_items
from app.protocol.objects import RequestObject


class ContentBlock(RequestObject):
    """The base of the content blocks."""

    no_op_keys = frozenset({"cache_control"})


class TextBlock(ContentBlock):
    """A block of text."""

    no_op_keys = ContentBlock.no_op_keys | {"parsed_output"}
    hint_keys: ClassVar = {"citations": [[]]}

    type: Literal["text"]
    text: str

    def to_message(self, role: str) -> Message:
        return Message(role, [self.text])


class Base64Source(RequestObject):
    """An image's file, in base64."""

    type: Literal["base64"]
    media_type: Annotated[str, Field(pattern=r"^[\w.+/-]{1,100}$")]
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(RequestObject):
    """An image's address."""

    type: Literal["url"]
    url: str


class ImageBlock(ImagePart):
    """An image."""

    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")

    def to_image(self) -> ImageInput:
        return ImageInput(self.source.url)

    def to_message(self, role: str) -> Message:
        return Message(role, [self.to_image()])


class ThinkingBlock(ContentBlock):
    """The model's reasoning in an earlier message."""

    no_op_keys = ContentBlock.no_op_keys | {"signature"}

    type: Literal["thinking"]
    thinking: str

    def to_message(self, role: str) -> Message:
        return Message(role, reasoning=[self.thinking])


class ToolUseBlock(ContentBlock):
    """A tool call that the model made earlier."""

    no_op_keys = ContentBlock.no_op_keys | {"caller"}

    type: Literal["tool_use"]
    id: ShortString
    name: ToolName
    input: JsonObject

    def to_message(self, role: str) -> Message:
        return Message(role, calls=[tool_call(self.id, self.name, self.input)])


class ToolResultBlock(ContentBlock):
    """The result of a tool call."""

    hint_keys: ClassVar = {"status": ["completed"]}

    type: Literal["tool_result"]
    tool_use_id: ShortString
    content: str | ContentParts[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]] = ""
    is_error: bool = False

    def to_message(self, role: str) -> Message:
        """Return a tool message. Chat templates have no flag for a failed call, so the text says it."""
        parts = content_parts(self.content)
        if self.is_error:
            text = parts.pop(0) if parts and isinstance(parts[0], str) else ""
            parts.insert(0, f"Error: {text}")
        return Message("tool", parts, call_id=self.tool_use_id)


class AnthropicUserMessage(RequestObject):
    """A user or system message, which may hold tool results."""

    role: Literal["user", "system"]
    content: (
        str | ContentParts[Annotated[TextBlock | ImageBlock | ToolResultBlock, Field(discriminator="type")]]
    )


def _is_hosted(block_type: str) -> bool:
    """Whether a block is encrypted reasoning, or the call or the result of a tool that a server ran."""
    return block_type == "redacted_thinking" or block_type.endswith(("_tool_use", "_tool_result"))


class AnthropicAssistantMessage(RequestObject):
    """An assistant's message, which may hold reasoning and tool calls."""

    role: Literal["assistant"]
    content: Annotated[
        str
        | ContentParts[
            Annotated[TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock, Field(discriminator="type")]
        ],
        drop_hosted_items(_is_hosted),
    ]


AnthropicMessage = Annotated[AnthropicUserMessage | AnthropicAssistantMessage, Field(discriminator="role")]


def split_message(message: AnthropicMessage) -> list[Message]:
    """Convert a message into one Message for each of its content blocks."""
    if isinstance(message.content, str):
        return [Message(message.role, [message.content])]
    return [block.to_message(message.role) for block in message.content] or [Message(message.role)]
