"""JSON Schemas: reduces one to what llguidance can enforce, and splits one into its simple alternatives."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher, LLParserLimits

from app.errors import InvalidRequest
from app.text.key_patterns import fold_spent_patterns

Schema = dict[str, Any]

# At llguidance's default limits, an object with some hundreds of optional keys fails in mid-generation.
LIMITS = LLParserLimits(
    max_items_in_row=50_000, step_max_items=500_000, step_lexer_fuel=1_000_000, verbose_errors=False
)
ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
# llguidance's own limits miss two things. It follows references recursively, so a long chain crashes the
# process, and the time to compile a pattern can grow faster than the pattern's length.
_MAX_REFERRING_OBJECTS = 2000
_MAX_PATTERN_LENGTH = 8192
_MAX_ALTERNATIVES = 1024

_NOTHING: Schema = {"enum": []}
_ONE_SCHEMA = ("items", "additionalProperties", "additionalItems")
_LISTS_OF_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
# No grammar can enforce these. Each maps to its values that impose no constraint.
_UNENFORCEABLE: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "unevaluatedProperties": (True, {}),
    "unevaluatedItems": (True, {}),
    "not": (False,),
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], ({},)),
    **dict.fromkeys(["if", "then", "else", "contains", "minContains", "maxContains"], ()),
    **dict.fromkeys(["$dynamicRef", "$recursiveRef"], ()),
}
# llguidance enforces these only in some combinations.
_SOMETIMES_ENFORCEABLE = (
    "oneOf",
    "minProperties",
    "maxProperties",
    "patternProperties",
    "multipleOf",
    "allOf",
)


@dataclass(frozen=True)
class RelaxedSchema:
    """A schema that llguidance compiles, and the keywords that the original lost on the way."""

    schema: Schema
    dropped: frozenset[str] = frozenset()
    error: str | None = None  # set if none of it could be kept


def relax(schema: Schema, param: str) -> RelaxedSchema:
    """Return as much of a schema as can be enforced. Raise only if it is over a limit."""
    if (num_referring := _count_referring_objects(schema, param)) > _MAX_REFERRING_OBJECTS:
        raise InvalidRequest(
            f"A schema may have {_MAX_REFERRING_OBJECTS} parts that are or hold a '$ref'.", param
        )
    schema = {key: value for key, value in schema.items() if key != "x-guidance"}  # llguidance's own options
    if num_referring:
        schema = _without_endless_references(schema)
    relaxed = _enforceable_part(schema)
    if (folded := _rewrite(relaxed.schema, fold_spent_patterns)) == relaxed.schema or compile_error(folded):
        return relaxed
    return replace(relaxed, schema=folded)


def _enforceable_part(schema: Schema) -> RelaxedSchema:
    if not compile_error(schema):
        return RelaxedSchema(schema)
    dropped: set[str] = set()
    schema = _rewrite(schema, lambda node: _drop_unenforceable(_modernize(node), dropped))
    if not (error := compile_error(schema)):
        return RelaxedSchema(schema, frozenset(dropped))
    suspects = {keyword for keyword in _SOMETIMES_ENFORCEABLE if _without(schema, {keyword}) != schema}
    if compile_error(_without(schema, suspects)):
        return RelaxedSchema({}, frozenset(dropped), error)
    for keyword in sorted(suspects):  # put back each one that was not to blame
        if not compile_error(_without(schema, suspects - {keyword})):
            suspects.remove(keyword)
    return RelaxedSchema(_without(schema, suspects), frozenset(dropped | suspects))


def check_pattern_length(pattern: object, param: str) -> None:
    if isinstance(pattern, str) and len(pattern) > _MAX_PATTERN_LENGTH:
        raise InvalidRequest(
            f"A pattern may have {_MAX_PATTERN_LENGTH} characters, not {len(pattern)}.", param
        )


def json_type(value: Any) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return names.get(type(value), "null")


def alternatives(schema: Schema | bool, root: Schema) -> list[Schema]:
    """Return schemas that together allow what `schema` does. Each has one `type`, and no union or `$ref`."""
    found: list[Schema] = []
    pending, steps = [schema], 0
    while pending and (steps := steps + 1) <= _MAX_ALTERNATIVES:  # references may go round in a circle
        node = pending.pop(0)
        if not isinstance(node, dict):
            pending += [{}] * (node is True)
        elif union := next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in node), None):
            pending += _expand(node, union, root)
        else:
            found += _by_type(node)
    return found


def argument_types(parameters: Schema) -> dict[str | None, frozenset[str]]:
    """Return the types that each argument may have. The key None stands for unlisted ones."""
    types: dict[str | None, frozenset[str]] = {None: frozenset()}
    for each in alternatives(parameters, parameters):
        for key, schema in (
            *each.get("properties", {}).items(),
            (None, each.get("additionalProperties", True)),
        ):
            own = {alternative["type"] for alternative in alternatives(schema, parameters)}
            types[key] = types.get(key, frozenset()) | own
    return types


def with_root(schema: Schema, root: Schema) -> Schema:
    """Return a part of `root` as a schema that stands alone, whatever its references point to."""

    def repoint(node: Schema) -> Schema:
        return node | {"$ref": "#/$defs/root" + node["$ref"][1:]} if "$ref" in node else node

    if '"$ref"' not in json.dumps(schema):
        return schema
    unnamed = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return dict(_rewrite(schema, repoint)) | {"$defs": {"root": _rewrite(unnamed, repoint)}}


def _expand(node: Schema, union: str, root: Schema) -> list[Schema | bool]:
    rest = {key: value for key, value in node.items() if key != union}
    if union == "allOf":
        for member in node[union]:
            rest = _merge(rest, member)
        return [rest]
    members = [_resolve(node[union], root)] if union == "$ref" else node[union]
    return [_merge(rest, member) for member in members if member is not False]


def _merge(first: Schema, second: Schema | bool) -> Schema:
    """Return a schema with the keywords of both. Of two bounds or types, the second's is kept."""
    if not isinstance(second, dict):
        return first
    if "$ref" in first and "$ref" in second:
        return first | {"allOf": [second]}
    merged = first | second
    if "properties" in merged:
        merged["properties"] = first.get("properties", {}) | second.get("properties", {})
    if "required" in merged:
        merged["required"] = list(dict.fromkeys([*first.get("required", []), *second.get("required", [])]))
    return merged


