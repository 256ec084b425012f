"""Derives a tool call format from how a template writes some probe calls.

The probes' names, keys and values are words that no template contains. The texts between them are the format.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from app.messages import Tool, ToolCallDelta
from app.text.tool_formats import (
    FIXED_FORMATS,
    SAME_NAME,
    ArgumentFormat,
    ToolCallFormat,
    ValueSyntax,
    loose_pattern,
)
from app.text.tool_parser import ToolCallParser

Call = tuple[str, dict[str, Any]]  # a tool's name and its arguments
WriteCalls = Callable[[list[Call]], str]  # returns what a model writes for some calls, or raises ValueError

NAME, NEXT_NAME, CALL_ID = "probe_first", "probe_second", "ProbeId"
_TEXT, _NEXT_TEXT, _NUMBER, _FLAG, _LIST, _OBJECT = (f"probe_key_{letter}" for letter in "abcdef")
_WORD, _DIGITS = "ProbeValue", 987654
_TYPES = {_TEXT: "string", _NEXT_TEXT: "string", _NUMBER: "integer", _FLAG: "boolean", _LIST: "array"}
_PROPERTIES: dict[str, Any] = {key: {"type": kind, "description": "A key."} for key, kind in _TYPES.items()}
_PROPERTIES[_LIST]["items"] = {"type": "string"}
_PROPERTIES[_OBJECT] = {"type": "object", "description": "A key.", "additionalProperties": {"type": "string"}}
PROBE_TOOLS = tuple(
    Tool(name, "A tool.", {"type": "object", "properties": _PROPERTIES, "required": []})
    for name in (NAME, NEXT_NAME)
)
ONE_CALL: list[Call] = [(NAME, {_TEXT: _WORD})]
TWO_CALLS: list[Call] = [*ONE_CALL, (NEXT_NAME, {_TEXT: _WORD})]
_OTHER_VALUES = {_NUMBER: _DIGITS, _FLAG: True, _LIST: [_WORD], _OBJECT: {"x": _WORD}}

TAG = r"<[^<>\s]+>|\[/?[A-Z][A-Z_ ]+\]"
_ATOM = re.compile(rf"{TAG}|\w+=\w+|\w+|.", re.DOTALL)


def shared_start(first: str, second: str) -> str:
    """Return the longest common prefix that does not end inside a tag or a word."""
    pairs = zip(_ATOM.findall(first), _ATOM.findall(second), strict=False)
    return "".join(atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def detect_call_format(write: WriteCalls, content_delimiters: tuple[str, ...] = ()) -> ToolCallFormat | None:
    """Return a format that parses the calls which `write` gives back, or None if we can find none."""
    for call_format in FIXED_FORMATS.values():
        if round_trips(call_format, write):
            return call_format
    try:
        derived = _derive(write, content_delimiters)
    except ValueError:
        return None
    return derived if round_trips(derived, write) else None


def round_trips(call_format: ToolCallFormat, write: WriteCalls) -> bool:
    """Whether each probe is parsed, to its last character, into the calls that it was written from."""
    probes: list[list[Call]] = [[(NAME, {_TEXT: _WORD, **_OTHER_VALUES})], [(NAME, {})]]
    for calls in probes + [TWO_CALLS] * writes_two_calls(write):
        try:
            parser = ToolCallParser(call_format, PROBE_TOOLS)
            pieces = list(parser.push(write(calls)))
            deltas = [piece for piece in pieces if isinstance(piece, ToolCallDelta)]
            parsed = [
                (first.name, json.loads("".join(d.arguments for d in deltas if d.index == first.index)))
                for first in deltas
                if first.name
            ]
        except ValueError:
            return False
        has_content = any(isinstance(piece, str) and piece.strip() for piece in pieces)
        if parsed != calls or has_content or not re.fullmatch(call_format.end + r"\s*", parser.unread):
            return False
    return True


def writes_two_calls(write: WriteCalls) -> bool:
    try:
        return NEXT_NAME in write(TWO_CALLS)
    except ValueError:
        return False


def _derive(write: WriteCalls, content_delimiters: tuple[str, ...]) -> ToolCallFormat:
    """Cut the probes into a format. Raises ValueError if a word that should be there is not."""
    opening, _, after = write(ONE_CALL).partition(NAME)
    as_json = re.search(rf'\{{\s*"{_TEXT}":\s*"{_WORD}"\s*\}}', after)
    if as_json:
        after_name, arguments, last_value = after[: as_json.start()], None, as_json[0]
    else:
        after_name, arguments, last_value = _derive_arguments(write)
    separator = _between(write(TWO_CALLS), last_value, NEXT_NAME) if writes_two_calls(write) else None
    end = after[after.index(last_value) + len(last_value) :].rstrip()

    opening = opening.lstrip("\n")
    start = _call_start(opening.lstrip(), content_delimiters)
    call_format = ToolCallFormat(
        start=_pattern(start),
        first=_pattern(opening.lstrip()[len(start) :]),
        after_name=_pattern(after_name),
        separator=None if separator is None else _pattern(separator.replace("><", ">\n<")),
        end=_pattern(end),
        arguments=arguments,
        indented=bool(as_json and "\n" in as_json[0]),
    )
    if start:
        return call_format
    # No tag announces a call, so it is recognised by its whole header, at the start of the content.
    separator = None if separator is None else _pattern(separator.removesuffix(opening))
    return replace(call_format, first="", before_name=_pattern(opening), separator=separator, anchored=True)


def _call_start(opening: str, content_delimiters: tuple[str, ...]) -> str:
    """Return the shortest start of the calls that has a tag, and that content does not have too."""
    for tag in re.finditer(rf"{TAG}|<\w+[= ].*", opening):
        if not any(opening[: tag.end()] in delimiter for delimiter in content_delimiters):
            return opening[: tag.end()]
    return ""


def _derive_arguments(write: WriteCalls) -> tuple[str, ArgumentFormat, str]:
    """Return the text after the name, the arguments' format, and the end of ONE_CALL's last argument."""

    def written(**arguments: Any) -> str:
        return write([(NAME, arguments)]).partition(NAME)[2]

    def around(key: str, value: Any, text: str) -> tuple[str, str, str]:
        """Return the texts from a key to its value, after the value, and from there to the next key."""
        alone, followed = written(**{key: value}), written(**{key: value, _LIST: []})
        to_next_key = _between(followed, text, _LIST)
        close = shared_start(to_next_key, alone.partition(text)[2]).rstrip()
        return _between(alone, key, text), close, to_next_key[len(close) :]

    before_key = _between(written(**{_TEXT: _WORD}), "", _TEXT)
    after_name = shared_start(before_key, written()).rstrip()
    before_string, after_string, to_next_key = around(_TEXT, _WORD, _WORD)
    before_number, after_number, _ = around(_NUMBER, _DIGITS, str(_DIGITS))
    nested = written(**{_OBJECT: _OTHER_VALUES[_OBJECT]})

    before_values, syntax = [before_number], ValueSyntax() if f"'{_WORD}'" in nested else None
    raw_strings: list[tuple[str, str]] = []
    if before_string == before_number + after_string:  # strings are quoted like any other value
        syntax = ValueSyntax(None if after_string in "'\"" else after_string)
    else:
        markup = f"{_WORD}\n<{_WORD}"  # some templates wrap such a string, as in CDATA
        variants = [around(_TEXT, markup, markup)[:2], (before_string, after_string)]
        raw_strings = [(_exact_end(before), after) for before, after in dict.fromkeys(variants)]
        for key, value in _OTHER_VALUES.items():  # some name the type of each value
            before = re.search(
                rf"{key}(.*?)(?:{_DIGITS}|[tT]rue(?!\")|[\[{{])", written(**{key: value}), re.DOTALL
            )
            before_values += [before[1]] if before else []
    arguments = ArgumentFormat(
        before_first_key=_pattern(before_key[len(after_name) :]),
        before_next_key=_pattern(to_next_key),
        before_value=_any_of([_exact_end(before) for before in dict.fromkeys(before_values)]),
        after_value=_pattern(after_number),
        raw_strings=tuple(raw_strings),
        syntax=syntax,
    )
    if not after_string:
        raise ValueError("Nothing ends a string.")
    return after_name, arguments, _WORD + after_string


def _between(text: str, first: str, second: str) -> str:
    start = text.index(first) + len(first)
    return text[start : text.index(second, start)]


def _pattern(text: str) -> str:
    """Return a pattern for a text between two probe words, with any call's id, number and name in it."""
    general = {CALL_ID: r"[\w.:-]{1,64}", NAME: SAME_NAME}
    parts = re.split(rf"({CALL_ID}\d\d|{NAME}|(?<![\w.])\d+\b)", text)
    return "".join(
        ("[0-9]{1,4}" if part.isdigit() else general[part.rstrip("0123456789")])
        if index % 2
        else loose_pattern(part)
        for index, part in enumerate(parts)
    )


def _exact_end(text: str) -> str:
    """Return a pattern whose white space at the end is required, because a string's own may follow it."""
    stripped = text.rstrip()
    return loose_pattern(stripped) + text[len(stripped) :].replace("\n", r"\n")


def _any_of(patterns: list[str]) -> str:
    return patterns[0] if len(patterns) == 1 else f"(?:{'|'.join(patterns)})"
