"""Structured output: compiles an `OutputSpec` to llguidance grammars, written in its variant of Lark.

A grammar covers the whole output: the reasoning, the content and the tool calls.
"""

import re
from dataclasses import dataclass, replace

from llguidance import LLMatcher, LLTokenizer, gbnf_to_lark

from app.errors import InvalidRequest
from app.messages import Constraint, Tool
from app.text import lark
from app.text.argument_grammar import ArgumentGrammar
from app.text.output_format import OutputSpec
from app.text.schemas import LIMITS, Schema, check_pattern_length, relax
from app.text.tool_formats import SAME_NAME, WHITESPACE, ToolCallFormat

_PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_ANY_OBJECT = {"type": "object"}
_MAX_RULES = 500  # llguidance follows rules recursively, so a long chain of them crashes the process
_ANY = {"ANY": "/(?s:.*)/"}


@dataclass(frozen=True)
class CompiledGrammars:
    """Matchers of which an output must satisfy at least one, with the spec that they really enforce."""

    spec: OutputSpec
    matchers: list[LLMatcher]
    ignored: tuple[str, ...] = ()  # the schema keywords that are not enforced, as `tools.NAME.KEYWORD`


def compile_grammars(spec: OutputSpec, tokenizer: LLTokenizer) -> CompiledGrammars:
    """Compile a spec. This releases the GIL, so on a worker thread it does not stall the engine."""
    ignored: list[str] = []
    tools = tuple(_relax_tool(tool, spec.tool_call_format, ignored) for tool in spec.tools)
    constraint = spec.constraint
    if constraint and constraint.kind == "json":
        param = constraint.param
        schema = _relax(constraint.value, constraint.strict, param, f"'{param}'", param, ignored)
        constraint = replace(constraint, value=schema)
    specs = [spec := replace(spec, tools=tools, constraint=constraint)]
    if constraint and tools and not spec.must_call_tool:
        # Content and calls may both begin with a brace. In one grammar, the lexer would pick one too soon.
        specs = [replace(spec, tools=()), replace(spec, must_call_tool=True)]
    return CompiledGrammars(spec, [_compile(each, tokenizer) for each in specs], tuple(ignored))


def readable_error(error: str) -> str:
    """Return one of llguidance's error messages, without the lines that quote our grammar."""
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*\d* \|", line)]
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(line[:150] for line in lines if line))[:600]


def _relax_tool(tool: Tool, call_format: ToolCallFormat, ignored: list[str]) -> Tool:
    """Return a tool with the schema that its arguments will follow."""
    schema = _ANY_OBJECT | (tool.parameters or {"properties": {}})
    if schema["type"] != "object":
        raise InvalidRequest(f"The parameters of '{tool.name}' must be of type 'object'.", "tools")
    properties, required = schema.get("properties"), schema.get("required", [])
    if schema.keys() <= _PLAIN_OBJECT_KEYS and isinstance(properties, dict) and isinstance(required, list):
        # Such a schema allows arguments that it does not list, but the user's function would reject them.
        schema["additionalProperties"] = any(str(name) not in properties for name in required)
    naming = "tools", f"The schema of '{tool.name}'", f"tools.{tool.name}"
    schema = _ANY_OBJECT | _relax(schema, bool(tool.strict), *naming, ignored)
    if call_format.arguments:
        _report(
            ArgumentGrammar("a", call_format.arguments, schema).dropped, bool(tool.strict), *naming, ignored
        )
    return replace(tool, parameters=schema)


def _relax(schema: Schema, strict: bool, param: str, subject: str, path: str, ignored: list[str]) -> Schema:
    relaxed = relax(schema, param)
    if relaxed.error and strict:
        raise InvalidRequest(f"{subject} cannot be enforced: {readable_error(relaxed.error)}", param)
    if relaxed.error:
        ignored.append(f"{path}.schema")
        return _ANY_OBJECT if schema.get("type") == "object" else {}
    _report(set(relaxed.dropped), strict, param, subject, path, ignored)
    return relaxed.schema


def _report(
    keywords: set[str], strict: bool, param: str, subject: str, path: str, ignored: list[str]
) -> None:
    """Add the keywords that are not enforced to `ignored`, or refuse the request if it is strict."""
    if keywords and strict:
        raise InvalidRequest(
            f"{subject} cannot be enforced, because of its {', '.join(sorted(keywords))}. Remove that, "
            "or send the schema as a tool or a `response_format` without `strict`.",
            param,
        )
    ignored += [f"{path}.{keyword}" for keyword in sorted(keywords)]


def _compile(spec: OutputSpec, tokenizer: LLTokenizer) -> LLMatcher:
    """Compile one grammar. If that fails, compile each part alone, to tell the user which is at fault."""
    matcher = _make_matcher(_output_rules(spec), tokenizer)
    if not matcher.is_error():
        return matcher
    parts = [
        ("tools", f"The schema of '{tool.name}'", _argument_rules("start", tool, spec.tool_call_format))
        for tool in spec.tools
    ]
    if constraint := spec.constraint:
        parts.insert(0, (constraint.param, f"'{constraint.param}'", {"start": _constraint_rule(constraint)}))
    for param, subject, rules in parts:
        if (alone := _make_matcher(rules | _ANY, tokenizer)).is_error():
            raise InvalidRequest(f"{subject} cannot be enforced: {readable_error(alone.get_error())}", param)
    message = f"The request's schemas cannot be enforced together: {readable_error(matcher.get_error())}"
    raise InvalidRequest(message, constraint.param if constraint else "tools")


