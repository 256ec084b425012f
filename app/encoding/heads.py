"""Heads, which turn an encoder's vectors into a probability for each label."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from transformers import PreTrainedConfig

from app.encoding.passes import Vectors
from app.encoding.sentence_encoder import unit
from app.errors import LoadError

# Unit vectors have small components. With scikit-learn's default of 1, no label would ever be confident.
INVERSE_PENALTY = 20


class Head(NamedTuple):
    labels: tuple[str, ...]
    probabilities: Callable[[Vectors], Vectors]


def checkpoint_head(config: PreTrainedConfig) -> Head:
    """Reads a checkpoint's logits as transformers' text-classification pipeline does."""
    if config.problem_type == "regression":
        raise LoadError("The checkpoint is a regression model, which gives scores and no labels.")
    labels = tuple(str(label) for _, label in sorted((config.id2label or {}).items()))
    if config.problem_type == "multi_label_classification" or len(labels) == 1:
        return Head(labels, lambda logits: torch.from_numpy(logits).sigmoid().numpy())
    return Head(labels, lambda logits: torch.from_numpy(logits).softmax(dim=1).numpy())


def fit_head(vectors: Vectors, labels: list[str]) -> Head:
    """Logistic regression has one optimum and takes no random step to it, so all replicas get the same."""
    model = LogisticRegression(C=INVERSE_PENALTY, class_weight="balanced", tol=1e-6, max_iter=2000)
    model.fit(unit(vectors).astype(float), labels)
    weights, offsets = model.coef_.T, model.intercept_
    if len(offsets) == 1:  # of two labels, the first has a logit of 0
        weights, offsets = np.pad(weights, [(0, 0), (1, 0)]), np.pad(offsets, (1, 0))

    def probabilities(new: Vectors) -> Vectors:
        """As `predict_proba`, which would spend a millisecond checking its input."""
        logits = unit(new) @ weights + offsets
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True), np.float32)

    return Head(tuple(model.classes_.tolist()), probabilities)
