"""Finds the tool calls in an output while it is being generated."""

from collections.abc import Iterable, Iterator

import regex

from app.messages import ToolCallDelta
from app.text.output_format import ToolCallFormat


class ToolCallParser:
    """A streaming parser for tool calls in one format.

    It relies on the grammar: once a call has begun, what follows is known to be well formed.
    transformers' parser cannot do this job, because it gives a call's name only when the call is complete.
    A call's header is its text up to and including the opening brace of the arguments.
    """

    def __init__(self, call_format: ToolCallFormat, tool_names: Iterable[str]) -> None:
        any_name = "|".join(map(regex.escape, tool_names))
        header = rf"{call_format.before_name}(?P<name>{any_name}){call_format.after_name}\{{"
        self._first_header = regex.compile(rf"\s*{call_format.start}{header}")
        self._next_header = regex.compile(f"{call_format.after_arguments}{call_format.separator}{header}")
        self._anchored = call_format.anchored
        self._content_only = False  # an anchored format did not match, so no call can follow
        self._buffer = ""
        self._depth = 0  # of braces within the current call's arguments
        self._in_string = self._escaped = False
        self.num_calls = 0

    def push(self, text: str) -> Iterator[str | ToolCallDelta]:
        """Yield the content before the first call, and then pieces of calls."""
        self._buffer += text
        while self._buffer:
            if self._depth:
                yield ToolCallDelta(self.num_calls - 1, self._read_arguments())
                continue
            header = self._next_header.match(self._buffer) if self.num_calls else self._find_first_header()
            if not self.num_calls:
                yield self._take(header.start() if header else len(self._buffer))
            if not header or header.partial:
                return
            self._take(len(header[0]))
            self.num_calls, self._depth = self.num_calls + 1, 1
            yield ToolCallDelta(self.num_calls - 1, "{", header["name"])

    def flush(self) -> str:
        """Return the text that was held back as the possible start of a first call."""
        return "" if self.num_calls else self._take(len(self._buffer))

    def _find_first_header(self) -> regex.Match[str] | None:
        find = self._first_header.match if self._anchored else self._first_header.search
        header = None if self._content_only else find(self._buffer, partial=True)
        self._content_only = self._anchored and header is None
        return header

    def _read_arguments(self) -> str:
        """Take text from the buffer, up to the brace that closes the arguments."""
        for index, character in enumerate(self._buffer):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    return self._take(index + 1)
        return self._take(len(self._buffer))

    def _take(self, count: int) -> str:
        taken, self._buffer = self._buffer[:count], self._buffer[count:]
        return taken
