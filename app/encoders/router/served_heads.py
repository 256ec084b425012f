"""The heads as they are served, in NumPy. Each turns a runner's outputs into a probability for each label."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from app.encoders.micro_batches import FloatArray, normalize
from app.errors import LoadError

MAX_Z_SCORE = 5  # features are clamped to this, so that one outlier cannot outweigh every other input
OUT_OF_SCOPE = ""  # the label of "none of these"


class LogitHead(NamedTuple):
    """The head for a model that already returns a logit for each label."""

    labels: tuple[str, ...]
    multi_label: bool = False

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Return the head that reads logits as transformers' text-classification pipeline does."""
        if config.problem_type == "regression":
            raise LoadError("The checkpoint is a regression model, which gives scores and no labels.")
        labels = tuple(str(label) for _, label in sorted((config.id2label or {}).items()))
        return cls(labels, multi_label=config.problem_type == "multi_label_classification")

    def probabilities(self, outputs: FloatArray, features: FloatArray) -> FloatArray:
        if self.multi_label or len(self.labels) == 1:
            return _sigmoid(outputs)
        return _softmax(outputs)


class FittedHead(NamedTuple):
    """The forward pass of a `TrainedHead`, on its state dict."""

    labels: tuple[str, ...]
    state: dict[str, FloatArray]

    def probabilities(self, outputs: FloatArray, features: FloatArray) -> FloatArray:
        state = self.state
        vectors = normalize(outputs.reshape(-1, *state["centre"].shape))
        centred = vectors - state["centre"]
        whitened = normalize((centred[:, :, None] @ state["whitening"])[:, :, 0])
        with np.errstate(over="ignore"):
            z_scores = (features - state["feature_mean"]) / state["feature_scale"]
        z_scores = z_scores.clip(-MAX_Z_SCORE, MAX_Z_SCORE) / features.shape[1] ** 0.5
        inputs = np.concatenate([whitened.reshape(len(features), -1), z_scores], axis=1)
        logits = self._linear("paths.0", inputs)
        if "paths.1.0.weight" in state:
            logits += self._linear("paths.1.2", _gelu(self._linear("paths.1.0", inputs)))
        probabilities = _softmax(logits / state["temperature"])
        if "centroids" not in state:
            return probabilities
        distances = centroid_distances(vectors[:, 0], state["centroids"])
        log_odds = state["distance_weight"] * distances + state["distance_bias"]
        return mix_out_of_scope(probabilities, log_odds, self.labels)

    def _linear(self, name: str, inputs: FloatArray) -> FloatArray:
        return inputs @ self.state[f"{name}.weight"].T + self.state[f"{name}.bias"]


def centroid_distances(vectors: FloatArray, centroids: FloatArray) -> FloatArray:
    """Return the cosine distance from each unit vector to the nearest of the unit centroids."""
    return np.asarray(1 - (vectors @ centroids.T).max(axis=1))


def mix_out_of_scope(probabilities: FloatArray, log_odds: FloatArray, labels: tuple[str, ...]) -> FloatArray:
    """Move a share of each row's probability to OUT_OF_SCOPE. The share is the sigmoid of its log-odds."""
    shares = _sigmoid(log_odds)
    mixed = probabilities * (1 - shares[:, None])
    mixed[:, labels.index(OUT_OF_SCOPE)] += shares
    return np.asarray(mixed)


def _sigmoid(x: FloatArray) -> FloatArray:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _gelu(x: FloatArray) -> FloatArray:
    return np.asarray(x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2, np.float32)


def _softmax(logits: FloatArray) -> FloatArray:
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))
