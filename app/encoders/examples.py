"""A router's examples: a table or JSON Lines, as people and spreadsheets save them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from app.errors import LoadError

DELIMITERS = ",;\t|"
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
LARGEST_FEATURE = 1e30  # leaves room for arithmetic in float32

Record = tuple[int, dict[str, Any]]  # the line that a row starts on, and its fields


class Example(NamedTuple):
    text: str
    label: str  # empty for "none of these"
    history: str = ""
    features: tuple[float, ...] = ()


class Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]


def read_examples(path: str | Path) -> list[Example]:
    """The file's examples in order, or a LoadError that names the line and the cause."""
    path = Path(path).expanduser().absolute()
    try:
        lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
        is_json = path.suffix.lower() in JSON_SUFFIXES
        return _examples(_objects(lines) if is_json else _rows(lines, _find_header(lines)))
    except OSError as error:
        raise LoadError(f"The examples file {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LoadError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8 ('CSV UTF-8').") from None
    except (ValueError, csv.Error) as error:
        raise LoadError(f"{path}: {error}") from None


def _examples(records: Iterable[Record]) -> list[Example]:
    examples = []
    spellings: dict[str, str] = {}
    width = 0
    for line, fields in records:
        with _on_line(line):
            example = _example(fields)
            gist = unicodedata.normalize("NFKC", example.label).casefold().rstrip(".")
            if (usual := spellings.setdefault(gist, example.label)) != example.label:
                raise ValueError(f"spells the label '{usual}' as '{example.label}'. Use one spelling.")
            width = width or len(example.features)
            if len(example.features) not in (0, width):
                raise ValueError(f"has {len(example.features)} features, and earlier lines have {width}.")
        examples.append(example)
    if len(spellings) < 2:
        raise ValueError(f"a router needs examples of two labels or more, and there are {len(spellings)}.")
    return examples


@contextmanager
def _on_line(line: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"line {line} {error}") from None


# Fields


def _example(fields: dict[str, Any]) -> Example:
    text, label = _string(fields["text"], "text"), _string(fields["label"], "label")
    if not text:
        raise ValueError(f"has the label '{label}' but no text.")
    history = fields.get("history")
    turns = history if isinstance(history, list) else [history]
    history = "\n".join(_string(turn, "history") for turn in turns)
    return Example(text, label, history, _features(fields.get("features")))


def _string(value: Any, field: str) -> str:
    if type(value) not in (str, int, type(None)) or re.search("[\ud800-\udfff]", str(value)):
        raise ValueError(f"has a {field} that is not a string: {value!r:.60}")
    return "" if value is None else str(value).strip()


def _features(value: Any) -> tuple[float, ...]:
    if value in (None, ""):
        return ()
    try:
        items = _split(value) if isinstance(value, str) else value
        numbers = tuple(map(float, items if isinstance(items, list) else [items]))
    except (ValueError, TypeError, OverflowError):
        raise ValueError(
            f"has the features {value!r:.60}. Write numbers with a decimal point, as [0.5, 2] or 0.5 2."
        ) from None
    if not all(abs(number) <= LARGEST_FEATURE for number in numbers):
        raise ValueError(f"has a feature that is not finite, or too large: {value!r:.60}")
    return numbers


def _split(cell: str) -> Any:
    """Outside brackets a bare comma separates nothing, as `0,5` may be one number or two."""
    return json.loads(cell) if cell.startswith("[") else re.split(r",?\s+", cell)


# JSON Lines


def _objects(lines: list[str]) -> Iterator[Record]:
    for line, content in enumerate(lines, start=1):
        if content.strip():
            with _on_line(line):
                fields = _object(content)
            yield line, fields


def _object(content: str) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON ({error.msg}). Put one whole object on each line.") from None
    if not isinstance(value, dict) or not _is_complete(keys := _names(value)):
        raise ValueError("should be one object, with the keys 'text' and 'label' once each.")
    return dict(zip(keys, value.values(), strict=True))


# Tables


def _find_header(lines: list[str]) -> Header:
    """The first line that names both columns. Whatever is above it is a title."""
    for number, line in enumerate(lines, start=1):
        for delimiter in DELIMITERS:
            columns = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            if _is_complete(columns):
                return Header(number, delimiter, columns)
    raise ValueError(
        "no line names the columns 'text' and 'label' with no column twice. Line 1 should be `text,label`, "
        "unless the file is JSON Lines, whose name ends in .jsonl."
    )


def _rows(lines: list[str], header: Header) -> Iterator[Record]:
    """Each row with the line it starts on, less blank rows and repeats of the header."""
    reader = csv.reader(lines[header.line :], delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and _names(cells) != header.columns:
                if len(cells) != len(header.columns):
                    raise ValueError(
                        f"line {line} should have {len(header.columns)} columns, not {len(cells)}. "
                        f"Put a text that contains {header.delimiter!r} in double quotes, "
                        f"and keep the {header.delimiter!r} before an empty label."
                    )
                yield line, dict(zip(header.columns, cells, strict=True))
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} is not valid CSV ({error}). Check its double quotes.") from None


def _is_complete(names: list[str]) -> bool:
    return {"text", "label"} <= set(names) and all(names.count(field) <= 1 for field in Example._fields)


def _names(cells: Iterable[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]
