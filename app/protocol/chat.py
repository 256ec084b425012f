"""The parameters of a chat that every protocol takes, whichever of them they come from."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from app.messages import EFFORT_BUDGETS, ChatPrompt, Constraint, GenerateRequest, ImageInput, ToolChoice
from app.protocol.conversation import Message, join_text
from app.protocol.dialects import GENERATION_HINTS, NO_OP_KEYS, PROMPT_DEMANDS
from app.protocol.fields import ContentParts, JsonSchemaFormat, TextOrJsonFormat
from app.protocol.generation import BaseGenerationRequest
from app.protocol.objects import RequestBody, RequestObject, named
from app.protocol.openai.messages import ChatTextPart
from app.protocol.reasoning import (
    ReasoningBudget,
    ReasoningConfig,
    ReasoningEffort,
    TemplateKwargs,
    ThinkingConfig,
)

# Claude Code starts its system prompt with this block, which changes with each request and would defeat the
# prefix cache. It is meant for Anthropic's servers and not for the model.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:.*\s*")
_BUDGET_NAMES = (
    "thinking_token_budget",
    "thinking_budget_tokens",
    "reasoning_budget_tokens",
    "thinking_budget",
)


class OutputConfig(RequestObject):
    """Anthropic's settings for the reasoning effort, and for the format of the output."""

    effort: ReasoningEffort | None = None
    format: JsonSchemaFormat | None = None


class TextConfig(RequestObject):
    """The Responses API's settings for the format of the output."""

    hint_keys: ClassVar = {"verbosity": ["medium"]}

    format: TextOrJsonFormat | JsonSchemaFormat = Field(
        default=TextOrJsonFormat(type="text"), discriminator="type"
    )


class ChatPromptFields(RequestBody):
    """The fields that shape a chat's prompt, other than its messages and its tools."""

    no_op_keys = NO_OP_KEYS
    hint_keys = GENERATION_HINTS
    unsupported_keys = PROMPT_DEMANDS
    reasons_by_default: ClassVar[bool | None] = None  # None: as the chat template has it

    system: Annotated[str | ContentParts[ChatTextPart], named("system", "system_prompt")] = ""
    instructions: str | None = None
    chat_template_kwargs: TemplateKwargs = Field(default={})
    enable_thinking: bool | None = None
    thinking: ThinkingConfig | None = None
    reasoning: ReasoningConfig = ReasoningConfig()
    reasoning_effort: ReasoningEffort | None = None
    output_config: OutputConfig = OutputConfig()

    @property
    def effort(self) -> ReasoningEffort | None:
        return self.reasoning_effort or self.reasoning.effort or self.output_config.effort

    def _system_messages(self) -> list[Message]:
        """Return the system prompt that goes before the messages, if there is one."""
        system = self.system
        if isinstance(system, list):
            system = [block for block in system if not _BILLING_HEADER.fullmatch(block.text)]
        texts = [text for text in (join_text(system), self.instructions) if text]
        return [Message("system", [*texts])] if texts else []

    def _build_chat(self, messages: list[Message], **options: Any) -> ChatPrompt:
        """Build a ChatPrompt from the shared fields, and the protocol's own in `options`."""
        switches = (
            self.enable_thinking,
            self.thinking.type != "disabled" if self.thinking else None,
            self.reasoning.enabled,
            self.effort != "none" if self.effort else None,
            self.reasons_by_default,
        )
        enabled = next(({"enable_thinking": each} for each in switches if each is not None), {})
        dicts, kwargs = [message.to_dict() for message in messages], enabled | self.chat_template_kwargs
        images = {
            part.marker: part for each in messages for part in each.parts if isinstance(part, ImageInput)
        }
        return ChatPrompt(dicts, kwargs, reasoning_effort=self.effort, images=images, **options)


class BaseChatRequest(BaseGenerationRequest, ChatPromptFields):
    """The fields that all requests for a chat's next message share."""

    thinking_token_budget: Annotated[ReasoningBudget | None, named(*_BUDGET_NAMES)] = None
    include_reasoning: bool = True
    parallel_tool_calls: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    text: TextConfig = TextConfig()
    output_format: JsonSchemaFormat | None = None  # the older place of `output_config.format`

    @property
    def shows_reasoning(self) -> bool:
        is_omitted = self.reasoning.exclude or (self.thinking and self.thinking.display == "omitted")
        return self.include_reasoning and not is_omitted

    def _build_chat_request(
        self, chat: ChatPrompt, fingerprint: str | None, tool_choice: ToolChoice, **options: Any
    ) -> GenerateRequest:
        budgets = (
            self.thinking_token_budget,
            self.thinking.budget_tokens if self.thinking else None,
            self.reasoning.max_tokens,
            EFFORT_BUDGETS.get(self.effort or "none"),
        )
        return self._build_request(
            chat,
            fingerprint,
            tool_choice=tool_choice,
            thinking_budget=next((budget for budget in budgets if budget not in (None, -1)), None),
            drops_old_turns=self.truncation == "auto",
            **options,
        )

    def _candidates(self) -> Iterator[Constraint]:
        yield from super()._candidates()
        if constraint := self.text.format.constraint("text.format"):
            yield constraint
        if output_format := self.output_config.format or self.output_format:  # Anthropic's is always strict
            yield Constraint("json", output_format.json_schema, "output_config.format")