def _resolve(reference: str, root: Schema) -> Any:
    node: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return {}
    return node


def _by_type(node: Schema) -> Iterator[Schema]:
    given = node.get("type", ALL_TYPES)
    values = [node["const"]] if "const" in node else node.get("enum")
    for kind in [given] if isinstance(given, str) else given:
        if values is None:
            yield node | {"type": kind}
        elif own := [
            v for v in values if json_type(v) == kind or (json_type(v), kind) == ("integer", "number")
        ]:
            yield {"type": kind, "enum": own}


def _rewrite(node: Any, change: Callable[[Schema], Schema]) -> Any:
    """Apply `change` to a schema and to each schema within it."""
    if not isinstance(node, dict):
        return node
    changed = dict(change(node))
    for key, value in changed.items():
        if key in _LISTS_OF_SCHEMAS and isinstance(value, list):
            changed[key] = [_rewrite(item, change) for item in value]
        elif key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            changed[key] = {name: _rewrite(item, change) for name, item in value.items()}
        elif key in _ONE_SCHEMA:
            changed[key] = _rewrite(value, change)
    return changed


def _without_endless_references(root: Schema) -> Schema:
    """Forbid each reference that no finite value satisfies. A model that entered one could never leave."""
    targets: dict[str, Any] = {}

    def collect(node: Schema) -> Schema:
        if isinstance(reference := node.get("$ref"), str):
            targets[reference] = _resolve(reference, root)
        return node

    _rewrite(root, collect)
    endless = set(targets)
    while ended := {reference for reference in endless if _can_end(targets[reference], endless)}:
        endless -= ended
    return dict(_rewrite(root, lambda node: _NOTHING if str(node.get("$ref")) in endless else node))


def _can_end(node: Any, endless: set[str]) -> bool:
    """Whether a value can satisfy a schema without going through one of the `endless` references."""
    if not isinstance(node, dict):
        return True

    def listed(key: str) -> list[Any]:
        return value if isinstance(value := node.get(key), list) else []

    properties = node.get("properties")
    needed = [*listed("allOf"), *([node.get("items")] if node.get("minItems") else [])]
    if isinstance(properties, dict) and not isinstance(node.get("type"), list):
        needed += [properties.get(str(key)) for key in listed("required")]
    unions = filter(None, [listed("anyOf"), listed("oneOf")])
    return (
        str(node.get("$ref")) not in endless
        and all(_can_end(each, endless) for each in needed)
        and all(any(_can_end(each, endless) for each in union) for union in unions)
    )


def _modernize(node: Schema) -> Schema:
    """Rewrite a node into one that allows the same values, in keywords that llguidance has."""
    node = {key: value for key, value in node.items() if key != "$schema"}
    if isinstance(node.get("required"), bool):  # as in draft 3, and in many schemas written by hand
        del node["required"]
    if node.get("not") in ({}, True):  # zod's `never`
        return _NOTHING
    names = node.get("propertyNames")
    if isinstance(names, dict) and not node.keys() & {"properties", "patternProperties"}:
        values, closed = node.get("additionalProperties", True), {"additionalProperties": False}
        if names.keys() - {"type"} == {"enum"} and isinstance(names["enum"], list):
            node |= {
                "properties": dict.fromkeys(map(str, names["enum"]), values),
                "propertyNames": True,
            } | closed
        elif names.keys() - {"type"} == {"pattern"}:
            node |= {"patternProperties": {str(names["pattern"]): values}, "propertyNames": True} | closed
    return node


def _drop_unenforceable(node: Schema, dropped: set[str]) -> Schema:
    kept = {}
    for key, value in node.items():
        if key in _UNENFORCEABLE:
            dropped.update([key] * (value not in _UNENFORCEABLE[key]))
        elif key in ("format", "pattern") and compile_error({"type": "string", key: value}):
            dropped.update([key] * (key == "pattern"))  # a format that nobody defines is only an annotation
        else:
            kept[key] = value
    return kept


def _without(schema: Schema, keywords: set[str]) -> Schema:
    def drop(node: Schema) -> Schema:
        kept = {key: value for key, value in node.items() if key not in keywords}
        if "oneOf" in keywords and "oneOf" in node:
            kept.setdefault("anyOf", node["oneOf"])
        if "patternProperties" in keywords and "patternProperties" in node:
            kept.pop("additionalProperties", None)
        return kept

    return dict(_rewrite(schema, drop))


def compile_error(schema: Schema) -> str:
    grammar = LLMatcher.grammar_from_lark(f"start: %json {json.dumps(schema)}")
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    return messages[0] if is_error else ""


def _count_referring_objects(node: Any, param: str) -> int:
    """Count the objects in a schema that are or contain a `$ref`. Also check each pattern's length."""
    if isinstance(node, list):
        return sum(_count_referring_objects(item, param) for item in node)
    if not isinstance(node, dict):
        return 0
    by_pattern = node.get("patternProperties")
    for pattern in [node.get("pattern"), *(by_pattern if isinstance(by_pattern, dict) else ())]:
        check_pattern_length(pattern, param)
    nested = _count_referring_objects(list(node.values()), param)
    return nested + (nested > 0 or "$ref" in node)
