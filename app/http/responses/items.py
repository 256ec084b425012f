"""The input items of the Responses API. They accept an earlier response's output items unchanged."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from app.http.generation.conversation import Message, RefusalPart, join_text, tool_call
from app.http.generation.fields import ContentParts, JsonObjectOrString, ShortString, ToolName
from app.http.inputs import RequestObject

STATELESS_HINT = "it stores nothing, so send the whole conversation as 'input'"


class ResponseTextPart(RequestObject):
    """A text part of an item's content."""

    ignored_keys = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class ResponseItem(RequestObject):
    """The base of the input items."""

    ignored_keys = frozenset({"id", "status"})


class ResponseMessage(ResponseItem):
    """A system, developer, user or assistant message."""

    ignored_keys = ResponseItem.ignored_keys | {"phase"}

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | ContentParts[Annotated[ResponseTextPart | RefusalPart, Field(discriminator="type")]]

    def to_message(self) -> Message:
        return Message(self.role, [join_text(self.content)])


class ResponseReasoningItem(ResponseItem):
    """The model's reasoning in an earlier response."""

    unsupported_keys: ClassVar = {"encrypted_content": [""]}

    type: Literal["reasoning"]
    content: ContentParts[ResponseTextPart] = Field(default=[])
    summary: ContentParts[ResponseTextPart] = Field(default=[])

    def to_message(self) -> Message:
        return Message("assistant", reasoning=[join_text(self.content or self.summary)])


class ResponseFunctionCall(ResponseItem):
    """A function call that the model made earlier."""

    ignored_keys = ResponseItem.ignored_keys | {"parsed_arguments", "caller"}

    type: Literal["function_call"]
    call_id: ShortString
    name: ToolName
    arguments: JsonObjectOrString

    def to_message(self) -> Message:
        return Message("assistant", calls=[tool_call(self.call_id, self.name, self.arguments)])


class ResponseFunctionCallOutput(ResponseItem):
    """The result of a function call."""

    ignored_keys = ResponseItem.ignored_keys | {"caller"}

    type: Literal["function_call_output"]
    call_id: ShortString
    output: str | ContentParts[ResponseTextPart]
    name: ShortString | None = None

    def to_message(self) -> Message:
        return Message("tool", [join_text(self.output)], name=self.name, call_id=self.call_id)


def _add_default_type(item: Any) -> Any:
    """Fill in `type`, which messages and item references may leave out, and reject the references."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() == {"id"} else "message")
    if kind == "item_reference":
        raise ValueError(f"This server cannot look an item up; {STATELESS_HINT}")
    return item | {"type": kind}


ResponseInputItem = Annotated[
    ResponseMessage | ResponseReasoningItem | ResponseFunctionCall | ResponseFunctionCallOutput,
    Field(discriminator="type"),
    BeforeValidator(_add_default_type),
]
