"""A request for a response, and its translation into a GenerateRequest."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from app.http.generation.fields import MAX_TOOLS, JsonObject, Messages, ToolName, Tools, functions_only
from app.http.generation.formats import PlainFormat, SchemaFormat
from app.http.generation.parameters import OPENAI_BOOKKEEPING, GenerationBody
from app.http.generation.thinking import Effort, TemplateVariables, Thinking
from app.http.generation.tools import Function, Mode, choose, distinct
from app.http.generation.turns import Turn, merged
from app.http.inputs import Part, Some
from app.http.responses.items import STATELESS, InputItem
from app.messages import Chat, Constraint, GenerateRequest, ToolChoice

# The parameters that a response repeats.
_SETTINGS = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "text",
    "tool_choice",
    "tools",
}


class FunctionTool(Function):
    type: Literal["function"] = "function"


class NamedTool(Part):
    type: Literal["function"]
    name: ToolName

    def choice(self, parallel: bool) -> ToolChoice:
        return ToolChoice("required", (self.name,), parallel=False)


class AllowedTools(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[Some[NamedTool], Field(max_length=MAX_TOOLS)]

    def choice(self, parallel: bool) -> ToolChoice:
        return ToolChoice(self.mode, tuple(tool.name for tool in self.tools), parallel)


class TextOptions(Part):
    unsupported: ClassVar = {"verbosity": ["medium"]}

    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")


class ReasoningOptions(Part):
    harmless = frozenset({"summary", "generate_summary"})  # the whole thought is always given
    unsupported: ClassVar = {"context": ["auto"], "mode": ["standard"]}

    effort: Effort | None = None


class ResponsesBody(GenerationBody):
    harmless = OPENAI_BOOKKEEPING | {"stream_options", "max_tool_calls"}  # the latter counts built-in tools
    unsupported: ClassVar = {
        "previous_response_id": [],
        "conversation": [],
        "prompt": [],
        "background": [False],
        "context_management": [[]],
        "truncation": ["disabled"],
        "include": [[], ["reasoning.encrypted_content"]],  # a thought can be sent back in the clear
        "top_logprobs": [0],
    }
    advice: ClassVar = {
        "previous_response_id": STATELESS,
        "conversation": STATELESS,
        "prompt": STATELESS,
        "background": "it stores nothing, so wait for the response or stream it",
        "top_logprobs": "use /v1/chat/completions",
    }

    input: str | Messages[InputItem]
    instructions: str | None = None
    max_output_tokens: PositiveInt | None = None
    tools: Tools[Annotated[FunctionTool, functions_only("function")]] = Field(default=[])
    tool_choice: Mode | Annotated[NamedTool | AllowedTools, Field(discriminator="type")] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: TemplateVariables = Field(default={})
    metadata: JsonObject = Field(default={})

    def request(self, fingerprint: str | None) -> GenerateRequest:
        thinking = Thinking.of(self.reasoning.effort)
        tools = distinct(function.tool() for function in self.tools)
        messages = [turn.message() for turn in merged(self._turns())]
        schema = self.text.format.required_schema
        return self._request(
            Chat(messages, thinking.switch(self.chat_template_kwargs), tools=tools),
            fingerprint,
            max_tokens=self.max_output_tokens,
            tool_choice=choose(self.tool_choice, self.parallel_tool_calls, tools),
            constraint=None if schema is None else Constraint("json", schema, "text.format"),
            thinking_budget=thinking.budget,
        )

    def settings(self) -> dict[str, Any]:
        """A sampling parameter that was left to the model is null, because only the replica knows it."""
        sent = self.model_fields_set & {"temperature", "top_p"}
        return {"temperature": None, "top_p": None} | self.model_dump(include=_SETTINGS | sent, by_alias=True)

    def _turns(self) -> list[Turn]:
        system = [Turn("system", [self.instructions])] if self.instructions else []
        if isinstance(self.input, str):
            return [*system, Turn("user", [self.input])]
        return system + [item.turn() for item in self.input]
