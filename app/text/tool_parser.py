"""Finds the tool calls in an answer as it is written."""

from collections.abc import Iterable, Iterator

import regex

from app.messages import CallDelta
from app.text.formats import Calls


class CallReader:
    """It leans on the grammar: once a call has begun, what follows is known to be well formed.

    transformers' parser cannot do this part. It gives a call's name only once the call is complete.
    """

    def __init__(self, calls: Calls, names: Iterable[str]) -> None:
        head = f"{calls.before_name}(?P<name>{'|'.join(map(regex.escape, names))}){calls.after_name}\\{{"
        first = regex.compile(rf"\s*{calls.opening}{head}")
        self._find_first = first.match if calls.anchored else first.search
        self._next = regex.compile(f"{calls.after_arguments}{calls.between}{head}")
        self._anchored = calls.anchored
        self._prose_only = False
        self._unread = ""
        self._depth = 0  # of braces within the current call's arguments
        self._in_string = self._escaped = False
        self.count = 0

    def push(self, text: str) -> Iterator[str | CallDelta]:
        """The text before the first call, and then pieces of calls."""
        self._unread += text
        while self._unread:
            if self._depth:
                yield CallDelta(self.count - 1, self._read_arguments())
                continue
            head = self._next.match(self._unread) if self.count else self._first_head()
            if not self.count:
                yield self._take(head.start() if head else len(self._unread))
            if not head or head.partial:
                return
            self._take(len(head[0]))
            self.count, self._depth = self.count + 1, 1
            yield CallDelta(self.count - 1, "{", head["name"])

    def flush(self) -> str:
        """What looked like the start of a first call, and never became one."""
        return "" if self.count else self._take(len(self._unread))

    def _first_head(self) -> regex.Match[str] | None:
        head = None if self._prose_only else self._find_first(self._unread, partial=True)
        self._prose_only = self._anchored and head is None
        return head

    def _read_arguments(self) -> str:
        for index, character in enumerate(self._unread):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    return self._take(index + 1)
        return self._take(len(self._unread))

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken
