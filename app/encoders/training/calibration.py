"""Calibrates a head on held-out examples: its temperature, its confidence threshold and its accuracy."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy

OUT_OF_SCOPE = ""  # the label of "none of these"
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
    """A head's predictions for held-out examples. One is in scope unless its true label is OUT_OF_SCOPE."""

    truth: NDArray[np.str_]
    predicted: NDArray[np.str_]
    confidence: NDArray[np.float32]

    @classmethod
    def from_logits(cls, logits: torch.Tensor, targets: torch.Tensor, labels: tuple[str, ...]) -> Self:
        names, (confidence, predicted) = np.array(labels), logits.softmax(dim=1).max(dim=1)
        return cls(names[targets.numpy()], names[predicted.numpy()], confidence.numpy())

    @property
    def in_scope(self) -> NDArray[np.bool_]:
        return np.asarray(self.truth != OUT_OF_SCOPE)

    def threshold(self, reject_rate: float) -> float:
        """Return the highest threshold that rejects at most that share of correct in-scope predictions.

        It is rounded down to three decimal places.
        """
        scores = self.confidence[(self.predicted == self.truth) & self.in_scope]
        quantile = np.quantile(scores, reject_rate, method="lower") if len(scores) else 0.0
        return int(1000 * quantile) / 1000

    def rejected(self, threshold: float) -> NDArray[np.bool_]:
        return np.asarray((self.predicted == OUT_OF_SCOPE) | (self.confidence < threshold))

    def accuracy(self, threshold: float) -> float | None:
        """Return the accuracy on in-scope examples. A rejected one counts as wrong."""
        return _mean(((self.predicted == self.truth) & ~self.rejected(threshold))[self.in_scope])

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
