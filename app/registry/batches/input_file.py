"""Reads the lines of a batch job's input file. A line that cannot be run becomes an error of its own."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pydantic_core

MAX_LINES = 1_000_000


class UnusableFile(Exception):
    """An input file of which no line can be run."""


@dataclass(frozen=True)
class InputLine:
    """One request of an input file."""

    number: int
    custom_id: Any = None
    body: bytes = b""
    problem: str | None = None


def read_lines(path: Path, endpoint: str, max_bytes: int, skip: int = 0) -> Iterator[InputLine]:
    """Yield the lines after the first `skip`, but for blank ones. At most `max_bytes` of one are read."""
    with path.open("rb") as file:
        _check_format(file.peek(1024)[:1024])
        for number, line in enumerate(_bounded_lines(file, max_bytes), 1):
            if number <= skip:
                continue
            if line is None:
                yield InputLine(number, problem=f"It is over the limit of {max_bytes / 2**20:g} MiB.")
            elif text := line.removeprefix(codecs.BOM_UTF8).strip():  # joined files may each have a BOM
                yield _parse(number, text, endpoint)


def _check_format(head: bytes) -> None:
    """Refuse a file whose start shows that it is not JSON Lines, as each line would fail on its own."""
    first_line = head.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")[0].strip()
    if b"\0" in head[:32]:  # JSON in UTF-8 has no zero bytes
        found = "is UTF-16 text, or is compressed"
    elif first_line in (b"[", b"{") or first_line.startswith((b"[{", b"[ {")):
        found = "is a JSON array, or is indented"
    else:
        return
    raise UnusableFile(
        f"The input file {found}. Save it as JSON Lines in UTF-8, with one request on each line."
    )


def _bounded_lines(file: IO[bytes], max_bytes: int) -> Iterator[bytes | None]:
    """Yield each line, or None in place of one that is too long."""
    while line := file.readline(max_bytes + 1):
        is_too_long = len(line) > max_bytes
        yield None if is_too_long else line
        while is_too_long and line and not line.endswith(b"\n"):
            line = file.readline(2**20)


def _parse(number: int, text: bytes, endpoint: str) -> InputLine:
    try:
        row = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        return InputLine(number, problem=f"It is not JSON in UTF-8: {str(error).replace('line 1 ', '')}.")
    if not isinstance(row, dict):
        return InputLine(number, problem="It must be a JSON object with a 'custom_id' and a 'body'.")
    custom_id, body = row.get("custom_id"), row.get("body")
    if not isinstance(custom_id, str | int) or len(str(custom_id)) > 1024:
        return InputLine(
            number, problem="It needs a 'custom_id', which is a string of up to 1,024 characters."
        )
    if str(row.get("method") or "POST").upper() != "POST":
        return InputLine(number, custom_id, problem="Its 'method' must be POST.")
    if route_of(str(row.get("url") or endpoint)) != route_of(endpoint):
        return InputLine(number, custom_id, problem=f"Its 'url' must be the batch's endpoint, {endpoint}.")
    if not isinstance(body, dict):
        return InputLine(number, custom_id, problem="It needs a 'body', which is a JSON object.")
    whole = {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
    defaults = {"store": False} if endpoint == "/v1/responses" else {}  # a job would fill the store
    return InputLine(number, custom_id, pydantic_core.to_json(defaults | whole))


def route_of(url: str) -> str:
    """Return a route without its version, which Azure's files and vLLM's leave out."""
    return "/" + url.strip("/").removeprefix("v1/")
