"""Reads the rows of a CSV, TSV, JSON or JSON Lines file, as people and spreadsheets save it."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from app.errors import LoadError

DELIMITERS = ",;\t|"
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
MAX_CELL_CHARACTERS = 2**24  # the csv module's own limit is less than a long prompt

_ARRAY_PUNCTUATION = re.compile(r"\s*[\[,\]]\s*")

Record = tuple[int, dict[str, Any]]  # the line that a row starts on, and its fields by lower-case name


@dataclass(frozen=True)
class RecordSchema:
    """The fields that one kind of file must have, and the words that error messages use for them."""

    name: str  # as in "The examples file"
    accepts: Callable[[list[str]], bool]  # whether these are valid names for a row's fields
    required: str  # as in "the columns 'text' and 'label'"
    usual_columns: tuple[str, ...]  # the last of which may be empty


class TableHeader(NamedTuple):
    """The header row of a CSV or TSV file."""

    line: int
    delimiter: str
    columns: list[str]


@contextmanager
def open_records(path: str | Path, schema: RecordSchema) -> Iterator[Iterator[Record]]:
    """Yield a file's records. A ValueError, from here or from the block, becomes a LoadError."""
    path = Path(path).expanduser().absolute()
    try:
        text = path.read_text(encoding="utf-8-sig")
        is_json = path.suffix.lower() in JSON_SUFFIXES
        yield (
            _json_records(text, schema) if is_json else _table_records(io.StringIO(text).readlines(), schema)
        )
    except OSError as error:
        raise LoadError(f"The {schema.name} file {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LoadError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8 ('CSV UTF-8').") from None
    except (ValueError, csv.Error) as error:
        raise LoadError(f"{path}: {error}") from None


@contextmanager
def on_line(line: int) -> Iterator[None]:
    """Prefix a ValueError's message with the line number."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"line {line} {error}") from None


def _field_names(cells: Iterable[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


# JSON


def _json_records(text: str, schema: RecordSchema) -> Iterator[Record]:
    try:
        for line, value in _array_items(text) if text.lstrip().startswith("[") else _line_values(text):
            if not isinstance(value, dict) or not schema.accepts(keys := _field_names(value)):
                raise ValueError(
                    f"line {line} should be one object, with the keys {schema.required} once each."
                )
            yield line, dict(zip(keys, value.values(), strict=True))
    except RecursionError:
        raise ValueError("its JSON is nested too deeply.") from None


def _line_values(text: str) -> Iterator[tuple[int, Any]]:
    for line, content in enumerate(io.StringIO(text), start=1):
        if content.strip():
            try:
                yield line, json.loads(content)
            except json.JSONDecodeError as error:
                raise ValueError(
                    f"line {line} is not JSON ({error.msg}). Put one whole object on each line."
                ) from None


def _array_items(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each item of a JSON array with the line that it starts on."""
    try:
        num_items = len(json.loads(text))
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {error.lineno} is not JSON ({error.msg}). Write one array, or one object on each line."
        ) from None
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    for _ in range(num_items):
        previous, start = start, next(_ARRAY_PUNCTUATION.finditer(text, end)).end()
        line += text.count("\n", previous, start)
        value, end = decoder.raw_decode(text, start)
        yield line, value


# Tables


def _find_header(lines: list[str], schema: RecordSchema) -> TableHeader:
    """Return the first line that names the required columns. Any lines above it are taken as a title."""
    for number, line in enumerate(lines, start=1):
        for delimiter in DELIMITERS:
            columns = _field_names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            if schema.accepts(columns):
                return TableHeader(number, delimiter, columns)
    raise ValueError(
        f"no line names the columns {schema.required} with no column twice. Line 1 should be "
        f"`{','.join(schema.usual_columns)}`, unless the file is JSON Lines, whose name ends in .jsonl."
    )


def _table_records(lines: list[str], schema: RecordSchema) -> Iterator[Record]:
    """Yield each row with the line that it starts on. It skips blank rows and repeats of the header."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    header = _find_header(lines, schema)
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
                        f"and keep the {header.delimiter!r} before an empty {schema.usual_columns[-1]}."
                    )
                yield line, dict(zip(header.columns, cells, strict=True))
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} is not valid CSV ({error}). Check its double quotes.") from None


def normalize_label(label: str) -> str:
    """Return what the spellings of one label have in common."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")
