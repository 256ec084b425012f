"""Reads a response template: transformers' description of a model's output, which some tokenizers ship."""

import re
from dataclasses import dataclass
from typing import Any

from app.text.output_format import ReasoningTags
from app.text.tool_formats import WHITESPACE, ToolCallFormat, json_calls, json_list, loose_pattern


@dataclass(frozen=True)
class DeclaredFormat:
    """What a response template says, as far as we can use it."""

    call_format: ToolCallFormat | None
    reasoning_tags: ReasoningTags | None
    fields: dict[str, dict[str, Any]]  # the delimiters of the content, and of reasoning without plain tags


def read(response_template: dict[str, Any] | None) -> DeclaredFormat:
    fields = (response_template or {}).get("fields", {})
    tags, other_fields = None, {"content": _delimiters(fields.get("content", {}))}
    for name in fields.keys() & {"thinking", "reasoning", "reasoning_content"}:
        start, end = _delimiter_text(fields[name], "open"), _delimiter_text(fields[name], "close")
        if start and end:
            tags = ReasoningTags(start, end)
        else:
            other_fields["reasoning"] = _delimiters(fields[name])
    return DeclaredFormat(_call_format(fields.get("tool_calls", {})), tags, other_fields)


def _call_format(spec: dict[str, Any]) -> ToolCallFormat | None:
    """Read the `tool_calls` field, as a format whose arguments are JSON."""
    start, end = _delimiter_pattern(spec, "open").removeprefix(WHITESPACE), _delimiter_pattern(spec, "close")
    start, *after_name = re.split(r"\(\?P<name>(?:[^()\\]|\\.)*\)", start, maxsplit=1)
    if not start or not all(map(_llguidance_supports, [start, *after_name, end])):
        return None
    start, end = f"(?:{_unname_groups(start)})", f"(?:{_unname_groups(end)})"
    if after_name:  # the tool's name is inside the start delimiter
        before_arguments, close = _unname_groups(after_name[0]) + WHITESPACE, WHITESPACE + end
        return ToolCallFormat(start, "", before_arguments, close + WHITESPACE + start, close)
    if spec.get("transform_each") and spec.get("content") == "json":  # all calls are in one JSON list
        return json_list(start + loose_pattern(" ["), loose_pattern(" ] ") + end)
    return json_calls(start, end)


def _delimiter_literals(spec: dict[str, Any], side: str) -> list[str]:
    given = spec.get(side, [])
    return [given] if isinstance(given, str) else list(given)


def _delimiter_pattern(spec: dict[str, Any], side: str) -> str:
    if literals := _delimiter_literals(spec, side):
        return "|".join(map(loose_pattern, literals))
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
