"""A fitted head as it is served, in NumPy. It turns embeddings into a probability for each label."""

import math
from typing import NamedTuple

import numpy as np

from app.encoders.logits import sigmoid, softmax
from app.encoders.micro_batches import FloatArray, normalize

MAX_Z_SCORE = 5  # features are clamped to this, so that one outlier cannot outweigh every other input
OUT_OF_SCOPE = ""  # the label of "none of these"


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
        probabilities = softmax(logits / state["temperature"])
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
    shares = sigmoid(log_odds)
    mixed = probabilities * (1 - shares[:, None])
    mixed[:, labels.index(OUT_OF_SCOPE)] += shares
    return np.asarray(mixed)


def _gelu(x: FloatArray) -> FloatArray:
    return np.asarray(x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2, np.float32)