def _make_matcher(rules: dict[str, str], tokenizer: LLTokenizer) -> LLMatcher:
    grammar = LLMatcher.grammar_from_lark("\n".join(f"{name}: {rule}" for name, rule in rules.items()))
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()  # some errors appear only when the first mask is computed
    return matcher


def _output_rules(spec: OutputSpec) -> dict[str, str]:
    rules = {"start": "answer", "PROSE": "ANY"} | _ANY
    if tags := spec.reasoning_tags:
        rules["reasoning[lazy]"] = f"ANY {lark.literal(tags.end)}"
        rules["REASONING_START"] = lark.regex(rf"\s*{re.escape(tags.start)}")
        rules["start"] = r"reasoning /\n{0,2}/ answer"
        if not spec.starts_in_reasoning:
            rules["start"] = f"answer | {lark.regex(WHITESPACE + re.escape(tags.start))} {rules['start']}"
            rules["PROSE"] = "ANY & ~(REASONING_START ANY)"

    alternatives = []
    if not spec.must_call_tool and spec.constraint:
        rules["content"] = _constraint_rule(spec.constraint)
        delimiter = f"({' | '.join(map(lark.literal, spec.content_delimiters))})?"
        alternatives.append(f"{delimiter} content {delimiter}" if spec.content_delimiters else "content")
    elif not spec.must_call_tool:
        alternatives.append("PROSE")
    if spec.tools:
        alternatives.append("before_calls calls")
        rules |= _tool_call_rules(spec)
        if spec.must_call_tool or spec.tool_call_format.anchored:
            rules["before_calls"] = (
                lark.regex(spec.tool_call_format.start and WHITESPACE + spec.tool_call_format.start) or '""'
            )
            rules["PROSE"] += r" & ~(/\s*/ CALLS_START ANY)"
        else:
            rules["before_calls[lazy]"] = "PROSE CALLS_START"
    rules["answer"] = " | ".join(alternatives)
    return rules


def _tool_call_rules(spec: OutputSpec) -> dict[str, str]:
    form = spec.tool_call_format
    parallel = spec.parallel_tool_calls and form.separator is not None
    more_calls = f"({lark.regex(form.separator or '')} call)*" if parallel else ""
    end = form.end + WHITESPACE * parallel  # a new line must not commit the model to another call
    names = [re.escape(tool.name) for tool in spec.tools]
    headers = [form.before_name + name + form.after_name.replace(SAME_NAME, name) for name in names]
    rules = {
        "CALLS_START": lark.regex(form.start or "|".join(headers)),
        "calls": f"{lark.regex(form.first)} call {more_calls} {lark.regex(end)}",
        "call": " | ".join(f"{lark.regex(header)} tool_{i}" for i, header in enumerate(headers)),
    }
    for i, tool in enumerate(spec.tools):
        rules |= _argument_rules(f"tool_{i}", tool, form)
    return rules


def _argument_rules(name: str, tool: Tool, call_format: ToolCallFormat) -> dict[str, str]:
    if call_format.arguments is None:
        return {name: lark.json_rule(tool.parameters or {}, call_format.indented)}
    grammar = ArgumentGrammar(name, call_format.arguments, tool.parameters or {})
    return grammar.rules | {name: grammar.start}


def _constraint_rule(constraint: Constraint) -> str:
    match constraint.kind:
        case "json":
            return lark.json_rule(constraint.value)
        case "regex":
            check_pattern_length(constraint.value, constraint.param)
            return lark.regex(constraint.value) or '""'
        case "choice":  # as one terminal, because the parser takes only so many alternatives at once
            return lark.regex("|".join(map(re.escape, constraint.value))) or '""'
        case "grammar":
            return f"%lark {{\n{_user_grammar(constraint.value, constraint.param)}\n}}"


def _user_grammar(text: str, param: str) -> str:
    """Return a grammar in Lark, given one in Lark or GBNF that is valid by itself."""
    if len(re.findall(r"::=|^\W*\w+[^:\n]*:|\$ref", text, re.MULTILINE)) > _MAX_RULES:
        raise InvalidRequest(f"A grammar may have {_MAX_RULES} rules.", param)
    try:
        converted: str = gbnf_to_lark.any_to_lark(text)
    except Exception as error:  # it has no error type of its own
        raise InvalidRequest(f"'{param}' is neither GBNF nor Lark: {str(error)[:300]}", param) from None
    converted = re.sub(r"^%llguidance.*", "", converted, flags=re.MULTILINE)  # options are ours to set
    is_error, messages = LLMatcher.validate_grammar_with_warnings(
        LLMatcher.grammar_from_lark(converted), limits=LIMITS
    )
    if is_error:
        raise InvalidRequest(f"'{param}' cannot be enforced: {readable_error(messages[0])}", param)
    return converted
