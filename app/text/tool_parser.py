"""Finds the tool calls in an output while it is being generated, and writes their arguments as JSON."""

import ast
import json
from collections.abc import Generator, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import regex

from app.messages import Tool, ToolCallDelta
from app.text.schemas import argument_types, json_type
from app.text.tool_formats import ArgumentFormat, ToolCallFormat, ValueSyntax, to_json

T = TypeVar("T")
# A step of parsing. It yields content and pieces of calls, or None to wait for more text, and returns a T.
Step = Generator[str | ToolCallDelta | None, None, T]

BARE_KEY = r"[^\s:,{}\[\]<>\"'=()][^\n:,{}\[\]<>\"'=()]*"
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_compile = lru_cache(256)(regex.compile)


class ToolCallParser:
    """A streaming parser for tool calls in one format.

    It relies on the grammar: once a call has begun, what follows is known to be well formed.
    transformers' parser cannot do this job, because it gives a call's name only when the call is complete.
    """

    def __init__(self, call_format: ToolCallFormat, tools: Sequence[Tool]) -> None:
        self.num_calls = 0
        self.unread = ""
        self._format, self._tools = call_format, {tool.name: tool for tool in tools}
        self._steps = self._parse()

    def push(self, text: str) -> Iterator[str | ToolCallDelta]:
        """Yield the content before the first call, and then pieces of calls."""
        self.unread += text
        while (piece := next(self._steps)) is not None:
            yield piece

    def flush(self) -> str:
        """Return the text that was held back as the possible start of a first call."""
        return "" if self.num_calls else self._take(len(self.unread))

    def _parse(self) -> Step[None]:
        form = self._format
        # The look-ahead waits for the character that shows where the name or the header ends.
        any_name = "|".join(map(regex.escape, sorted(self._tools, key=len, reverse=True)))
        look_ahead = r"(?=\{)" if form.arguments is None else "" if form.after_name else r"(?=[^\w.:/-])"
        header = f"{form.before_name}(?P<name>{any_name}){form.after_name}{look_ahead}"
        found = yield from self._read_content(rf"\s*{form.start}{form.first}{header}")
        next_header = "(?!)" if form.separator is None else form.separator + header
        while True:
            self.num_calls += 1
            yield ToolCallDelta(self.num_calls - 1, "", found["name"])
            if form.arguments is None:
                yield from self._read_value(None)
            else:
                yield from self._read_arguments(form.arguments, self._tools[found["name"]])
            _, found = yield from self._expect(next_header)

    def _read_content(self, header: str) -> Step[regex.Match[str]]:
        """Pass content on until the first call's header, and return that."""
        pattern = _compile(header)
        find, may_call = pattern.match if self._format.anchored else pattern.search, True
        while True:
            found = find(self.unread, partial=True) if may_call else None
            if content := self._take(found.start() if found else len(self.unread)):
                yield content
            if found and not found.partial:
                self._take(len(found[0]))
                return found
            may_call = found is not None or not self._format.anchored
            yield None

    def _read_arguments(self, form: ArgumentFormat, tool: Tool) -> Step[None]:
        """Read arguments that each have their own delimiters, up to the text that ends the call."""
        types = argument_types(tool.parameters or {})
        any_key = "|".join([*map(regex.escape, sorted(filter(None, types), key=len, reverse=True)), BARE_KEY])
        openings = [*(before for before, _ in form.raw_strings), form.before_value]
        yield self._piece("{")
        before_key, comma = form.before_first_key, ""
        while True:
            patterns = [f"{before_key}(?P<key>{any_key}){opening}" for opening in openings]
            if (choice := (yield from self._expect_or_skip(patterns))) is None:
                break
            index, found = choice
            yield self._piece(f"{comma}{to_json(found['key'])}: ")
            before_key, comma = form.before_next_key, ", "
            allowed = types.get(found["key"], types[None])
            if index == len(form.raw_strings) or not (form.marks_strings or "string" in allowed):
                yield from self._read_value(form.syntax)
                yield from self._expect(form.after_value)
            elif form.marks_strings or allowed == {"string"}:
                yield from self._read_raw_string(form.raw_strings[index][1])
            else:
                _, found = yield from self._expect(f"(?s)(?P<text>.*?){_closing(form.raw_strings[index][1])}")
                yield self._piece(to_json(_typed(found["text"], allowed)))
        yield self._piece("}")

    def _read_value(self, syntax: ValueSyntax | None) -> Step[None]:
        """Read one value, in JSON or in `syntax`. JSON is passed on as it was written."""
        quote = syntax.quote if syntax else None
        patterns = [
            f'{regex.escape(quote)}|"' if quote else "[\"']",
            f"{BARE_KEY}(?=:)" if quote else "(?!)",
            r"[\w.+-]+(?=[^\w.+-])",
            r"[][{}:,\s]",
        ]
        depth = 0
        while True:
            kind, found = yield from self._expect(*patterns)
            text = found[0]
            if kind == 0:
                yield from self._read_raw_string(text) if text == quote else self._read_quoted_string(text)
            else:
                yield self._piece(to_json(text) if kind == 1 else PYTHON_LITERALS.get(text, text))
                depth += (text in ("{", "[")) - (text in ("}", "]"))
            if depth == 0 and not text.isspace():
                return

    def _read_quoted_string(self, quote: str) -> Step[None]:
        yield self._piece('"')
        while True:
            kind, found = yield from self._expect(quote, rf"[^\\{quote}]+", r"\\.")
            if kind == 0:
                break
            yield self._piece(to_json(found[0])[1:-1] if kind == 1 else found[0].replace("\\'", "'"))
        yield self._piece('"')

    def _read_raw_string(self, closing: str) -> Step[None]:
        yield self._piece('"')
        pattern = _compile(_closing(closing))
        while True:
            found = pattern.search(self.unread, partial=True)
            if text := self._take(found.start() if found else len(self.unread)):
                yield self._piece(to_json(text)[1:-1])
            if found and not found.partial:
                break
            yield None
        self._take(len(found[0]))
        yield self._piece('"')

    def _expect(self, *patterns: str) -> Step[tuple[int, regex.Match[str]]]:
        """Take the text of the first pattern that matches, and return the pattern's index and the match."""
        while (choice := (yield from self._expect_or_skip(patterns))) is None:
            yield None  # only the end of the calls is left
        return choice

    def _expect_or_skip(self, patterns: Sequence[str]) -> Step[tuple[int, regex.Match[str]] | None]:
        """Do as `_expect` does, but take nothing and return None as soon as no pattern can match."""
        for index, pattern in enumerate(patterns):
            while (found := _compile(pattern).match(self.unread, partial=True)) and found.partial:
                yield None
            if found:
                self._take(len(found[0]))
                return index, found
        return None

    def _piece(self, arguments: str) -> ToolCallDelta:
        return ToolCallDelta(self.num_calls - 1, arguments)

    def _take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken


def _closing(text: str) -> str:
    """Return the pattern of the text after a raw string. A model may leave out a new line that begins it."""
    return r"\n?" * text.startswith("\n") + regex.escape(text.removeprefix("\n"))


def _typed(text: str, allowed: frozenset[str]) -> Any:
    """Return the value that a text spells if the schema allows its type, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        try:
            value = json.loads(json.dumps(parse(text.strip()), allow_nan=False))
        except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            continue
        kind = json_type(value)
        if kind != "string" and (kind in allowed or (kind == "integer" and "number" in allowed)):
            return value
    return text
