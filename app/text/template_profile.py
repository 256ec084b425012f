"""Finds out what a chat template can render, and how its model writes, by rendering probe conversations."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from app.text import response_template
from app.text.format_detection import (
    CALL_ID,
    NAME,
    ONE_CALL,
    PROBE_TOOLS,
    TAG,
    Call,
    detect_call_format,
    round_trips,
    shared_start,
    writes_two_calls,
)
from app.text.history import HistoryStyle, Message, tool_schema, write_calls
from app.text.output_format import (
    HARMONY_ANALYSIS,
    HARMONY_DELIMITERS,
    MISTRAL_THINK,
    THINK,
    OutputFormat,
    ReasoningTags,
)
from app.text.tool_formats import (
    FIXED_FORMATS,
    FORMAT_BY_KEYWORD,
    HARMONY,
    MISTRAL,
    MISTRAL_LIST,
    ToolCallFormat,
)

Render = Callable[..., str]  # takes messages and `apply_chat_template`'s options; it raises ValueError

_QUESTION, _ANSWER, _REASONING, _RESULT = "ProbeQuestion", "ProbeAnswer", "ProbeReasoning", "ProbeResult"
_USER = {"role": "user", "content": _QUESTION}
_ASSISTANT = {"role": "assistant", "content": _ANSWER}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
_EXAMPLE: list[Call] = [("tool_name", {"argument": "value"})]


@dataclass(frozen=True)
class TemplateProfile:
    """What a template needs of a conversation, and what its model's outputs look like."""

    output_format: OutputFormat
    history: HistoryStyle
    tool_format: str  # a name from `CALL_TEMPLATES`, or `derived`
    describes_tools: bool  # whether the template itself tells the model of the tools
    call_example: str  # for our own description of the tools
    warning: str | None = None


