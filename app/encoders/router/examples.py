"""Reads a router's examples from a CSV, TSV or JSON Lines file. It does not import torch."""

import csv
import io
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from app.errors import LoadError

DELIMITERS = ",;\t|"
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
MAX_FEATURE = 1e30  # leaves room for arithmetic in float32

Record = tuple[int, dict[str, Any]]  # the line that a row starts on, and its fields


class Example(NamedTuple):
    """One labelled text.

    Its repr goes into a router's fingerprint, so the names of the class and its fields must not change.
    """

    text: str
    label: str  # empty for "none of these"
    history: str = ""
    features: tuple[float, ...] = ()


class TableHeader(NamedTuple):
    """The header row of a CSV or TSV file."""

    line: int
    delimiter: str
    columns: list[str]


def read_examples(path: str | Path) -> list[Example]:
    """Return the file's examples in order, or raise a LoadError that names the line and the cause."""
    path = Path(path).expanduser().absolute()
    try:
        lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
        is_json = path.suffix.lower() in JSON_SUFFIXES
        return _parse_examples(_json_records(lines) if is_json else _table_records(lines))
    except OSError as error:
        raise LoadError(f"The examples file {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LoadError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8 ('CSV UTF-8').") from None
    except (ValueError, csv.Error) as error:
        raise LoadError(f"{path}: {error}") from None


def conflict_warnings(examples: Iterable[Example]) -> tuple[str, ...]:
    """Return a warning if any input has more than one label."""
    labels = defaultdict[Example, set[str]](set)
    for example in examples:
        labels[example._replace(label="")].add(example.label)
    if not (conflicts := [(example.text, sorted(own)) for example, own in labels.items() if len(own) > 1]):
        return ()
    (text, own), count = conflicts[0], len(conflicts)
    others = f", and {count - 1} more texts have several too" if count > 1 else ""
    return (f"The example {text[:80]!r} has the labels {own}{others}. Give each one label.",)


def _parse_examples(records: Iterable[Record]) -> list[Example]:
    examples = []
    spellings: dict[str, str] = {}
    num_features = 0
    for line, fields in records:
        with _on_line(line):
            example = _parse_example(fields)
            normalized = unicodedata.normalize("NFKC", example.label).casefold().rstrip(".")
            usual = spellings.setdefault(normalized, example.label)
            if unicodedata.normalize("NFC", usual) != unicodedata.normalize("NFC", example.label):
                raise ValueError(f"spells the label '{usual}' as '{example.label}'. Use one spelling.")
            num_features = num_features or len(example.features)
            if len(example.features) not in (0, num_features):
                raise ValueError(
                    f"has {len(example.features)} features, and earlier lines have {num_features}."
                )
        examples.append(example._replace(label=usual))
    if len(spellings) < 2:
        raise ValueError(f"a router needs examples of two labels or more, and there are {len(spellings)}.")
    return examples


@contextmanager
def _on_line(line: int) -> Iterator[None]:
    """Prefix a ValueError's message with the line number."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"line {line} {error}") from None


# Fields


def _parse_example(fields: dict[str, Any]) -> Example:
    text, label = _parse_string(fields["text"], "text"), _parse_string(fields["label"], "label")
    if not text:
        raise ValueError(f"has the label '{label}' but no text.")
    history = fields.get("history")
    turns = history if isinstance(history, list) else [history]
    history = "\n".join(_parse_string(turn, "history") for turn in turns)
    return Example(text, label, history, _parse_features(fields.get("features")))


def _parse_string(value: Any, field: str) -> str:
    if type(value) not in (str, int, type(None)) or re.search("[\ud800-\udfff]", str(value)):
        raise ValueError(f"has a {field} that is not a string: {value!r:.60}")
    return "" if value is None else str(value).strip()


def _parse_features(value: Any) -> tuple[float, ...]:
    if value in (None, ""):
        return ()
    try:
        items = _split(value) if isinstance(value, str) else value
        numbers = tuple(map(float, items if isinstance(items, list) else [items]))
    except (ValueError, TypeError, OverflowError):
        raise ValueError(
            f"has the features {value!r:.60}. Write numbers with a decimal point, as [0.5, 2] or 0.5 2."
        ) from None
    if not all(abs(number) <= MAX_FEATURE for number in numbers):
        raise ValueError(f"has a feature that is not finite, or too large: {value!r:.60}")
    return numbers


def _split(cell: str) -> Any:
    """Split a cell into numbers. Outside brackets a comma needs a space after it, as `0,5` is ambiguous."""
    return json.loads(cell) if cell.startswith("[") else re.split(r",?\s+", cell)


# JSON Lines


def _json_records(lines: list[str]) -> Iterator[Record]:
    for line, content in enumerate(lines, start=1):
        if content.strip():
            with _on_line(line):
                fields = _parse_object(content)
            yield line, fields


def _parse_object(content: str) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON ({error.msg}). Put one whole object on each line.") from None
    if not isinstance(value, dict) or not _are_valid_fields(keys := _field_names(value)):
        raise ValueError("should be one object, with the keys 'text' and 'label' once each.")
    return dict(zip(keys, value.values(), strict=True))


# Tables


def _find_header(lines: list[str]) -> TableHeader:
    """Return the first line that names both required columns. Any lines above it are taken as a title."""
    for number, line in enumerate(lines, start=1):
        for delimiter in DELIMITERS:
            columns = _field_names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            if _are_valid_fields(columns):
                return TableHeader(number, delimiter, columns)
    raise ValueError(
        "no line names the columns 'text' and 'label' with no column twice. Line 1 should be `text,label`, "
        "unless the file is JSON Lines, whose name ends in .jsonl."
    )


def _table_records(lines: list[str]) -> Iterator[Record]:
    """Yield each row with the line that it starts on. It skips blank rows and repeats of the header."""
    header = _find_header(lines)
    reader = csv.reader(lines[header.line :], delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and _field_names(cells) != header.columns:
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


def _are_valid_fields(names: list[str]) -> bool:
    """Return whether the names include the required fields, and no field twice."""
    return {"text", "label"} <= set(names) and all(names.count(field) <= 1 for field in Example._fields)


def _field_names(cells: Iterable[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]
