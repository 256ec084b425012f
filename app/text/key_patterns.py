"""Rewrites the `patternProperties` of a JSON Schema that would lead llguidance into a dead end."""

import json
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer


def fold_spent_patterns(node: dict[str, Any]) -> dict[str, Any]:
    """Move each pattern that matches only listed keys into the schemas of those keys.

    llguidance would let a model begin one more key for such a pattern, and then have no way to end it.
    """
    patterns, listed, required = (node.get(key) for key in ("patternProperties", "properties", "required"))
    listed = listed if isinstance(listed, dict) else {}
    required = required if isinstance(required, list) else []
    if not isinstance(patterns, dict) or not (keys := [*listed, *map(str, required)]):
        return node
    listed, kept = dict(listed), {}
    for pattern, schema in patterns.items():
        if "$" not in pattern or _has_other_key(pattern, keys):
            kept[pattern] = schema
            continue
        matcher = _matcher({"type": "string", "pattern": pattern})
        for key in keys:
            text = list(json.dumps(key, ensure_ascii=False).encode())
            if matcher.validate_tokens(text) == len(text) and listed.setdefault(key, schema) != schema:
                listed[key] = {"allOf": [listed[key], schema]}
    if kept == patterns:
        return node
    rest = {key: value for key, value in node.items() if key != "patternProperties"}
    return rest | {"properties": listed} | ({"patternProperties": kept} if kept else {})


def _has_other_key(pattern: str, keys: list[str]) -> bool:
    """Return whether a key that matches a pattern can be written, and is none of `keys`."""
    others = {"properties": dict.fromkeys(keys, False), "patternProperties": {pattern: True}}
    matcher = _matcher({"type": "object", "additionalProperties": False} | others)
    matcher.consume_tokens(list(b'{"'))
    matcher.compute_bitmask()
    return not matcher.is_error()


def _matcher(schema: dict[str, Any]) -> LLMatcher:
    return LLMatcher(_byte_tokenizer(), LLMatcher.grammar_from_json_schema(schema), log_level=0)


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")
