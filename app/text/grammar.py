"""The grammar of a whole answer, thought included, in llguidance's dialect of Lark."""

import json
import re
from dataclasses import replace
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from app.errors import InvalidRequest
from app.messages import Constraint, Tool
from app.text.formats import GAP
from app.text.turn import Turn

# With free white space, a weak model can write nothing else until its tokens run out.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_LIMITS = LLParserLimits(verbose_errors=False)
# llguidance's own limits miss two things. It follows references by recursion, until the process dies of it,
# and its time for a pattern can grow faster than the pattern does.
_MAX_REFERRING = 2000
_MAX_PATTERN = 8192


def compile_grammars(turn: Turn, vocabulary: LLTokenizer) -> list[LLMatcher]:
    """The answer must fit one of these. Compiling releases the GIL, so on a thread it stalls nobody."""
    if turn.constraint and turn.tools and not turn.must_call:
        # Both may begin with a brace, and in one grammar the lexer would commit to either too soon.
        return [_compile(t, vocabulary) for t in (replace(turn, tools=()), replace(turn, must_call=True))]
    return [_compile(turn, vocabulary)]


def _compile(turn: Turn, vocabulary: LLTokenizer) -> LLMatcher:
    matcher = _matcher(_lark(turn), vocabulary)
    if not matcher.is_error():
        return matcher
    parts = [("tools", f"The schema of '{tool.name}'", _arguments(tool)) for tool in turn.tools]
    if constraint := turn.constraint:
        parts.insert(0, (constraint.param, f"'{constraint.param}'", _constrained(constraint)))
    for param, subject, rule in parts:
        if (alone := _matcher(f"start: {rule}", vocabulary)).is_error():
            raise InvalidRequest(f"{subject} cannot be enforced: {cause(alone)}", param)
    raise InvalidRequest(f"The request's schemas cannot be enforced together: {cause(matcher)}", parts[0][0])


def cause(matcher: LLMatcher) -> str:
    """Its error, less the lines that quote our grammar."""
    lines = [line.strip() for line in matcher.get_error().splitlines() if not re.match(r"\s*\d* \|", line)]
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(line[:150] for line in lines if line))[:600]


def _matcher(lark: str, vocabulary: LLTokenizer) -> LLMatcher:
    matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # some faults show only now
    return matcher


def _lark(turn: Turn) -> str:
    rules = {"start": "answer", "ANY": "/(?s:.*)/", "PROSE": "ANY"}
    if thought := turn.thought:
        rules["musing[lazy]"] = f"ANY {json.dumps(thought.closing)}"
        rules["THINK"] = _regex(rf"\s*{re.escape(thought.opening)}")
        rules["start"] = r"musing /\n{0,2}/ answer"
        if not turn.opened:
            rules["start"] = f"answer | {_regex(GAP + re.escape(thought.opening))} {rules['start']}"
            rules["PROSE"] = "ANY & ~(THINK ANY)"

    answers = []
    if not turn.must_call:
        answers.append("said")
        rules["said"] = _constrained(turn.constraint) if turn.constraint else "PROSE"
    if turn.tools:
        answers.append("lead calls")
        rules |= _call_rules(turn)
        if turn.must_call or turn.calls.anchored:
            rules["lead"] = _regex(GAP + turn.calls.opening)
            rules["PROSE"] += r" & ~(/\s*/ OPENING ANY)"
        else:
            rules["lead[lazy]"] = "PROSE OPENING"
    rules["answer"] = " | ".join(answers)
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _call_rules(turn: Turn) -> dict[str, str]:
    form = turn.calls
    more = f"({_regex(form.between)} call)*" if turn.parallel else ""
    ending = form.closing + GAP * turn.parallel  # a new line must not commit the model to another call
    rules = {
        "OPENING": _regex(form.opening),
        "calls": f"call {more} {_regex(ending)}",
        "call": f"({' | '.join(f'call_{i}' for i in range(len(turn.tools)))}) {_regex(form.after_arguments)}",
    }
    for i, tool in enumerate(turn.tools):
        rules[f"call_{i}"] = f"{_regex(form.before_name + re.escape(tool.name) + form.after_name)} json_{i}"
        rules[f"json_{i}"] = _arguments(tool)
    return rules


def _arguments(tool: Tool) -> str:
    schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    if schema["type"] != "object":
        raise InvalidRequest(f"The parameters of '{tool.name}' must be of type 'object'.", "tools")
    properties, required = schema.get("properties"), schema.get("required", [])
    if schema.keys() <= _PLAIN_OBJECT and isinstance(properties, dict) and isinstance(required, list):
        # The schema allows an invented argument, but the function behind it would not.
        schema["additionalProperties"] = any(str(name) not in properties for name in required)
    return _json(schema, "tools")


def _constrained(constraint: Constraint) -> str:
    match constraint.kind:
        case "json":
            return _json(constraint.value, constraint.param)
        case "regex":
            _check_pattern(constraint.value, constraint.param)
            return _regex(constraint.value) or '""'
        case "choice":
            return " | ".join(json.dumps(text, ensure_ascii=False) for text in constraint.value)


def _json(schema: dict[str, Any], param: str) -> str:
    if _referring(schema, param) > _MAX_REFERRING:
        raise InvalidRequest(f"A schema may have {_MAX_REFERRING} parts that are or hold a '$ref'.", param)
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE})


def _referring(node: Any, param: str) -> int:
    """How many objects in `node` are or hold a reference. Patterns are checked on the way."""
    if isinstance(node, list):
        return sum(_referring(item, param) for item in node)
    if not isinstance(node, dict):
        return 0
    keyed = node.get("patternProperties")
    for pattern in [node.get("pattern"), *(keyed if isinstance(keyed, dict) else ())]:
        _check_pattern(pattern, param)
    within = _referring(list(node.values()), param)
    return within + (within > 0 or "$ref" in node)


def _check_pattern(pattern: object, param: str) -> None:
    if isinstance(pattern, str) and len(pattern) > _MAX_PATTERN:
        raise InvalidRequest(f"A pattern may have {_MAX_PATTERN} characters, not {len(pattern)}.", param)


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern)}/" if pattern else ""
