"""The request of the Responses API, and its translation into a GenerateRequest."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from app.http.generation.conversation import Message, merge_consecutive
from app.http.generation.fields import (
    MAX_TOOLS,
    JsonObject,
    JsonSchemaFormat,
    MessageList,
    TextOrJsonFormat,
    ToolList,
    ToolName,
    function_tools_only,
)
from app.http.generation.reasoning import ReasoningEffort, ReasoningParams, TemplateKwargs
from app.http.generation.request import OPENAI_IGNORED_KEYS, BaseGenerationRequest
from app.http.generation.tools import FunctionDefinition, ToolChoiceMode, resolve_tool_choice, unique_tools
from app.http.inputs import NonEmptyList, RequestObject
from app.http.responses.items import STATELESS_HINT, ResponseInputItem
from app.messages import ChatPrompt, Constraint, GenerateRequest, ToolChoice

_ECHOED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "text",
    "tool_choice",
    "tools",
}


class ResponseFunctionTool(FunctionDefinition):
    """A function that the model may call."""

    type: Literal["function"] = "function"


class ToolChoiceFunction(RequestObject):
    """A choice of one function by its name."""

    type: Literal["function"]
    name: ToolName

    def to_tool_choice(self, parallel: bool) -> ToolChoice:
        return ToolChoice("required", (self.name,), parallel=False)


class ToolChoiceAllowed(RequestObject):
    """A `tool_choice` that limits the model to some of the tools."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[NonEmptyList[ToolChoiceFunction], Field(max_length=MAX_TOOLS)]

    def to_tool_choice(self, parallel: bool) -> ToolChoice:
        return ToolChoice(self.mode, tuple(tool.name for tool in self.tools), parallel)


ResponseTextFormat = Annotated[TextOrJsonFormat | JsonSchemaFormat, Field(discriminator="type")]
ResponseToolChoice = Annotated[ToolChoiceFunction | ToolChoiceAllowed, Field(discriminator="type")]


class ResponseTextConfig(RequestObject):
    """The format of the output text."""

    unsupported_keys: ClassVar = {"verbosity": ["medium"]}

    format: ResponseTextFormat = TextOrJsonFormat(type="text")


class ResponseReasoningConfig(RequestObject):
    """How much the model reasons before it answers."""

    ignored_keys = frozenset({"summary", "generate_summary"})  # the full reasoning is always returned
    unsupported_keys: ClassVar = {"context": ["auto"], "mode": ["standard"]}

    effort: ReasoningEffort | None = None


class ResponsesRequest(BaseGenerationRequest):
    """A request for a model response. Nothing is stored, so `input` must hold the whole conversation."""

    # `max_tool_calls` limits only built-in tools, and we have none.
    ignored_keys = OPENAI_IGNORED_KEYS | {"stream_options", "max_tool_calls"}
    unsupported_keys: ClassVar = {
        "previous_response_id": [],
        "conversation": [],
        "prompt": [],
        "background": [False],
        "context_management": [[]],
        "truncation": ["disabled"],
        "include": [[], ["reasoning.encrypted_content"]],  # reasoning is sent back as plain text
        "top_logprobs": [0],
    }
    hints: ClassVar = {
        "previous_response_id": STATELESS_HINT,
        "conversation": STATELESS_HINT,
        "prompt": STATELESS_HINT,
        "background": "it stores nothing, so wait for the response or stream it",
        "top_logprobs": "use /v1/chat/completions",
    }

    input: str | MessageList[ResponseInputItem]
    instructions: str | None = None
    max_output_tokens: PositiveInt | None = None
    tools: ToolList[Annotated[ResponseFunctionTool, function_tools_only("function")]] = Field(default=[])
    tool_choice: ToolChoiceMode | ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: ResponseTextConfig = ResponseTextConfig()
    reasoning: ResponseReasoningConfig = ResponseReasoningConfig()
    chat_template_kwargs: TemplateKwargs = Field(default={})
    metadata: JsonObject = Field(default={})

    def to_request(self, fingerprint: str | None) -> GenerateRequest:
        reasoning = ReasoningParams.from_effort(self.reasoning.effort)
        tools = unique_tools(function.to_tool() for function in self.tools)
        messages = [message.to_dict() for message in merge_consecutive(self._conversation())]
        schema = self.text.format.required_schema
        return self._build_request(
            ChatPrompt(messages, reasoning.apply_to(self.chat_template_kwargs), tools=tools),
            fingerprint,
            max_tokens=self.max_output_tokens,
            tool_choice=resolve_tool_choice(self.tool_choice, self.parallel_tool_calls, tools),
            constraint=None if schema is None else Constraint("json", schema, "text.format"),
            thinking_budget=reasoning.budget,
        )

    def echoed_fields(self) -> dict[str, Any]:
        """Return the request's fields that the response repeats.

        A sampling parameter that was left out is null, because only the replica knows the model's default.
        """
        sent = self.model_fields_set & {"temperature", "top_p"}
        echoed = self.model_dump(include=_ECHOED_FIELDS | sent, by_alias=True)
        return {"temperature": None, "top_p": None} | echoed

    def _conversation(self) -> list[Message]:
        system = [Message("system", [self.instructions])] if self.instructions else []
        if isinstance(self.input, str):
            return [*system, Message("user", [self.input])]
        return system + [item.to_message() for item in self.input]
