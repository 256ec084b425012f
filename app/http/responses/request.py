"""The request of the Responses API, and its translation into a GenerateRequest."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from app.http.responses.items import ConversationItem, ItemReference, ResponseInput, ResponseMessage
from app.http.responses.tools import (
    OfferedTool,
    ResponseTools,
    ToolChoiceAllowed,
    ToolChoiceFunction,
    flatten_tools,
)
from app.messages import ChatPrompt, GenerateRequest
from app.protocol.conversation import Message, merge_consecutive
from app.protocol.fields import (
    JsonObject,
    JsonSchemaFormat,
    ShortString,
    TextOrJsonFormat,
    reject_forced_hosted_tool,
)
from app.protocol.generation import OPENAI_NO_OP_KEYS, BaseGenerationRequest
from app.protocol.objects import RequestObject
from app.protocol.reasoning import ReasoningEffort, ReasoningParams, TemplateKwargs
from app.protocol.tools import ToolChoiceMode, resolve_tool_choice, unique_tools

_ECHOED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "text",
    "tool_choice",
    "tools",
    "truncation",
}

ResponseTextFormat = Annotated[TextOrJsonFormat | JsonSchemaFormat, Field(discriminator="type")]
ResponseToolChoice = Annotated[
    ToolChoiceMode | Annotated[ToolChoiceFunction | ToolChoiceAllowed, Field(discriminator="type")],
    reject_forced_hosted_tool("function", "custom", "allowed_tools"),
]


class ResponseTextConfig(RequestObject):
    """The format of the output text."""

    hint_keys: ClassVar = {"verbosity": ["medium"]}

    format: ResponseTextFormat = TextOrJsonFormat(type="text")


class ResponseReasoningConfig(RequestObject):
    """How much the model reasons before it answers."""

    no_op_keys = frozenset({"summary", "generate_summary"})  # the full reasoning is always returned
    hint_keys: ClassVar = {"context": ["auto"], "mode": ["standard"]}

    effort: ReasoningEffort | None = None


class ResponsesRequest(BaseGenerationRequest):
    """A request for a model response."""

    # `max_tool_calls` limits only hosted tools, and we have none.
    no_op_keys = OPENAI_NO_OP_KEYS | {"stream_options", "max_tool_calls"}
    hint_keys: ClassVar = {
        "context_management": [[]],
        "include": [[], ["reasoning.encrypted_content"]],  # reasoning is sent back as plain text
    }
    unsupported_keys: ClassVar = {
        "conversation": [],
        "prompt": [],
        "background": [False],
        "top_logprobs": [0],
    }
    remedies: ClassVar = {
        "conversation": "use 'previous_response_id'",
        "prompt": "send its text as 'instructions'",
        "background": "wait for the response or stream it",
        "top_logprobs": "use /v1/chat/completions",
    }

    input: ResponseInput
    previous_response_id: ShortString | None = None
    store: bool | None = None
    instructions: str | None = None
    max_output_tokens: PositiveInt | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: ResponseTools = Field(default=[])
    tool_choice: ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: ResponseTextConfig = ResponseTextConfig()
    reasoning: ResponseReasoningConfig = ResponseReasoningConfig()
    chat_template_kwargs: TemplateKwargs = Field(default={})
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
        reasoning = ReasoningParams.from_effort(self.reasoning.effort)
        tools = unique_tools(tool.function for tool in self.offered_tools)
        system = [Message("system", [self.instructions])] if self.instructions else []
        messages = merge_consecutive(system + [item.to_message() for item in conversation])
        chat = ChatPrompt(
            [message.to_dict() for message in messages],
            reasoning.apply_to(self.chat_template_kwargs),
            tools=tools,
            reasoning_effort=self.reasoning.effort,
        )
        return self._build_request(
            chat,
            fingerprint,
            max_tokens=self.max_output_tokens,
            tool_choice=resolve_tool_choice(self.tool_choice, self.parallel_tool_calls, tools),
            constraint=self.text.format.constraint("text.format"),
            thinking_budget=reasoning.budget,
            truncate_prompt_tokens=self.truncate_prompt_tokens or (-1 if self.truncation == "auto" else None),
        )

    def echoed_fields(self) -> dict[str, Any]:
        """Return the request's fields that the response repeats."""
        echoed = self.model_dump(include=_ECHOED_FIELDS, by_alias=True)
        echoed["reasoning"]["summary"] = None
        if "strict" in (text_format := echoed["text"]["format"]):
            text_format["strict"] = bool(text_format["strict"])
        return echoed
