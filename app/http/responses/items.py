"""The input items of the Responses API. They accept an earlier response's output items unchanged."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from app.http.responses.tools import CUSTOM_INPUT, function_name
from app.messages import ImageInput
from app.messages.openai_form import tool_call
from app.protocol.conversation import ImagePart, Message, RefusalPart, content_parts, join_text
from app.protocol.fields import (
    CallArguments,
    ContentParts,
    MessageList,
    ShortString,
    ToolName,
    drop_hosted_items,
)
from app.protocol.objects import RequestObject, unsupported


class ResponseTextPart(RequestObject):
    """A text part of an item's content."""

    no_op_keys = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class ResponseImagePart(ImagePart):
    """An image in an item's content."""

    unsupported_keys = unsupported("send the image as a data URL in 'image_url'", file_id=[])

    type: Literal["input_image"]
    image_url: str
    detail: ShortString | None = None

    def to_image(self) -> ImageInput:
        return ImageInput(self.image_url, self.detail)


class ResponseItem(RequestObject):
    """The base of the input items."""

    no_op_keys = frozenset({"id", "status"})


class ResponseMessage(ResponseItem):
    """A system, developer, user or assistant message."""

    no_op_keys = ResponseItem.no_op_keys | {"phase"}

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: (
        str
        | ContentParts[
            Annotated[ResponseTextPart | ResponseImagePart | RefusalPart, Field(discriminator="type")]
        ]
    )

    def to_message(self) -> Message:
        return Message(self.role, content_parts(self.content))


class ResponseReasoningItem(ResponseItem):
    """The model's reasoning in an earlier response."""

    hint_keys: ClassVar = {"encrypted_content": [""]}

    type: Literal["reasoning"]
    content: ContentParts[ResponseTextPart] = Field(default=[])
    summary: ContentParts[ResponseTextPart] = Field(default=[])

    def to_message(self) -> Message:
        return Message("assistant", reasoning=[join_text(self.content or self.summary)])


class ResponseFunctionCall(ResponseItem):
    """A function call that the model made earlier."""

    no_op_keys = ResponseItem.no_op_keys | {"parsed_arguments", "caller"}

    type: Literal["function_call"]
    call_id: ShortString
    name: ToolName
    namespace: ToolName | None = None
    arguments: CallArguments

    def to_message(self) -> Message:
        name = function_name(self.namespace, self.name)
        return Message("assistant", calls=[tool_call(self.call_id, name, self.arguments)])


class ResponseFunctionCallOutput(ResponseItem):
    """The result of a call of a function or a custom tool."""

    no_op_keys = ResponseItem.no_op_keys | {"caller"}

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: ShortString
    output: str | ContentParts[Annotated[ResponseTextPart | ResponseImagePart, Field(discriminator="type")]]
    name: ShortString | None = None

    def to_message(self) -> Message:
        return Message("tool", content_parts(self.output), name=self.name, call_id=self.call_id)


class ResponseCustomToolCall(ResponseItem):
    """A call of a custom tool that the model made earlier."""

    type: Literal["custom_tool_call"]
    call_id: ShortString
    name: ToolName
    namespace: ToolName | None = None
    input: str

    def to_message(self) -> Message:
        name = function_name(self.namespace, self.name)
        return Message("assistant", calls=[tool_call(self.call_id, name, {CUSTOM_INPUT: self.input})])


class ItemReference(RequestObject):
    """An output item of a stored response, by its id."""

    type: Literal["item_reference"]
    id: ShortString


def _add_default_type(item: Any) -> Any:
    """Fill in `type`, which messages and item references may leave out."""
    if not isinstance(item, dict):
        return item
    is_reference = "id" in item and item.keys() <= {"id", "type"}
    return item | {"type": item.get("type") or ("item_reference" if is_reference else "message")}


def _is_hosted(item_type: str) -> bool:
    """Whether an item is the call or the output of a tool that a server ran, such as `web_search_call`."""
    is_call = item_type.endswith(("_call", "_call_output")) or item_type.startswith(("mcp_", "tool_search"))
    return is_call and not item_type.startswith(("function_call", "custom_tool_call"))


ConversationItem = Annotated[
    ResponseMessage
    | ResponseReasoningItem
    | ResponseFunctionCall
    | ResponseCustomToolCall
    | ResponseFunctionCallOutput,
    Field(discriminator="type"),
]
_InputItem = Annotated[
    ConversationItem | ItemReference, Field(discriminator="type"), BeforeValidator(_add_default_type)
]
ResponseInput = Annotated[str | MessageList[_InputItem], drop_hosted_items(_is_hosted)]
