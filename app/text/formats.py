"""How a model marks its thoughts and its tool calls. The grammar and the parser both work from this."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

GAP = r"[ \n]{0,2}"  # bounded, or a model under a grammar could write white space for ever


def loose(text: str) -> str:
    """A pattern for `text` in which all white space is optional."""
    return GAP.join(map(re.escape, re.split(r"\s+", text)))


@dataclass(frozen=True)
class Calls:
    """The patterns around calls, in the syntax that Python's and llguidance's regexes share:

    opening, [before_name, NAME, after_name, {JSON}, after_arguments] joined by between, closing
    """

    opening: str
    before_name: str
    after_name: str
    after_arguments: str
    between: str
    closing: str = ""
    anchored: bool = False  # the opening could be ordinary text, so it counts only at the answer's start


_NAME_KEY, _ARGUMENTS_KEY = loose(' {"name": "'), loose('", "arguments": ')
_LLAMA3_START = rf"""\{{({loose('"type": "function", ')})?{loose('"name": "')}"""

HERMES = Calls("<tool_call>", _NAME_KEY, _ARGUMENTS_KEY, loose("} </tool_call>"), GAP + "<tool_call>")
LLAMA3 = Calls(
    rf"(<\|python_tag\|>)?{_LLAMA3_START}",
    "",
    loose('", "parameters": '),
    r"\}",
    f";{GAP}{_LLAMA3_START}",
    anchored=True,
)
MISTRAL_LIST = Calls(loose("[TOOL_CALLS] ["), _NAME_KEY, _ARGUMENTS_KEY, r"\}", ",", r"\]")
MISTRAL = Calls(r"\[TOOL_CALLS\]", "", r"(\[CALL_ID\][a-zA-Z0-9]{9})?\[ARGS\]", "", r"\[TOOL_CALLS\]")

# By a text that gives a chat template away. The first that occurs in it wins.
_KNOWN = {"[ARGS]": MISTRAL, "[TOOL_CALLS]": MISTRAL_LIST, "ipython": LLAMA3}


@dataclass(frozen=True)
class Thought:
    opening: str
    closing: str


THINK, MISTRAL_THINK = Thought("<think>", "</think>"), Thought("[THINK]", "[/THINK]")


@dataclass(frozen=True)
class Format:
    calls: Calls = HERMES
    native_tools: bool = False  # whether the chat template describes tools and writes calls in this form
    thought: Thought = THINK
    thinks: bool = False  # whether the model is known to
    regions: dict[str, dict[str, Any]] = field(default_factory=dict)  # more fields for transformers' parser

    @classmethod
    def of(cls, chat_template: str, response_template: dict[str, Any] | None = None) -> "Format":
        fields = (response_template or {}).get("fields", {})
        calls = next((calls for sign, calls in _KNOWN.items() if sign in chat_template), None)
        calls = calls or _shipped_calls(fields.get("tool_calls", {}))
        calls = calls or (HERMES if "<tool_call>" in chat_template else None)
        native = calls is not None and re.search(r"\btools\b", chat_template) is not None

        regions = {"content": _delimiters(fields.get("content", {}))}
        thought = next((t for t in (THINK, MISTRAL_THINK) if t.opening in chat_template), None)
        for name in fields.keys() & {"thinking", "reasoning", "reasoning_content"}:
            opening, closing = _spelled(fields[name], "open"), _spelled(fields[name], "close")
            if opening and closing:
                thought = Thought(opening, closing)
            else:
                regions["reasoning"] = _delimiters(fields[name])
        return cls(calls if calls and native else HERMES, native, thought or THINK, bool(thought), regions)


def is_marker(token: str, response_template: dict[str, Any] | None) -> bool:
    """Whether a format spells something with this special token, which must then count as text."""
    known = HERMES, LLAMA3, MISTRAL, THINK, MISTRAL_THINK
    return token in f"{known}{json.dumps(response_template, ensure_ascii=False)}".replace("\\", "")


def _shipped_calls(spec: dict[str, Any]) -> Calls | None:
    """The delimiters of a response template's calls. Between them, the arguments are always held to JSON."""
    opening, closing = _pattern(spec, "open").removeprefix(GAP), _pattern(spec, "close")
    opening, *named = re.split(r"\(\?P<name>(?:[^()\\]|\\.)*\)", opening, maxsplit=1)
    if not opening or not all(map(_is_portable, [opening, *named, closing])):
        return None
    opening, closing = f"(?:{_unnamed(opening)})", f"(?:{_unnamed(closing)})"
    if named:
        return Calls(opening, "", _unnamed(named[0]) + GAP, GAP + closing, GAP + opening)
    if spec.get("transform_each") and spec.get("content") == "json":
        return Calls(opening + loose(" ["), _NAME_KEY, _ARGUMENTS_KEY, r"\}", ",", loose(" ] ") + closing)
    return Calls(opening, _NAME_KEY, _ARGUMENTS_KEY, loose("} ") + closing, GAP + opening)


def _literals(spec: dict[str, Any], side: str) -> list[str]:
    given = spec.get(side, [])
    return [given] if isinstance(given, str) else list(given)


def _pattern(spec: dict[str, Any], side: str) -> str:
    if literals := _literals(spec, side):
        return "|".join(map(loose, literals))
    return str(spec.get(f"{side}_pattern", "")).replace(r"\s*", GAP)


def _is_portable(pattern: str) -> bool:
    """Whether it is a whole pattern with no look-around or anchor, which llguidance lacks."""
    try:
        re.compile(pattern)
    except re.error:
        return False
    return not re.search(r"\(\?<?[=!]|\\[AZbB]|(?<![\\\[])[$^]", pattern)


def _spelled(spec: dict[str, Any], side: str) -> str | None:
    """A text that the delimiter matches, where that is plain to see."""
    if literals := _literals(spec, side):
        return literals[0].strip()
    pattern = spec.get(f"{side}_pattern", "")
    text = re.sub(r"\\(\W)", r"\1", pattern.replace(r"\s*", ""))
    return text if re.fullmatch(pattern, text) else None


def _delimiters(spec: dict[str, Any]) -> dict[str, Any]:
    return {key: spec[key] for key in ("open", "close") if key in spec} | {
        key: _unnamed(spec[key]) for key in ("open_pattern", "close_pattern") if key in spec
    }


def _unnamed(pattern: str) -> str:
    return re.sub(r"\(\?P<\w+>", "(?:", pattern)
