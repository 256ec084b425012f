"""Fits the distance score, which detects out-of-scope text by how far it is from the examples.

A softmax only says which label is nearest, so it can be confident about a text that resembles none of them.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from app.encoders.micro_batches import FloatArray
from app.encoders.router.dataset import RouterDataset
from app.encoders.router.served_heads import OUT_OF_SCOPE, centroid_distances
from app.encoders.training.calibration import Predictions

MIN_OUT_OF_SCOPE = 10  # the held-out examples that a fit needs, both in scope and out of it
ROUNDING_MARGIN = 1e-3  # in log-odds, so that the example that limits the bias is not itself a tie


class DistanceScore(NamedTuple):
    """The log-odds that a text is out of scope, as a linear function of its distance from the centroids."""

    weight: float
    bias: float

    def __call__(self, distances: FloatArray) -> FloatArray:
        return self.weight * distances + self.bias


def label_centroids(data: RouterDataset, embeddings: torch.Tensor) -> torch.Tensor:
    """Return the mean direction of each in-scope label's texts, as [labels, dim]."""
    sums = torch.zeros(len(data.labels), embeddings.shape[2])
    sums.index_add_(0, data.targets, normalize(embeddings[:, 0]))
    return normalize(sums[[label != OUT_OF_SCOPE for label in data.labels]])


def text_distances(embeddings: torch.Tensor, centroids: torch.Tensor) -> FloatArray:
    return centroid_distances(normalize(embeddings[:, 0]).numpy(), centroids.numpy())


def fit_distance_score(
    distances: FloatArray,
    probabilities: FloatArray,
    truth: list[str],
    labels: tuple[str, ...],
    reject_rate: float,
) -> DistanceScore | None:
    """Fit the score on held-out examples. It overturns at most `reject_rate` of the correct predictions.

    Return None if there are too few examples, or if those that are out of scope are no farther than the rest.
    """
    predictions = Predictions.from_probabilities(probabilities, truth, labels)
    correct, out_of_scope = predictions.correct, ~predictions.in_scope
    if min(correct.sum(), out_of_scope.sum()) < MIN_OUT_OF_SCOPE:
        return None
    if distances[out_of_scope].mean() <= distances[~out_of_scope].mean():
        return None
    weight, bias = _logistic_regression(distances, out_of_scope)
    # A prediction is overturned when the odds exceed its lead over the probability of OUT_OF_SCOPE.
    leads = (predictions.confidence - probabilities[:, labels.index(OUT_OF_SCOPE)])[correct]
    limit = np.quantile(np.log(leads) - weight * distances[correct], reject_rate, method="lower")
    return DistanceScore(weight, min(bias, float(limit) - ROUNDING_MARGIN))


def _logistic_regression(values: FloatArray, flags: NDArray[np.bool_]) -> tuple[float, float]:
    """Return the weight and the bias. A penalty keeps the weight finite when the classes do not overlap."""
    mean, std = float(values.mean()), max(float(values.std()), 1e-3)
    z_scores, targets = torch.from_numpy((values - mean) / std), torch.from_numpy(flags).float()
    parameters = torch.zeros(2, requires_grad=True)
    optimiser = torch.optim.LBFGS([parameters], max_iter=100, line_search_fn="strong_wolfe")

    def closure() -> torch.Tensor:
        optimiser.zero_grad()
        weight, bias = parameters
        data_loss = binary_cross_entropy_with_logits(weight * z_scores + bias, targets, reduction="sum")
        loss: torch.Tensor = data_loss + weight.square() / 2
        loss.backward()
        return loss

    optimiser.step(closure)
    weight, bias = parameters.tolist()
    return weight / std, bias - weight * mean / std
