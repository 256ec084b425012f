"""The requests of Anthropic's Messages API, and their translation into a GenerateRequest."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from app.errors import InvalidRequest
from app.http.anthropic.messages import AnthropicMessage, split_message
from app.messages import ChatPrompt, GenerateRequest, Tool, ToolChoice
from app.protocol.chat import BaseChatRequest, ChatPromptFields
from app.protocol.conversation import Message, merge_consecutive
from app.protocol.fields import JsonObject, MessageList, ToolList, ToolName, drop_hosted_tools
from app.protocol.generation import MAX_TOKENS_NAMES, TokenLimit
from app.protocol.ignored import ignore
from app.protocol.objects import FailFastList, RequestObject, named
from app.protocol.tools import resolve_tool_choice, unique_tools


class AnthropicTool(RequestObject):
    """A tool that the model may call."""

    no_op_keys = frozenset({"cache_control", "eager_input_streaming"})
    hint_keys: ClassVar = {
        "defer_loading": [False],
        "allowed_callers": [["direct"]],
        "input_examples": [[]],
    }

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: JsonObject
    strict: bool | None = None

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.input_schema, self.strict)


class ToolChoiceByMode(RequestObject):
    """A `tool_choice` that allows a tool call (`auto`), requires one (`any`) or forbids it (`none`)."""

    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False

    def to_tool_choice(self, parallel: bool) -> ToolChoice:
        return ToolChoice("required" if self.type == "any" else self.type, parallel=parallel)


class ToolChoiceTool(RequestObject):
    """A `tool_choice` that requires a call of the named tool."""

    type: Literal["tool"]
    name: ToolName
    disable_parallel_tool_use: bool = False

    def to_tool_choice(self, parallel: bool) -> ToolChoice:
        return ToolChoice("required", (self.name,), parallel)


class ContextManagement(RequestObject):
    """Edits by which a server may shorten a long conversation. We make none."""

    edits: Annotated[FailFastList[JsonObject], Field(max_length=64)] = Field(default=[])

    @model_validator(mode="after")
    def _ignore_edits(self) -> Self:
        for edit in self.edits:
            if edit.get("keep") not in ("all", {"type": "all"}):  # keeping all changes nothing
                ignore(f"context_management.{edit.get('type')}")
        return self


class CountTokensRequest(ChatPromptFields):
    """A conversation whose input tokens are to be counted."""

    no_op_keys = ChatPromptFields.no_op_keys | {"output_format"}
    reasons_by_default = False  # clients expect text in the first block

    model: str
    messages: MessageList[AnthropicMessage]
    tools: Annotated[ToolList[AnthropicTool], drop_hosted_tools("custom")] = Field(default=[])
    tool_choice: ToolChoiceByMode | ToolChoiceTool = Field(
        ToolChoiceByMode(type="auto"), discriminator="type"
    )
    context_management: ContextManagement | None = None

    def to_chat(self) -> ChatPrompt:
        """Return the chat prompt. A final assistant message is a prefill, which the model continues."""
        messages = self._conversation()
        prefilled = messages[-1].role == "assistant"
        if messages[-1].calls:
            raise InvalidRequest("A 'tool_use' must be followed by a message with its result.", "messages")
        return self._build_chat(
            messages,
            add_generation_prompt=not prefilled,
            tools=unique_tools(tool.to_tool() for tool in self.tools),
            continue_final_message=prefilled,
        )

    def _conversation(self) -> list[Message]:
        """Return the system prompt and the messages, without a final assistant message that is empty."""
        parts = [part for message in self.messages for part in split_message(message)]
        messages = merge_consecutive(self._system_messages() + parts)
        is_empty_prefill = len(messages) > 1 and messages[-1].to_dict() == Message("assistant").to_dict()
        return messages[:-1] if is_empty_prefill else messages


class MessagesRequest(BaseChatRequest, CountTokensRequest):
    """A request for the next message of a conversation."""

    max_tokens: Annotated[TokenLimit, named(*MAX_TOKENS_NAMES)] = Field()

    def to_request(self, fingerprint: str | None) -> GenerateRequest:
        chat = self.to_chat()
        parallel = self.parallel_tool_calls and not self.tool_choice.disable_parallel_tool_use
        choice = resolve_tool_choice(self.tool_choice, parallel, chat.tools)
        return self._build_chat_request(chat, fingerprint, choice)
