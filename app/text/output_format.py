"""How a model marks its reasoning and tool calls, and which of them one output may contain.

The grammar and the output parser are both built from these descriptions, so they cannot disagree.
"""

from dataclasses import astuple, dataclass, field
from typing import Any

from app.messages import ChatPrompt, Constraint, GenerateRequest, Prompt, Tool
from app.text.tool_formats import HARMONY, HERMES, LLAMA3, MISTRAL, ToolCallFormat


@dataclass(frozen=True)
class ReasoningTags:
    """The literal texts that enclose a model's reasoning."""

    start: str
    end: str
    end_is_turn_header: bool = False  # so a prompt that ends with it has not closed any reasoning


THINK, MISTRAL_THINK = ReasoningTags("<think>", "</think>"), ReasoningTags("[THINK]", "[/THINK]")

# In Harmony, reasoning, a remark before a call and the answer are each a message on a channel of its own.
HARMONY_ANALYSIS = ReasoningTags("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", True)
HARMONY_DELIMITERS = ("<|channel|>final<|message|>", "<|channel|>commentary<|message|>", HARMONY_ANALYSIS.end)


@dataclass(frozen=True)
class OutputFormat:
    """How a model writes reasoning, content and tool calls, as detected from its templates."""

    tool_call_format: ToolCallFormat
    reasoning_tags: ReasoningTags
    is_reasoning_model: bool
    content_delimiters: tuple[str, ...]  # texts around the content that are no part of it
    response_fields: dict[str, dict[str, Any]]  # a response template's other fields, for the parser

    @property
    def takes_effort(self) -> bool:
        """Whether the template has a `reasoning_effort` of low, medium or high."""
        return self.tool_call_format == HARMONY

    def markers(self, special_tokens: dict[int, str]) -> frozenset[int]:
        """Return the special tokens that are part of a delimiter, and so must be decoded as text.

        Those of the commonest formats always are, as a fine-tune may use them unannounced.
        """
        formats = (self, HERMES, LLAMA3, MISTRAL, THINK, MISTRAL_THINK)
        delimiters = str([astuple(each) for each in formats]).replace("\\", "")
        return frozenset(token for token, text in special_tokens.items() if text in delimiters)


@dataclass(frozen=True)
class OutputSpec:
    """What the output for one prompt may contain: reasoning, tool calls, and free or constrained content."""

    constraint: Constraint | None = None
    continues_prompt: bool = True  # False: it is a new message of a chat
    reasoning_tags: ReasoningTags | None = None  # None: the output cannot begin with reasoning
    starts_in_reasoning: bool = False  # the prompt already ends with the start tag
    expects_reasoning: bool = False
    reasoning_budget: int | None = None  # in tokens
    tools: tuple[Tool, ...] = ()  # those that may be called
    tool_call_format: ToolCallFormat = HERMES
    must_call_tool: bool = False
    parallel_tool_calls: bool = True
    content_delimiters: tuple[str, ...] = ()
    response_fields: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def for_prompt(
        cls, request: GenerateRequest, prompt: Prompt, output_format: OutputFormat, prompt_end: str
    ) -> "OutputSpec":
        """Combine the request's options, the model's format, and the text that the prompt ends with."""
        if not isinstance(prompt, ChatPrompt):
            return cls(request.constraint)
        choice, enable_thinking = request.tool_choice, prompt.template_kwargs.get("enable_thinking")
        tools = [tool for tool in prompt.tools if not choice.names or tool.name in choice.names]
        must_call = choice.mode == "required"
        tags = output_format.reasoning_tags
        started = prompt_end.rstrip().endswith(tags.start)
        closed = prompt_end.rstrip().endswith(tags.end) and not tags.end_is_turn_header
        ended = closed or prompt.continue_final_message
        enabled = output_format.is_reasoning_model or enable_thinking is True
        expected = enable_thinking is not False and (started or (enabled and not ended))
        # Any model may reason without being asked to, except where that would let it avoid a grammar.
        allowed = (
            started or expected or not (request.constraint or must_call or prompt.continue_final_message)
        )
        return cls(
            constraint=request.constraint,
            continues_prompt=prompt.continue_final_message,
            reasoning_tags=tags if allowed else None,
            starts_in_reasoning=started,
            expects_reasoning=expected,
            reasoning_budget=0 if enable_thinking is False else request.thinking_budget,
            tools=() if choice.mode == "none" else tuple(tools),
            tool_call_format=output_format.tool_call_format,
            must_call_tool=must_call,
            parallel_tool_calls=choice.parallel,
            content_delimiters=output_format.content_delimiters,
            response_fields=output_format.response_fields,
        )
