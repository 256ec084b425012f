"""Scores classifiers on labelled texts or pairs of texts: accuracy, macro F1 and confusions."""

import statistics
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from app.cli.evaluation.encoders import EncoderClient, EncoderScores, in_batches, read_rows
from app.errors import ConfigError
from app.sources.records import normalize_label

TEXT_COLUMNS = ("text", "sentence", "sentence1", "premise", "input", "prompt", "question", "query")
PAIR_COLUMNS = ("text_pair", "sentence2", "hypothesis")
LABEL_COLUMNS = ("label", "expected", "class", "intent", "target")
_OUT_OF_SCOPE = normalize_label("out_of_scope")  # a router's empty label


class LabelledInput(NamedTuple):
    """One text or a pair of texts, and its label."""

    texts: list[str]
    label: str


def read_labelled(path: Path, text: str | None, label: str | None, limit: int | None) -> list[LabelledInput]:
    """Read a file's examples. `text` and `label` name their columns, if those are unusual."""

    def parse(row: dict[str, Any]) -> LabelledInput:
        texts = [row["text"], *([row["pair"]] if "pair" in row else [])]
        if not all(isinstance(each, str) for each in texts) or type(row["label"]) not in (str, int):
            raise ValueError("needs a text, and a label that is a name or a whole number.")
        return LabelledInput(texts, str(row["label"]).strip())

    columns = {"text": (text,) if text else TEXT_COLUMNS, "label": (label,) if label else LABEL_COLUMNS}
    return read_rows(path, columns, {"pair": PAIR_COLUMNS}, parse, limit)


def score_classifier(client: EncoderClient, examples: list[LabelledInput]) -> EncoderScores:
    ranked = [
        labels
        for batch in in_batches(examples, client.name)
        for labels in client.post("/predict", {"inputs": [example.texts for example in batch]})
    ]
    names = _label_names(
        client, {example.label for example in examples}, [each["label"] for each in ranked[0]]
    )
    outcomes = Counter(
        (names[example.label], row[0]["label"]) for example, row in zip(examples, ranked, strict=True)
    )
    expected, predicted = Counter[str](), Counter[str]()
    for (truth, guess), count in outcomes.items():
        expected[truth] += count
        predicted[guess] += count
    f1 = {
        label: 200 * outcomes[label, label] / (expected[label] + predicted[label])
        for label in expected | predicted
    }
    confusions = [
        {"expected": truth, "predicted": guess, "count": count}
        for (truth, guess), count in outcomes.most_common()
        if truth != guess
    ]
    accuracy = 100 * sum(outcomes[label, label] for label in expected) / len(examples)
    notes = [
        f"{each['count']} of {each['expected']!r} were taken for {each['predicted']!r}."
        for each in confusions[:5]
    ]
    metrics = {"accuracy": accuracy, "f1": statistics.mean(f1.values())}
    return EncoderScores(
        client.name, client.fingerprint, metrics, notes, {"f1_by_label": f1, "confusions": confusions}
    )


def _label_names(client: EncoderClient, written: set[str], own: list[str]) -> dict[str, str]:
    """Return the model's name for each of the file's labels, which may be their numbers."""
    known = {_OUT_OF_SCOPE: ""} if "" in own else {}
    known |= {normalize_label(label): label for label in own}
    if any(label.isdecimal() and normalize_label(label) not in known for label in written):
        in_order = client.post("/classify", {"input": "a"})["labels"]
        known = {str(index): label for index, label in enumerate(in_order)} | known
    if not any(normalize_label(label) in known for label in written):
        raise ConfigError(
            f"'{client.name}' has the labels {sorted(own)[:20]}, and the file has none of them."
        )
    return {label: known.get(normalize_label(label), label) for label in written}
