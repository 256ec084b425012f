"""Compiles a tool's schema to Lark rules, for the formats that do not write arguments as one JSON object.

Values that are written as JSON are left to llguidance, which enforces all of their schema.
"""

import json
import re
from collections.abc import Callable

from app.errors import InvalidRequest
from app.text import lark
from app.text.schemas import Schema, alternatives, compile_error, with_root
from app.text.tool_formats import ArgumentFormat, ValueSyntax
from app.text.tool_parser import BARE_KEY

_MAX_ORDER_FREE_KEYS = 60  # llguidance tracks which keys have been written in a mask of 64 bits
_MAX_GRAMMAR_LENGTH = 2**23  # of one tool's rules, in each of which a schema's definitions may be repeated
_UNENFORCED = ("minProperties", "maxProperties", "patternProperties")
_SHAPING_KEYWORDS = {
    "maxLength",
    "properties",
    "items",
    "enum",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
}
_DATE, _TIME = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])", r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}"
_ZONE = r"(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME + _ZONE,
    "date-time": f"{_DATE}T{_TIME}{_ZONE}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[A-Za-z0-9._%+-]+@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
}

Member = Callable[[str, Schema | bool], str | None]  # the rule for a key's terminal and its value's schema


class ArgumentGrammar:
    """The rules for one tool's arguments. `start` is the first, and `dropped` is what they leave out."""

    def __init__(self, prefix: str, form: ArgumentFormat, schema: Schema) -> None:
        self.rules: dict[str, str] = {}
        self.dropped: set[str] = set()
        self._prefix, self._form, self._root = prefix, form, schema
        self._value_rules: dict[str, str] = {}  # by schema, so that a recursive one does not recurse for ever
        self._length = 0
        first, following = lark.regex(form.before_first_key), lark.regex(form.before_next_key)
        objects = [each for each in self._alternatives(schema) if each["type"] == "object"]
        self.start = self._add(
            " | ".join(self._members(o, self._argument, first, following) for o in objects)
        )

    def _argument(self, key: str, schema: Schema | bool) -> str | None:
        """Return the rule for a top-level key and its value, or None if no value would do."""
        form, options = self._form, []
        choices = self._alternatives(schema)
        strings = [each for each in choices if each["type"] == "string" and form.raw_strings]
        others = [each for each in choices if each not in strings]
        for before, closing in form.raw_strings if strings else ():
            opening = self._add_terminal(f"{key} {lark.regex(before)}")
            options += [f"{opening} {self._raw_string(each, closing)}" for each in strings]
        if others:
            values = " | ".join(self._value(each, form.syntax, top_level=True) for each in others)
            opening = self._add_terminal(f"{key} {lark.regex(form.before_value)}")
            options.append(f"{opening} ({values}) {lark.regex(form.after_value)}")
        is_open = any("enum" not in each for each in strings) and not form.marks_strings
        if is_open and any(each.keys() & _SHAPING_KEYWORDS for each in others):
            self.dropped.add("anyOf")  # a string could spell a value that the other alternatives forbid
        return self._add(" | ".join(options)) if options else None

    def _members(self, schema: Schema, member: Member, first: str, following: str) -> str:
        """Return the rule for an object's members: in any order, each at most once, and all required ones."""
        self.dropped.update(schema.keys() & _UNENFORCED)
        others, required = schema.get("additionalProperties", True), schema.get("required", [])
        listed = dict.fromkeys(required, others) | schema.get("properties", {})  # the required come first
        rules = [rule for key, value in listed.items() if (rule := member(lark.literal(key), value))]
        if len(rules) > _MAX_ORDER_FREE_KEYS:
            self.dropped.update(["required"] * bool(required))
            any_member = f"({' | '.join(rules)})"
            return f"({first} {any_member} ({following} {any_member})*)?"
        unlisted = " & ".join([lark.regex(BARE_KEY), *(f"~{lark.literal(key)}" for key in listed)])
        other = member(f"({unlisted})", others)
        if not rules:
            return f"({first} {other} ({following} {other})*)?" if other else '""'
        name = self._name()
        for suffix, separator in (("a", first), ("b", following)):
            options = [f'"" %if is_ones([0:{len(required)}])' if required else '""']
            options += [
                f"{separator} {rule} {name}b::set_bit({bit}) %if bit_clear({bit})"
                for bit, rule in enumerate(rules)
            ]
            options += [f"{separator} {other} {name}b::_"] if other else []
            self._define(f"{name}{suffix}::_", "\n | ".join(options))
        return f"{name}a::0x0"

    def _value(self, schema: Schema, syntax: ValueSyntax | None, top_level: bool = False) -> str:
        """Return the rule for a value of one type."""
        kind = schema["type"]
        if kind in ("boolean", "null") and (syntax or top_level):
            # Templates often print these as Python does.
            values = schema.get("enum", [True, False] if kind == "boolean" else [None])
            return " | ".join(
                lark.literal(text) for value in values for text in (json.dumps(value), repr(value))
            )
        if syntax is None or kind in ("integer", "number") or (kind != "string" and "enum" in schema):
            return self._add(lark.json_rule(with_root(schema, self._root)))
        if kind == "string":
            return self._string(schema, syntax)
        key = json.dumps(schema, sort_keys=True)
        if key not in self._value_rules:
            self._value_rules[key] = name = self._name()
            self._define(
                name, self._array(schema, syntax) if kind == "array" else self._object(schema, syntax)
            )
        return self._value_rules[key]

    def _any_value(self, schema: Schema | bool, syntax: ValueSyntax) -> str | None:
        options = [self._value(each, syntax) for each in self._alternatives(schema)]
        return f"({' | '.join(options)})" if options else None

    def _array(self, schema: Schema, syntax: ValueSyntax) -> str:
        leading, rest = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(rest, list):  # the older form of `prefixItems`
            leading, rest = rest, schema.get("additionalItems", True)
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        items = [rule for each in leading[:most] if (rule := self._any_value(each, syntax))]
        item = self._any_value(rest, syntax)
        if not items and item and most != 0:
            items = [item]
        text = " /, ?/ ".join(items)
        if item and items and (most is None or most > len(items)):
            text += (
                f" (/, ?/ {item}){{{max(0, least - len(items))},{'' if most is None else most - len(items)}}}"
            )
        return f'"[" ({text}){"" if least else "?"} "]"' if items else '"[" "]"'

    def _object(self, schema: Schema, syntax: ValueSyntax) -> str:
        def member(key: str, value: Schema | bool) -> str | None:
            quoted = key if syntax.quote else f"""("'" {key} "'" | "\\"" {key} "\\"")"""
            rule = self._any_value(value, syntax)
            return rule and self._add(f"{self._add_terminal(quoted + ' /: ?/')} {rule}")

        return f'"{{" {self._members(schema, member, "", "/, ?/")} "}}"'

    def _string(self, schema: Schema, syntax: ValueSyntax) -> str:
        if syntax.quote:
            return self._add(f"{lark.literal(syntax.quote)} {self._raw_string(schema, syntax.quote)}")
        if not schema.keys() & {"enum", "pattern", "format"}:
            count = f"{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}"
            strings = [rf"""{quote}([^{quote}\\]|\\['"\\nrt]){count}{quote}""" for quote in "'\""]
            return self._add(lark.regex("|".join(strings)))
        constraints = _string_constraints(schema)
        unescaped = self._add_terminal(" & ".join([*constraints, lark.regex(r"[^'\\]*")]))
        in_single_quotes = self._add_terminal(f'"\'" {unescaped} "\'"')
        return self._add(f"{in_single_quotes} | {self._add(lark.json_rule(schema))}")

    def _raw_string(self, schema: Schema, closing: str) -> str:
        """Return the rule for a string without escapes, together with the text that closes it."""
        tag, name = closing.removeprefix("\n"), self._name()
        # One character, or a few, that cannot begin the closing text.
        first, second = map(re.escape, tag[:2])
        safe = f"[^{first}\n]|{first}+[^{first}{second}]|\n+[^{first}\n]"
        constraints = _string_constraints(schema)
        if "enum" in schema:
            text = constraints[0]
        elif "pattern" in schema or schema.get("format") in _FORMATS:
            text = " & ".join([*constraints, lark.regex(f"({safe})*")])
        else:
            start = f"({safe}){{{int(schema['minLength'])}}}(?s:.*)" if schema.get("minLength") else "(?s:.*)"
            text, closing = " & ".join([*constraints, lark.regex(start)]), tag
        self._define(f"{name}[lazy]", f"{self._add_terminal(text)} {lark.literal(closing)}")
        return name

    def _alternatives(self, schema: Schema | bool) -> list[Schema]:
        if isinstance(schema, dict) and len(schema.get("allOf", ())) > 1:
            self.dropped.add("allOf")  # where its members share a keyword, only the last one's is kept
        return [each for each in alternatives(schema, self._root) if self._is_satisfiable(each)]

    def _is_satisfiable(self, schema: Schema) -> bool:
        return not schema.keys() & _SHAPING_KEYWORDS - {"enum"} or not compile_error(
            with_root(schema, self._root)
        )

    def _add(self, rule: str) -> str:
        return self._define(self._name(), rule)

    def _add_terminal(self, rule: str) -> str:
        return self._define(self._name().upper(), rule)

    def _define(self, name: str, rule: str) -> str:
        self.rules[name], self._length = rule, self._length + len(rule)
        if self._length > _MAX_GRAMMAR_LENGTH:
            raise InvalidRequest("A tool's schema is too large for this model's tool call format.", "tools")
        return name

    def _name(self) -> str:
        self._length += 1
        return f"{self._prefix}_{self._length}"


def _string_constraints(schema: Schema) -> list[str]:
    """Return the terminals that a string must all match."""
    if "enum" in schema:
        return [f"({' | '.join(map(lark.literal, schema['enum']))})"]
    patterns = [_FORMATS[schema["format"]]] if schema.get("format") in _FORMATS else []
    if "minLength" in schema or "maxLength" in schema:
        patterns.append(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
    if pattern := schema.get("pattern"):  # it matches anywhere, unless it has anchors
        patterns.append(_anchored(pattern))
    return [lark.regex(pattern, ascii_classes=True) for pattern in patterns]


def _anchored(pattern: str) -> str:
    start = "" if pattern.startswith("^") else "(?s:.*)"
    end = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else "(?s:.*)"
    bare = re.sub(r"\\.|\[(?:\\.|[^]\\])*\]|([$^])", lambda found: "" if found[1] else found[0], pattern)
    return f"{start}(?:{bare}){end}"
