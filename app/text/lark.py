"""Pieces of llguidance's variant of Lark."""

import json
from typing import Any

from llguidance import regex_to_lark

# If white space were unlimited, a weak model could write nothing else until it reached `max_tokens`.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_INDENTED = {"whitespace_pattern": r"\n? {1,32}|\n"}
# Otherwise only control characters can be escaped, and a model that has begun `\u4f60` has to write one.
_ESCAPES = {"json_allow_general_unicode_escapes": True}


def regex(pattern: str, ascii_classes: bool = False) -> str:
    """Return a terminal. With `ascii_classes`, digits and word characters are ASCII, as in JSON Schema."""
    return f"/{regex_to_lark(pattern, 'dw' * ascii_classes)}/" if pattern else ""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: dict[str, Any], indented: bool = False) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": (_INDENTED if indented else _COMPACT) | _ESCAPES})
