"""How a model marks its reasoning and tool calls, and which of them one output may contain.

The grammar and the output parser are both built from these descriptions, so they cannot disagree.
"""

import json
import re
from dataclasses import astuple, dataclass, field
from typing import Any

from app.messages import ChatPrompt, Constraint, GenerateRequest, Prompt, Tool

WHITESPACE = r"[ \n]{0,2}"  # bounded, or a model under a grammar could write white space for ever


def _loose_pattern(text: str) -> str:
    """Return a pattern for `text` in which all white space is optional."""
    return WHITESPACE.join(map(re.escape, re.split(r"\s+", text)))


@dataclass(frozen=True)
class ToolCallFormat:
    """The patterns that surround tool calls, in the syntax that Python's and llguidance's regexes share.

    An output has `start`, one or more calls joined by `separator`, and `end`. A call has `before_name`,
    the tool's name, `after_name`, a JSON object, and `after_arguments`.
    """

    start: str
    before_name: str
    after_name: str
    after_arguments: str
    separator: str
    end: str = ""
    anchored: bool = False  # `start` could be ordinary text, so it counts only where the content begins


_NAME_KEY, _ARGUMENTS_KEY = _loose_pattern(' {"name": "'), _loose_pattern('", "arguments": ')
_LLAMA3_START = rf"""\{{({_loose_pattern('"type": "function", ')})?{_loose_pattern('"name": "')}"""

HERMES = ToolCallFormat(
    "<tool_call>", _NAME_KEY, _ARGUMENTS_KEY, _loose_pattern("} </tool_call>"), WHITESPACE + "<tool_call>"
)
LLAMA3 = ToolCallFormat(
    start=rf"(<\|python_tag\|>)?{_LLAMA3_START}",
    before_name="",
    after_name=_loose_pattern('", "parameters": '),
    after_arguments=r"\}",
    separator=f";{WHITESPACE}{_LLAMA3_START}",
    anchored=True,
)
MISTRAL_LIST = ToolCallFormat(_loose_pattern("[TOOL_CALLS] ["), _NAME_KEY, _ARGUMENTS_KEY, r"\}", ",", r"\]")
MISTRAL = ToolCallFormat(
    r"\[TOOL_CALLS\]", "", r"(\[CALL_ID\][a-zA-Z0-9]{9})?\[ARGS\]", "", r"\[TOOL_CALLS\]"
)

# A chat template has the format of the first of these keywords that it contains.
_FORMAT_BY_KEYWORD = {"[ARGS]": MISTRAL, "[TOOL_CALLS]": MISTRAL_LIST, "ipython": LLAMA3}


@dataclass(frozen=True)
class ReasoningTags:
    """The literal texts that enclose a model's reasoning."""

    start: str
    end: str


THINK, MISTRAL_THINK = ReasoningTags("<think>", "</think>"), ReasoningTags("[THINK]", "[/THINK]")


@dataclass(frozen=True)
class OutputFormat:
    """How a model writes reasoning and tool calls, as detected from its templates.

    A response template is transformers' description of a model's output, which some tokenizers ship.
    """

    tool_call_format: ToolCallFormat
    has_native_tools: bool  # whether the chat template itself describes tools and writes calls that way
    reasoning_tags: ReasoningTags
    is_reasoning_model: bool
    response_fields: dict[str, dict[str, Any]]  # the response template's other fields, for the parser

    @classmethod
    def detect(cls, chat_template: str, response_template: dict[str, Any] | None) -> "OutputFormat":
        """Read the format from the templates. The fallback is Hermes tool calls and `<think>` tags."""
        fields = (response_template or {}).get("fields", {})
        calls = next((each for keyword, each in _FORMAT_BY_KEYWORD.items() if keyword in chat_template), None)
        calls = calls or _declared_tool_call_format(fields.get("tool_calls", {}))
        calls = calls or (HERMES if "<tool_call>" in chat_template else None)
        native = calls is not None and re.search(r"\btools\b", chat_template) is not None

        other_fields = {"content": _delimiters(fields.get("content", {}))}
        tags = next((each for each in (THINK, MISTRAL_THINK) if each.start in chat_template), None)
        for name in fields.keys() & {"thinking", "reasoning", "reasoning_content"}:
            start, end = _delimiter_text(fields[name], "open"), _delimiter_text(fields[name], "close")
            if start and end:
                tags = ReasoningTags(start, end)
            else:
                other_fields["reasoning"] = _delimiters(fields[name])
        return cls(calls if calls and native else HERMES, native, tags or THINK, bool(tags), other_fields)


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
        ended = prompt_end.rstrip().endswith(tags.end) or prompt.continue_final_message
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
            response_fields=output_format.response_fields,
        )


