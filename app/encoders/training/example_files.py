"""Combines the files that `train-router` reads: examples, corrections and a test file. It needs no torch."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from app.encoders.router.examples import LabelledText, conflict_warnings, read_examples
from app.encoders.router.served_heads import OUT_OF_SCOPE
from app.errors import LoadError
from app.sources.records import normalize_label

OUT_OF_SCOPE_NAME = "out_of_scope"  # another way to write the empty label


class ExampleFiles(NamedTuple):
    """The examples to train on and to test on, with notes for the user on how they were combined."""

    training: list[LabelledText]
    test: list[LabelledText]
    notes: list[str]


def read_example_files(paths: Sequence[Path], test_path: Path | None = None) -> ExampleFiles:
    """Read the files in order. A later file's label for an input replaces the earlier files' labels."""
    training: list[LabelledText] = []
    notes = []
    for path in paths:
        later = _read(path, training)
        training, num_corrected = _apply_corrections(training, later)
        if not later:
            notes.append(f"{path} has no examples.")
        if num_corrected:
            notes.append(f"{path} corrects the labels of {num_corrected} of the earlier examples.")
    labels = {example.label for example in training}
    if len(labels) < 2:
        raise LoadError(
            f"{', '.join(map(str, paths))}: "
            f"a router needs examples of two labels or more, and there are {len(labels)}."
        )
    notes += conflict_warnings(training)
    if test_path is None:
        return ExampleFiles(training, [], notes)

    rows = sorted(set(_read(test_path, training)))
    seen = set(map(_input, training))
    if not (test := [example for example in rows if _input(example) not in seen]):
        raise LoadError(f"The test file {test_path} has no rows but those that the router is trained on.")
    if len(test) < len(rows):
        notes.append(
            f"The test leaves out {len(rows) - len(test)} of its rows, which are training examples too."
        )
    if unknown := sorted({example.label for example in test} - labels - {OUT_OF_SCOPE}):
        notes.append(f"No training example has the labels {unknown}, so their test rows will be wrong.")
    return ExampleFiles(training, test, notes)


def canonical_label(label: str) -> str:
    """Return OUT_OF_SCOPE for a label that names it, and any other label as it is."""
    return OUT_OF_SCOPE if normalize_label(label) == OUT_OF_SCOPE_NAME else label


def _read(path: Path, earlier: list[LabelledText]) -> list[LabelledText]:
    examples = read_examples(path, earlier, min_labels=0)
    return [example._replace(label=canonical_label(example.label)) for example in examples]


def _apply_corrections(
    earlier: list[LabelledText], later: list[LabelledText]
) -> tuple[list[LabelledText], int]:
    """Return `later` with the earlier examples that it does not replace, and how many it relabels."""
    inputs = set(map(_input, later))
    labelled = {(_input(example), example.label) for example in later}
    replaced = {(_input(example), example.label) for example in earlier if _input(example) in inputs}
    return [example for example in earlier if _input(example) not in inputs] + later, len(replaced - labelled)


def _input(example: LabelledText) -> tuple[str, str, tuple[float, ...]]:
    """Return an example's input, without the differences in spacing and Unicode form that copying brings."""
    text, history = (
        unicodedata.normalize("NFC", " ".join(part.split())) for part in (example.text, example.history)
    )
    return text, history, example.features
