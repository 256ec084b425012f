"""A router's examples: a CSV file with `text` and `label` columns, as people and spreadsheets save it."""

import csv
import io
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from app.errors import LoadError

DELIMITERS = ",;\t|"


class Example(NamedTuple):
    text: str
    label: str  # empty for "none of these"


class Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]


def read_examples(path: str | Path) -> list[Example]:
    """The file's examples in order, or a LoadError that names the line and the cause."""
    path = Path(path).expanduser().absolute()
    try:
        lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
        return _parse(lines)
    except OSError as error:
        raise LoadError(f"The examples file {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LoadError(f"{path}: line {line} is not UTF-8. Save the file as 'CSV UTF-8'.") from None
    except (ValueError, csv.Error) as error:
        raise LoadError(f"{path}: {error}") from None


def _parse(lines: list[str]) -> list[Example]:
    header = _find_header(lines)
    examples = []
    spellings: dict[str, str] = {}
    for line, row in _rows(lines, header):
        text, label = row["text"], row["label"]
        if not text:
            raise ValueError(f"line {line} has the label '{label}' but no text.")
        gist = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if (usual := spellings.setdefault(gist, label)) != label:
            raise ValueError(f"line {line} spells the label '{usual}' as '{label}'. Use one spelling.")
        examples.append(Example(text, label))
    if len(spellings) < 2:
        raise ValueError(f"a router needs examples of two labels or more, and there are {len(spellings)}.")
    return examples


def _find_header(lines: list[str]) -> Header:
    """The first line that names both columns. Whatever is above it is a title."""
    for number, line in enumerate(lines, start=1):
        for delimiter in DELIMITERS:
            columns = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            if columns.count("text") == columns.count("label") == 1:
                return Header(number, delimiter, columns)
    raise ValueError(
        "no line names the columns 'text' and 'label', once each. Line 1 should be `text,label`."
    )


def _rows(lines: list[str], header: Header) -> Iterator[tuple[int, dict[str, str]]]:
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


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]
