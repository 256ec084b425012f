"""Shows text that a model or a server wrote, without letting it steer the terminal."""

import re
import sys

# Controls other than tab and newline, and those that reorder a line. Each is judged by itself, so a
# sequence cannot slip through in two pieces of a stream.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Carriage returns are dropped, as they mostly stand before a newline. The rest are spelt out."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def note(text: str, end: str = "\n") -> None:
    """Standard error takes all that is not the answer, which can then be piped."""
    print(harmless(text), end=end, file=sys.stderr, flush=True)


def table(rows: list[list[str]]) -> str:
    cells = [[harmless(" ".join(cell.splitlines())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
