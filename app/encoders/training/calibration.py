"""Calibrates a head on held-out examples: its temperature, its confidence threshold and its accuracy."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy

from app.encoders.micro_batches import FloatArray
from app.encoders.router.served_heads import OUT_OF_SCOPE

TEMPERATURES = np.geomspace(0.1, 10, 81).tolist()


def best_temperature(logits: torch.Tensor, targets: torch.Tensor) -> float:
    """Return the temperature with the lowest cross-entropy.

    A few examples that are all correct do not prove certainty, so label smoothing allows for one more error.
    """
    smoothing = 1 / (len(targets) + 2)
    return float(
        min(TEMPERATURES, key=lambda t: cross_entropy(logits / t, targets, label_smoothing=smoothing).item())
    )


@dataclass(frozen=True)
class Predictions:
    """A router's predictions for examples. One is in scope unless its true label is OUT_OF_SCOPE."""

    truth: NDArray[np.str_]
    predicted: NDArray[np.str_]
    confidence: NDArray[np.float32]

    @classmethod
    def from_probabilities(cls, probabilities: FloatArray, truth: list[str], labels: Sequence[str]) -> Self:
        return cls(np.array(truth), np.array(labels)[probabilities.argmax(axis=1)], probabilities.max(axis=1))

    @property
    def in_scope(self) -> NDArray[np.bool_]:
        return np.asarray(self.truth != OUT_OF_SCOPE)

    @property
    def correct(self) -> NDArray[np.bool_]:
        """Whether each example is in scope and has the right label, however low its confidence."""
        return np.asarray((self.predicted == self.truth) & self.in_scope)

    def threshold(self, reject_rate: float) -> float:
        """Return the highest threshold that rejects at most that share of correct in-scope predictions.

        It is rounded down to three decimal places.
        """
        scores = self.confidence[self.correct]
        quantile = np.quantile(scores, reject_rate, method="lower") if len(scores) else 0.0
        return int(1000 * quantile) / 1000

    def rejected(self, threshold: float) -> NDArray[np.bool_]:
        return np.asarray((self.predicted == OUT_OF_SCOPE) | (self.confidence < threshold))

    def wrong(self, threshold: float) -> NDArray[np.bool_]:
        """Return which examples are mistakes. Out of scope, those are the ones that are not rejected."""
        rejected = self.rejected(threshold)
        return np.where(self.in_scope, rejected | ~self.correct, ~rejected)

    def accuracy(self, threshold: float) -> float | None:
        """Return the accuracy on in-scope examples. A rejected one counts as wrong."""
        return _mean(~self.wrong(threshold)[self.in_scope])

    def rejection_rate(self, threshold: float) -> float | None:
        """Return the share of in-scope examples that are rejected."""
        return _mean(self.rejected(threshold)[self.in_scope])

    def out_of_scope_recall(self, threshold: float) -> float | None:
        return _mean(self.rejected(threshold)[~self.in_scope])

    def confusions(self, limit: int) -> list[tuple[tuple[str, str], int]]:
        """Return the most common (true label, predicted label) mistakes, with their counts."""
        pairs = zip(self.truth.tolist(), self.predicted.tolist(), strict=True)
        return Counter(pair for pair in pairs if pair[0] != pair[1]).most_common(limit)


def _mean(flags: NDArray[np.bool_]) -> float | None:
    return float(flags.mean()) if len(flags) else None
