"""The requests of Anthropic's Messages API, and their translation into a GenerateRequest."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from app.errors import InvalidRequest
from app.http.anthropic.messages import AnthropicMessage, TextBlock, split_message
from app.messages import ChatPrompt, Constraint, GenerateRequest, Tool, ToolChoice
from app.protocol.conversation import Message, join_text, merge_consecutive
from app.protocol.fields import (
    ContentParts,
    JsonObject,
    JsonSchemaFormat,
    MessageList,
    ShortString,
    StopStrings,
    TokenBudget,
    ToolList,
    ToolName,
    drop_hosted_tools,
)
from app.protocol.generation import BaseGenerationRequest
from app.protocol.ignored import ignore
from app.protocol.objects import FailFastList, RequestBody, RequestObject
from app.protocol.reasoning import ReasoningEffort, ReasoningParams, TemplateKwargs
from app.protocol.tools import resolve_tool_choice, unique_tools

# Claude Code starts its system prompt with this block, which changes with each request and would defeat the
# prefix cache. It is meant for Anthropic's servers and not for the model.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:.*\s*")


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


class ThinkingConfig(RequestObject):
    """Whether the model reasons, for how many tokens, and whether the reasoning is returned."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenBudget | None = None
    display: ShortString = "summarized"  # any value but `omitted` shows it


class AnthropicOutputConfig(RequestObject):
    """The reasoning effort, and the format of the output."""

    effort: ReasoningEffort | None = None
    format: JsonSchemaFormat | None = None


class ContextManagement(RequestObject):
    """Edits by which a server may shorten a long conversation. We make none."""

    edits: Annotated[FailFastList[JsonObject], Field(max_length=64)] = Field(default=[])

    @model_validator(mode="after")
    def _ignore_edits(self) -> Self:
        for edit in self.edits:
            if edit.get("keep") not in ("all", {"type": "all"}):  # that one would change nothing
                ignore(f"context_management.{edit.get('type')}")
        return self


class CountTokensRequest(RequestBody):
    """A conversation whose input tokens are to be counted."""

    no_op_keys = frozenset({"cache_control", "metadata", "service_tier", "speed"})
    hint_keys: ClassVar = {"container": [], "mcp_servers": [[]]}
    unsupported_keys: ClassVar = {"inference_geo": ["global"]}

    model: str
    messages: MessageList[AnthropicMessage]
    system: str | ContentParts[TextBlock] = ""
    tools: Annotated[ToolList[AnthropicTool], drop_hosted_tools("custom")] = Field(default=[])
    tool_choice: ToolChoiceByMode | ToolChoiceTool = Field(
        ToolChoiceByMode(type="auto"), discriminator="type"
    )
    thinking: ThinkingConfig | None = None
    output_config: AnthropicOutputConfig = AnthropicOutputConfig()
    output_format: JsonSchemaFormat | None = None  # the older place of `output_config.format`
    context_management: ContextManagement | None = None
    chat_template_kwargs: TemplateKwargs = Field(default={})

    def to_chat(self) -> ChatPrompt:
        """Return the chat prompt. A final assistant message is a prefill, which the model continues."""
        messages = self._conversation()
        prefilled = messages[-1].role == "assistant"
        if messages[-1].calls:
            raise InvalidRequest("A 'tool_use' must be followed by a message with its result.", "messages")
        return ChatPrompt(
            [message.to_dict() for message in messages],
            self._reasoning().apply_to(self.chat_template_kwargs),
            add_generation_prompt=not prefilled,
            tools=unique_tools(tool.to_tool() for tool in self.tools),
            continue_final_message=prefilled,
            reasoning_effort=self.output_config.effort,
        )

    def _conversation(self) -> list[Message]:
        """Return the system prompt and the messages, without a final assistant message that is empty."""
        blocks = self.system
        if isinstance(blocks, list):
            blocks = [block for block in blocks if not _BILLING_HEADER.fullmatch(block.text)]
        system = [Message("system", [join_text(blocks)])] if blocks else []
        parts = [part for message in self.messages for part in split_message(message)]
        messages = merge_consecutive(system + parts)
        is_empty_prefill = len(messages) > 1 and messages[-1].to_dict() == Message("assistant").to_dict()
        return messages[:-1] if is_empty_prefill else messages

    def _reasoning(self) -> ReasoningParams:
        """Return the reasoning settings. It is off by default, as clients expect text in the first block."""
        effort = ReasoningParams.from_effort(self.output_config.effort)
        if self.thinking is None:
            return ReasoningParams(bool(effort.enabled), effort.budget)
        budget = self.thinking.budget_tokens
        return ReasoningParams(self.thinking.type != "disabled", effort.budget if budget is None else budget)


class MessagesRequest(CountTokensRequest, BaseGenerationRequest):
    """A request for the next message of a conversation."""

    max_tokens: PositiveInt
    stop_sequences: StopStrings = Field(default=[])

    @property
    def shows_reasoning(self) -> bool:
        return self.thinking is None or self.thinking.display != "omitted"

    def to_request(self, fingerprint: str | None) -> GenerateRequest:
        chat, parallel = self.to_chat(), not self.tool_choice.disable_parallel_tool_use
        output_format, constraint = self.output_config.format or self.output_format, None
        if output_format:  # this protocol has no lenient form of it
            constraint = Constraint("json", output_format.json_schema, "output_config.format")
        return self._build_request(
            chat,
            fingerprint,
            max_tokens=self.max_tokens,
            stop=tuple(self.stop_sequences),
            tool_choice=resolve_tool_choice(self.tool_choice, parallel, chat.tools),
            constraint=constraint,
            thinking_budget=self._reasoning().budget,
        )