class TemplateProber:
    """Renders probe conversations with one template. `profile` is the result."""

    def __init__(self, template: str, render: Render, eos_texts: Collection[str]) -> None:
        self._template, self._render = template, render
        self._eos = re.compile("|".join(map(re.escape, eos_texts)) or "(?!)")
        self._tools: list[Message] | None = [tool_schema(tool) for tool in PROBE_TOOLS]
        if NAME not in self._try([_USER], whole=True):
            self._tools = None
        self._prompt = self._try([_USER], add_generation_prompt=True)
        self._history = self._history_style()
        self._tags, self._delimiters = self._reasoning_and_content()

    def profile(self, shipped: dict[str, Any] | None, tool_format: str | None) -> TemplateProfile:
        """Combine the probes with a tokenizer's response template, and with the config's `tool_format`."""
        declared = response_template.read(shipped)
        call_format, name, history = self._tool_calls(declared.call_format, tool_format)
        is_fallback, warning = call_format is None, None
        if call_format is None:
            call_format, name, history = FIXED_FORMATS["hermes"], "hermes", self._as_text("hermes")
            history = replace(history, renders_results=False)
            if self._tools or self._history.renders_calls:
                warning = (
                    "The chat template's tool call format was not recognised, so tools are described in a "
                    "prompt of our own. Set `tool_format` if the model has one of the named formats."
                )
        tags, delimiters = declared.reasoning_tags or self._tags, self._delimiters
        if call_format == HARMONY:
            tags, delimiters = HARMONY_ANALYSIS, HARMONY_DELIMITERS
        output_format = OutputFormat(
            call_format,
            tags or THINK,
            is_reasoning_model=tags is not None,
            content_delimiters=delimiters,
            response_fields=declared.fields,
        )
        has_other_format = tool_format and self._history.renders_calls and not history.renders_calls
        describes_tools = bool(self._tools) and not is_fallback and not has_other_format
        example = self._write(_EXAMPLE).strip() if name == "derived" else write_calls(name, _EXAMPLE)
        return TemplateProfile(output_format, history, name, describes_tools, example, warning)

    def _tool_calls(
        self, declared: ToolCallFormat | None, name: str | None
    ) -> tuple[ToolCallFormat | None, str, HistoryStyle]:
        """Return the calls' format, its name, and how to give the template earlier calls."""
        history = self._history
        if name is None and history.renders_calls:
            found = declared or detect_call_format(self._write, self._delimiters)
            if found and found.start and not found.anchored and re.search(found.start, self._plain_answer):
                found = None  # every answer would be taken for the start of a call
            name = next((key for key, fixed in FIXED_FORMATS.items() if fixed == found), "derived")
            return found, name, replace(history, short_ids=found in (MISTRAL, MISTRAL_LIST))
        if name is None and self._tools:
            name = next((each for word, each in FORMAT_BY_KEYWORD.items() if word in self._template), None)
        if name is None:
            return None, "", history
        named = FIXED_FORMATS.get(name) or detect_call_format(partial(write_calls, name))
        if named and history.renders_calls and round_trips(named, self._write):
            return named, name, replace(history, short_ids=named in (MISTRAL, MISTRAL_LIST))
        return named, name, self._as_text(name)

    def _as_text(self, name: str) -> HistoryStyle:
        has_results = self._history.renders_results and name != "hermes"
        return replace(self._history, calls_as_text=name, renders_results=has_results)

    def _history_style(self) -> HistoryStyle:
        """Find the form in which the template takes earlier calls, their results and earlier reasoning."""
        plain = HistoryStyle()
        styles = [plain, replace(plain, arguments_as_text=True), replace(plain, needs_reasoning=True)]
        style = next((s for s in styles if NAME in self._try(s.adapt([_USER, _calling(ONE_CALL)]))), None)
        self._history = style = style or replace(plain, calls_as_text="hermes")
        result = {"role": "tool", "content": _RESULT, "tool_call_id": f"{CALL_ID}00"}
        with_result = self._try(style.adapt([_USER, _calling(ONE_CALL), result]), whole=True)
        style = replace(
            style,
            renders_results=_RESULT in with_result,
            one_call_per_turn=style.renders_calls and not writes_two_calls(self._write_turn),
        )
        for key in _REASONING_KEYS:
            style = replace(style, reasoning_key=key)
            if any(
                _REASONING in self._with_reasoning(style, turn) for turn in (_ASSISTANT, _calling(ONE_CALL))
            ):
                both = self._with_reasoning(style, _calling(ONE_CALL) | {"content": _ANSWER})
                return replace(style, reasoning_excludes_content=style.renders_calls and not both)
        return replace(style, reasoning_key=_REASONING_KEYS[0])

    def _reasoning_and_content(self) -> tuple[ReasoningTags | None, tuple[str, ...]]:
        """Return the tags around reasoning, and any texts that enclose the content."""
        answer, call = (
            self._with_reasoning(self._history, turn) for turn in (_ASSISTANT, _calling(ONE_CALL))
        )
        tags = next((each for each in (THINK, MISTRAL_THINK) if each.start in self._template), None)
        tags = tags or self._derive_tags(answer, call)
        text = answer if _REASONING in answer else self._try(self._history.adapt([_USER, _ASSISTANT]))
        self._plain_answer = text[len(shared_start(text, self._prompt)) :].partition(_ANSWER)[0]
        before, _, after = self._own_part(text, tags).partition(_ANSWER)
        ending = self._eos.search(after)
        delimiters = before.strip("\n"), after[: ending.start()].strip() if ending else ""
        return tags, tuple(each for each in delimiters if re.search(TAG, each) and not self._eos.search(each))

    def _derive_tags(self, answer: str, call: str) -> ReasoningTags | None:
        to_answer, to_call = (text.partition(_REASONING)[2] for text in (answer, call))
        if to_answer and to_call:  # what differs between them belongs to the content or to the call
            end = shared_start(to_answer, to_call).strip()
        else:
            end = found[0] if (found := re.match(rf"\s*({TAG})", to_answer or to_call)) else ""
        before = (answer if to_answer else call).partition(_REASONING)[0].rstrip()
        prompt = self._try([_USER], add_generation_prompt=True, enable_thinking=True)
        start = before.removeprefix(prompt) if before.startswith(prompt) else ""
        if not start.strip():  # the prompt opens the reasoning, with a last tag that the end may have too
            before = prompt.rstrip() if prompt.startswith(before) and end.strip() not in prompt else before
            endings = [before[found.start() :] for found in re.finditer(rf"{TAG}|(?m:^\w)", before)]
            start = next((ending for ending in reversed(endings) if ending not in end), "")
        if not (start and end.strip()) or self._eos.search(start + end):
            return None
        is_turn_header = prompt.endswith(end.strip()) and start not in prompt
        return ReasoningTags(start.strip("\n"), end.strip(), end_is_turn_header=is_turn_header)

    def _write(self, calls: list[Call]) -> str:
        """Return what the model would generate for some calls, after any reasoning and up to its EOS."""
        own = self._own_part(self._write_turn(calls), self._tags)
        if (ending := self._eos.search(own)) is not None:
            return own[: ending.start()]
        after_answer = self._try(self._history.adapt([_USER, _ASSISTANT])).partition(_ANSWER)[2]
        return own.removesuffix(after_answer)

    def _write_turn(self, calls: list[Call]) -> str:
        return self._try(replace(self._history, one_call_per_turn=False).adapt([_USER, _calling(calls)]))

    def _own_part(self, turn: str, tags: ReasoningTags | None) -> str:
        """Cut the generation prompt and any reasoning, even an empty one, off the text of a turn."""
        own = turn[len(shared_start(turn, self._prompt)) :]
        head = re.split(f"{NAME}|{_ANSWER}|tool_name", own, maxsplit=1)[0]
        return own[head.index(tags.end) + len(tags.end) :] if tags and tags.end in head else own

    def _with_reasoning(self, style: HistoryStyle, turn: Message) -> str:
        return self._try(style.adapt([_USER, turn | {"reasoning_content": _REASONING}]), enable_thinking=True)

    def _try(self, messages: list[Message], whole: bool = False, **options: Any) -> str:
        """Return the text after the question, or the `whole` text. It is empty if the template refuses."""
        try:
            text = self._render(messages, tools=self._tools, **options)
        except ValueError:
            return ""
        return text if whole else text.rpartition(_QUESTION)[2]


def _calling(calls: list[Call]) -> Message:
    tool_calls = [
        {"id": f"{CALL_ID}{index:02}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}
