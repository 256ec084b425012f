"""Anthropic's requests, and their translation into a GenerateRequest."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, PositiveInt

from app.errors import InvalidRequest
from app.http.anthropic.messages import Message, TextBlock, pieces
from app.http.generation.fields import (
    JsonObject,
    Messages,
    Parts,
    Stops,
    TokenCount,
    ToolName,
    Tools,
    functions_only,
)
from app.http.generation.formats import SchemaFormat
from app.http.generation.parameters import GenerationBody
from app.http.generation.thinking import Effort, TemplateVariables, Thinking
from app.http.generation.tools import choose, distinct
from app.http.generation.turns import Turn, joined, merged
from app.http.inputs import Body, Part
from app.messages import Chat, Constraint, GenerateRequest, Tool, ToolChoice


class CustomTool(Part):
    harmless = frozenset({"cache_control", "strict", "eager_input_streaming"})
    unsupported: ClassVar = {
        "defer_loading": [False],
        "allowed_callers": [["direct"]],
        "input_examples": [[]],
    }

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: JsonObject


class AnyTool(Part):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False

    def choice(self, parallel: bool) -> ToolChoice:
        return ToolChoice("required" if self.type == "any" else self.type, parallel=parallel)


class NamedTool(Part):
    type: Literal["tool"]
    name: ToolName
    disable_parallel_tool_use: bool = False

    def choice(self, parallel: bool) -> ToolChoice:
        return ToolChoice("required", (self.name,), parallel)


class ThinkingOptions(Part):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenCount | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputOptions(Part):
    effort: Effort | None = None
    format: SchemaFormat | None = None


class ConversationBody(Body):
    """What `count_tokens` takes."""

    harmless = frozenset({"cache_control", "metadata", "service_tier", "speed"})
    unsupported: ClassVar = {
        "container": [],
        "mcp_servers": [[]],
        "context_management": [],
        "inference_geo": [],
    }

    model: str
    messages: Messages[Message]
    system: str | Parts[TextBlock] = ""
    tools: Tools[Annotated[CustomTool, functions_only("custom")]] = Field(default=[])
    tool_choice: Annotated[AnyTool | NamedTool, Field(discriminator="type")] = AnyTool(type="auto")
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions = OutputOptions()
    chat_template_kwargs: TemplateVariables = Field(default={})

    def chat(self) -> Chat:
        turns = self._turns()
        prefilled = turns[-1].role == "assistant"
        if turns[-1].calls:
            raise InvalidRequest("A 'tool_use' must be followed by a message with its result.", "messages")
        return Chat(
            [turn.message() for turn in turns],
            self._thinking().switch(self.chat_template_kwargs),
            add_generation_prompt=not prefilled,
            tools=distinct(Tool(tool.name, tool.description, tool.input_schema) for tool in self.tools),
            continue_final_message=prefilled,
        )

    def _turns(self) -> list[Turn]:
        system = [Turn("system", [joined(self.system)])] if self.system else []
        turns = merged(system + [piece for message in self.messages for piece in pieces(message)])
        is_empty_prefill = len(turns) > 1 and turns[-1].message() == Turn("assistant").message()
        return turns[:-1] if is_empty_prefill else turns

    def _thinking(self) -> Thinking:
        """Off unless asked for: Anthropic's clients expect the text in the first block."""
        effort = Thinking.of(self.output_config.effort)
        if self.thinking is None:
            return Thinking(bool(effort.enabled), effort.budget)
        budget = self.thinking.budget_tokens
        return Thinking(self.thinking.type != "disabled", effort.budget if budget is None else budget)


class MessagesBody(ConversationBody, GenerationBody):
    max_tokens: PositiveInt
    stop_sequences: Stops = Field(default=[])

    @property
    def shows_thoughts(self) -> bool:
        return self.thinking is None or self.thinking.display != "omitted"

    def request(self, fingerprint: str | None) -> GenerateRequest:
        chat, output = self.chat(), self.output_config.format
        return self._request(
            chat,
            fingerprint,
            max_tokens=self.max_tokens,
            stop=tuple(self.stop_sequences),
            tool_choice=choose(self.tool_choice, not self.tool_choice.disable_parallel_tool_use, chat.tools),
            constraint=output and Constraint("json", output.required_schema, "output_config.format"),
            thinking_budget=self._thinking().budget,
        )
