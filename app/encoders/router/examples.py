"""Reads a router's examples from a CSV, TSV or JSON Lines file. It does not import torch."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from app.sources.records import Record, RecordSchema, normalize_label, on_line, open_records

MAX_FEATURE = 1e30  # leaves room for arithmetic in float32


class LabelledText(NamedTuple):
    """One labelled text."""

    text: str
    label: str  # empty for "none of these"
    history: str = ""
    features: tuple[float, ...] = ()


def read_examples(
    path: str | Path, earlier: Sequence[LabelledText] = (), min_labels: int = 2
) -> list[LabelledText]:
    """Return the file's examples in order, or raise a LoadError that names the line and the cause.

    They must agree with the `earlier` examples on the spelling of labels and on the number of features.
    """
    schema = RecordSchema("examples", _are_valid_fields, "'text' and 'label'", ("text", "label"))
    with open_records(path, schema) as records:
        return _parse_examples(records, earlier, min_labels)


def conflict_warnings(examples: Iterable[LabelledText]) -> tuple[str, ...]:
    """Return a warning if any input has more than one label."""
    labels = defaultdict[LabelledText, set[str]](set)
    for example in examples:
        labels[example._replace(label="")].add(example.label)
    if not (conflicts := [(example.text, sorted(own)) for example, own in labels.items() if len(own) > 1]):
        return ()
    (text, own), count = conflicts[0], len(conflicts)
    others = f", and {count - 1} more texts have several too" if count > 1 else ""
    return (f"The example {text[:80]!r} has the labels {own}{others}. Give each one label.",)


def _parse_examples(
    records: Iterable[Record], earlier: Sequence[LabelledText], min_labels: int
) -> list[LabelledText]:
    examples = []
    spellings = {normalize_label(example.label): example.label for example in earlier}
    num_features = max((len(example.features) for example in earlier), default=0)
    for line, fields in records:
        with on_line(line):
            example = _parse_example(fields)
            usual = spellings.setdefault(normalize_label(example.label), example.label)
            if unicodedata.normalize("NFC", usual) != unicodedata.normalize("NFC", example.label):
                raise ValueError(f"spells the label '{usual}' as '{example.label}'. Use one spelling.")
            num_features = num_features or len(example.features)
            if len(example.features) not in (0, num_features):
                raise ValueError(
                    f"has {len(example.features)} features, and earlier lines have {num_features}."
                )
        examples.append(example._replace(label=usual))
    if len(spellings) < min_labels:
        raise ValueError(f"a router needs examples of two labels or more, and there are {len(spellings)}.")
    return examples


# Fields


def _parse_example(fields: dict[str, Any]) -> LabelledText:
    text, label = _parse_string(fields["text"], "text"), _parse_string(fields["label"], "label")
    if not text:
        raise ValueError(f"has the label '{label}' but no text.")
    history = fields.get("history")
    turns = history if isinstance(history, list) else [history]
    history = "\n".join(_parse_string(turn, "history") for turn in turns)
    return LabelledText(text, label, history, _parse_features(fields.get("features")))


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


def _are_valid_fields(names: list[str]) -> bool:
    """Return whether the names include the required fields, and no field twice."""
    return {"text", "label"} <= set(names) and all(names.count(field) <= 1 for field in LabelledText._fields)
