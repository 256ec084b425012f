"""The request of the Responses API, and its translation into a GenerateRequest."""

from functools import cached_property
from typing import Annotated, Any

from pydantic import Field

from app.http.responses.items import ConversationItem, ItemReference, ResponseInput, ResponseMessage
from app.http.responses.tools import (
    OfferedTool,
    ResponseTools,
    ToolChoiceAllowed,
    ToolChoiceFunction,
    flatten_tools,
)
from app.messages import GenerateRequest
from app.protocol.chat import BaseChatRequest
from app.protocol.conversation import merge_consecutive
from app.protocol.dialects import GENERATION_DEMANDS
from app.protocol.fields import JsonObject, ShortString, reject_forced_hosted_tool
from app.protocol.generation import MAX_TOKENS_NAMES, TokenLimit
from app.protocol.objects import named, unsupported
from app.protocol.tools import ToolChoiceMode, resolve_tool_choice, unique_tools

_ECHOED_FIELDS = {
    "instructions",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "text",
    "tool_choice",
    "tools",
    "truncation",
}

ResponseToolChoice = Annotated[
    ToolChoiceMode | Annotated[ToolChoiceFunction | ToolChoiceAllowed, Field(discriminator="type")],
    reject_forced_hosted_tool("function", "custom", "allowed_tools"),
]


class ResponsesRequest(BaseChatRequest):
    """A request for a model response."""

    unsupported_keys = GENERATION_DEMANDS | unsupported("send its text as 'instructions'", prompt=[])

    input: ResponseInput
    previous_response_id: ShortString | None = None
    store: bool | None = None
    max_tokens: Annotated[TokenLimit | None, named("max_output_tokens", *MAX_TOKENS_NAMES)] = None
    tools: ResponseTools = Field(default=[])
    tool_choice: ResponseToolChoice = "auto"
    metadata: JsonObject = Field(default={})

    @property
    def input_items(self) -> list[ConversationItem | ItemReference]:
        return (
            [ResponseMessage(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )

    @cached_property
    def offered_tools(self) -> list[OfferedTool]:
        return flatten_tools(self.tools)

    def to_request(self, conversation: list[ConversationItem], fingerprint: str | None) -> GenerateRequest:
        """Translate this request, given its conversation with all that it refers to filled in."""
        tools = unique_tools(tool.function for tool in self.offered_tools)
        messages = merge_consecutive(self._system_messages() + [item.to_message() for item in conversation])
        choice = resolve_tool_choice(self.tool_choice, self.parallel_tool_calls, tools)
        return self._build_chat_request(self._build_chat(messages, tools=tools), fingerprint, choice)

    def echoed_fields(self) -> dict[str, Any]:
        """Return the request's fields that the response repeats."""
        echoed = self.model_dump(include=_ECHOED_FIELDS, by_alias=True)
        echoed["reasoning"]["summary"] = None
        if "strict" in (text_format := echoed["text"]["format"]):
            text_format["strict"] = bool(text_format["strict"])
        return echoed
