"""What held-out rows say about a head: its temperature, its threshold, and how often it is right."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy

NONE = ""  # the label of "none of these"
TEMPERATURES = np.geomspace(0.1, 10, 81).tolist()


def best_temperature(logits: torch.Tensor, targets: torch.Tensor) -> float:
    """A few rows that are all right do not prove certainty, so the targets allow for one error more."""
    doubt = 1 / (len(targets) + 2)
    return float(
        min(TEMPERATURES, key=lambda t: cross_entropy(logits / t, targets, label_smoothing=doubt).item())
    )


@dataclass(frozen=True)
class Decisions:
    """One for each held-out row. A row is in scope unless its true label is "none of these"."""

    truth: NDArray[np.str_]
    chosen: NDArray[np.str_]
    confidence: NDArray[np.float32]

    @classmethod
    def of(cls, logits: torch.Tensor, targets: torch.Tensor, labels: tuple[str, ...]) -> "Decisions":
        names, (confidence, chosen) = np.array(labels), logits.softmax(dim=1).max(dim=1)
        return cls(names[targets.numpy()], names[chosen.numpy()], confidence.numpy())

    def threshold(self, give_up: float) -> float:
        """The highest, to three places, that rejects at most that share of the right in-scope decisions."""
        right = self.confidence[(self.chosen == self.truth) & (self.truth != NONE)]
        return math.floor(1000 * np.quantile(right, give_up, method="lower")) / 1000 if len(right) else 0.0

    def rejected(self, threshold: float) -> NDArray[np.bool_]:
        return np.asarray((self.chosen == NONE) | (self.confidence < threshold))

    def accuracy(self, threshold: float) -> float | None:
        """Of the rows in scope. A rejected one counts as wrong."""
        return _share(((self.chosen == self.truth) & ~self.rejected(threshold))[self.truth != NONE])

    def rejection_rate(self, threshold: float) -> float | None:
        """Of the rows in scope."""
        return _share(self.rejected(threshold)[self.truth != NONE])

    def out_of_scope_recall(self, threshold: float) -> float | None:
        return _share(self.rejected(threshold)[self.truth == NONE])

    def confusions(self, most: int) -> list[tuple[tuple[str, str], int]]:
        """The commonest pairs of a true label and another that was chosen for it, with their counts."""
        pairs = zip(self.truth.tolist(), self.chosen.tolist(), strict=True)
        return Counter((truth, chosen) for truth, chosen in pairs if truth != chosen).most_common(most)


def _share(flags: NDArray[np.bool_]) -> float | None:
    return float(flags.mean()) if len(flags) else None
