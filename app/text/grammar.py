"""Structured output: compiles an `OutputSpec` to llguidance grammars, written in its variant of Lark.

A grammar covers the whole output: the reasoning, the content and the tool calls.
"""

import json
import re
from dataclasses import replace
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from app.errors import InvalidRequest
from app.messages import Constraint, Tool
from app.text.output_format import WHITESPACE, OutputSpec

# If white space were unlimited, a weak model could write nothing else until it reached `max_tokens`.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_LIMITS = LLParserLimits(verbose_errors=False)
# llguidance's own limits miss two things. It follows references recursively, so a long chain crashes the
# process, and the time to compile a pattern can grow faster than the pattern's length.
_MAX_REFERRING_OBJECTS = 2000
_MAX_PATTERN_LENGTH = 8192


def compile_grammars(spec: OutputSpec, tokenizer: LLTokenizer) -> list[LLMatcher]:
    """Return matchers of which the output must satisfy at least one.

    Compiling releases the GIL, so on a worker thread it does not stall the engine.
    """
    if spec.constraint and spec.tools and not spec.must_call_tool:
        # Content and calls may both begin with a brace. In one grammar, the lexer would pick one too soon.
        content_only, calls_only = replace(spec, tools=()), replace(spec, must_call_tool=True)
        return [_compile(content_only, tokenizer), _compile(calls_only, tokenizer)]
    return [_compile(spec, tokenizer)]


def matcher_error(matcher: LLMatcher) -> str:
    """Return the matcher's error message, without the lines that quote our grammar."""
    lines = [line.strip() for line in matcher.get_error().splitlines() if not re.match(r"\s*\d* \|", line)]
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(line[:150] for line in lines if line))[:600]


def _compile(spec: OutputSpec, tokenizer: LLTokenizer) -> LLMatcher:
    """Compile one grammar. If that fails, compile each schema alone, to tell the user which is at fault."""
    matcher = _make_matcher(_lark_grammar(spec), tokenizer)
    if not matcher.is_error():
        return matcher
    parts = [("tools", f"The schema of '{tool.name}'", _arguments_rule(tool)) for tool in spec.tools]
    if constraint := spec.constraint:
        parts.insert(0, (constraint.param, f"'{constraint.param}'", _constraint_rule(constraint)))
    for param, subject, rule in parts:
        if (alone := _make_matcher(f"start: {rule}", tokenizer)).is_error():
            raise InvalidRequest(f"{subject} cannot be enforced: {matcher_error(alone)}", param)
    param = constraint.param if constraint else "tools"
    raise InvalidRequest(
        f"The request's schemas cannot be enforced together: {matcher_error(matcher)}", param
    )


def _make_matcher(lark: str, tokenizer: LLTokenizer) -> LLMatcher:
    matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # some errors appear only when the first mask is computed
    return matcher


def _lark_grammar(spec: OutputSpec) -> str:
    rules = {"start": "answer", "ANY": "/(?s:.*)/", "PROSE": "ANY"}
    if tags := spec.reasoning_tags:
        rules["reasoning[lazy]"] = f"ANY {json.dumps(tags.end)}"
        rules["REASONING_START"] = _regex(rf"\s*{re.escape(tags.start)}")
        rules["start"] = r"reasoning /\n{0,2}/ answer"
        if not spec.starts_in_reasoning:
            rules["start"] = f"answer | {_regex(WHITESPACE + re.escape(tags.start))} {rules['start']}"
            rules["PROSE"] = "ANY & ~(REASONING_START ANY)"

    alternatives = []
    if not spec.must_call_tool:
        alternatives.append("content")
        rules["content"] = _constraint_rule(spec.constraint) if spec.constraint else "PROSE"
    if spec.tools:
        alternatives.append("before_calls calls")
        rules |= _tool_call_rules(spec)
        if spec.must_call_tool or spec.tool_call_format.anchored:
            rules["before_calls"] = _regex(WHITESPACE + spec.tool_call_format.start)
            rules["PROSE"] += r" & ~(/\s*/ CALLS_START ANY)"
        else:
            rules["before_calls[lazy]"] = "PROSE CALLS_START"
    rules["answer"] = " | ".join(alternatives)
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _tool_call_rules(spec: OutputSpec) -> dict[str, str]:
    call_format, parallel = spec.tool_call_format, spec.parallel_tool_calls
    more_calls = f"({_regex(call_format.separator)} call)*" if parallel else ""
    end = call_format.end + WHITESPACE * parallel  # a new line must not commit the model to another call
    any_call = " | ".join(f"call_{i}" for i in range(len(spec.tools)))
    rules = {
        "CALLS_START": _regex(call_format.start),
        "calls": f"call {more_calls} {_regex(end)}",
        "call": f"({any_call}) {_regex(call_format.after_arguments)}",
    }
    for i, tool in enumerate(spec.tools):
        header = call_format.before_name + re.escape(tool.name) + call_format.after_name
        rules[f"call_{i}"] = f"{_regex(header)} json_{i}"
        rules[f"json_{i}"] = _arguments_rule(tool)
    return rules


def _arguments_rule(tool: Tool) -> str:
    schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    if schema["type"] != "object":
        raise InvalidRequest(f"The parameters of '{tool.name}' must be of type 'object'.", "tools")
    properties, required = schema.get("properties"), schema.get("required", [])
    if schema.keys() <= _PLAIN_OBJECT_KEYS and isinstance(properties, dict) and isinstance(required, list):
        # Such a schema allows arguments that it does not list, but the user's function would reject them.
        schema["additionalProperties"] = any(str(name) not in properties for name in required)
    return _json_rule(schema, "tools")


def _constraint_rule(constraint: Constraint) -> str:
    match constraint.kind:
        case "json":
            return _json_rule(constraint.value, constraint.param)
        case "regex":
            _check_pattern_length(constraint.value, constraint.param)
            return _regex(constraint.value) or '""'
        case "choice":
            return " | ".join(json.dumps(text, ensure_ascii=False) for text in constraint.value)


def _json_rule(schema: dict[str, Any], param: str) -> str:
    if _count_referring_objects(schema, param) > (limit := _MAX_REFERRING_OBJECTS):
        raise InvalidRequest(f"A schema may have {limit} parts that are or hold a '$ref'.", param)
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE})


def _count_referring_objects(node: Any, param: str) -> int:
    """Count the objects in a schema that are or contain a `$ref`. Also check each pattern's length."""
    if isinstance(node, list):
        return sum(_count_referring_objects(item, param) for item in node)
    if not isinstance(node, dict):
        return 0
    by_pattern = node.get("patternProperties")
    for pattern in [node.get("pattern"), *(by_pattern if isinstance(by_pattern, dict) else ())]:
        _check_pattern_length(pattern, param)
    nested = _count_referring_objects(list(node.values()), param)
    return nested + (nested > 0 or "$ref" in node)


def _check_pattern_length(pattern: object, param: str) -> None:
    if isinstance(pattern, str) and len(pattern) > _MAX_PATTERN_LENGTH:
        raise InvalidRequest(
            f"A pattern may have {_MAX_PATTERN_LENGTH} characters, not {len(pattern)}.", param
        )


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern)}/" if pattern else ""
