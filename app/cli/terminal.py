"""Prints text from a model or a server, without letting it control the terminal."""

import re
import sys
import time
from typing import Any

# Control characters other than tab and newline, and bidirectional overrides. Matching single characters
# also catches an escape sequence that is split between two chunks of a stream.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Escape control characters. Carriage returns are dropped instead, as most precede a newline."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def print_note(text: str, end: str = "\n") -> None:
    """Print to standard error, which leaves only the answer on standard output for a pipe."""
    print(escape_controls(text), end=end, file=sys.stderr, flush=True)


def print_line(text: str) -> None:
    print(escape_controls(text))


def print_warning(reply: dict[str, Any]) -> None:
    """Print the warning in a server's reply, if it has one."""
    if reply.get("warning"):
        print_note(f"Warning: {reply['warning']}")


def format_time(timestamp: float | None) -> str:
    return "-" if timestamp is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))


def format_table(rows: list[list[str]]) -> str:
    """Align the rows in columns, with each cell on one line."""
    cells = [[escape_controls(" ".join(cell.splitlines())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
