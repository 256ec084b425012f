"""Turns a classifier's logits into a score for each label, in NumPy."""

from typing import Any, NamedTuple, Self

import numpy as np

from app.encoders.micro_batches import FloatArray


class LogitHead(NamedTuple):
    """The head for a model that already returns a logit for each label."""

    labels: tuple[str, ...]
    multi_label: bool = False
    is_regression: bool = False  # whether the logits are the scores themselves

    @classmethod
    def from_config(cls, config: Any, count: int | None = None) -> Self:
        """Return the head that reads logits as transformers' text-classification pipeline does.

        With a `count` of logits, a config that names another number of labels is taken to name none.
        """
        names = {int(index): str(label) for index, label in (config.id2label or {}).items()}
        if count not in (None, len(names)):
            names = {index: f"LABEL_{index}" for index in range(count or 0)}
        labels = tuple(label for _, label in sorted(names.items()))
        return cls(
            labels, config.problem_type == "multi_label_classification", config.problem_type == "regression"
        )

    def scores(self, logits: FloatArray) -> FloatArray:
        if self.is_regression:
            return logits
        return sigmoid(logits) if self.multi_label or len(self.labels) == 1 else softmax(logits)


def sigmoid(x: FloatArray) -> FloatArray:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def softmax(logits: FloatArray) -> FloatArray:
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))