def is_marker_token(token: str, response_template: dict[str, Any] | None) -> bool:
    """Whether this special token is part of a format's delimiters, and so must be decoded as text."""
    delimiters = [astuple(each) for each in (HERMES, LLAMA3, MISTRAL, THINK, MISTRAL_THINK)]
    return token in f"{delimiters}{json.dumps(response_template, ensure_ascii=False)}".replace("\\", "")


def _declared_tool_call_format(spec: dict[str, Any]) -> ToolCallFormat | None:
    """Read a response template's `tool_calls` field. Whatever it says, arguments are constrained to JSON."""
    start, end = _delimiter_pattern(spec, "open").removeprefix(WHITESPACE), _delimiter_pattern(spec, "close")
    start, *after_name = re.split(r"\(\?P<name>(?:[^()\\]|\\.)*\)", start, maxsplit=1)
    if not start or not all(map(_llguidance_supports, [start, *after_name, end])):
        return None
    start, end = f"(?:{_unname_groups(start)})", f"(?:{_unname_groups(end)})"
    if after_name:  # the tool's name is inside the start delimiter
        before_arguments = _unname_groups(after_name[0]) + WHITESPACE
        return ToolCallFormat(start, "", before_arguments, WHITESPACE + end, WHITESPACE + start)
    if spec.get("transform_each") and spec.get("content") == "json":  # all calls are in one JSON list
        start, end = start + _loose_pattern(" ["), _loose_pattern(" ] ") + end
        return ToolCallFormat(start, _NAME_KEY, _ARGUMENTS_KEY, r"\}", ",", end)
    return ToolCallFormat(start, _NAME_KEY, _ARGUMENTS_KEY, _loose_pattern("} ") + end, WHITESPACE + start)


def _delimiter_literals(spec: dict[str, Any], side: str) -> list[str]:
    given = spec.get(side, [])
    return [given] if isinstance(given, str) else list(given)


def _delimiter_pattern(spec: dict[str, Any], side: str) -> str:
    if literals := _delimiter_literals(spec, side):
        return "|".join(map(_loose_pattern, literals))
    return str(spec.get(f"{side}_pattern", "")).replace(r"\s*", WHITESPACE)


def _delimiter_text(spec: dict[str, Any], side: str) -> str | None:
    """Return a text that the delimiter matches, or None if its pattern is not a plain literal."""
    if literals := _delimiter_literals(spec, side):
        return literals[0].strip()
    pattern = spec.get(f"{side}_pattern", "")
    text = re.sub(r"\\(\W)", r"\1", pattern.replace(r"\s*", ""))
    return text if re.fullmatch(pattern, text) else None


def _delimiters(spec: dict[str, Any]) -> dict[str, Any]:
    """Reduce a field of a response template to its delimiters."""
    literals: dict[str, Any] = {key: spec[key] for key in ("open", "close") if key in spec}
    patterns = {key: _unname_groups(spec[key]) for key in ("open_pattern", "close_pattern") if key in spec}
    return literals | patterns


def _llguidance_supports(pattern: str) -> bool:
    """Whether the pattern is valid and has no look-around or anchor, which llguidance lacks."""
    try:
        re.compile(pattern)
    except re.error:
        return False
    return not re.search(r"\(\?<?[=!]|\\[AZbB]|(?<![\\\[])[$^]", pattern)


def _unname_groups(pattern: str) -> str:
    return re.sub(r"\(\?P<\w+>", "(?:", pattern)
