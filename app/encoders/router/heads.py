"""Heads, which turn a network's outputs into a probability for each label."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import normalize
from transformers import PreTrainedConfig

from app.encoders.passes import Vectors
from app.encoders.router.turns import Context
from app.errors import LoadError

HIDDEN_UNITS = 64
FARTHEST_FEATURE = 5  # in standard deviations, so that one wild value cannot outvote all else


class LogitHead(NamedTuple):
    """For a network that gives a logit for each label."""

    labels: tuple[str, ...]
    exclusive: bool = True

    def probabilities(self, outputs: Vectors, features: Vectors) -> Vectors:
        logits = torch.from_numpy(outputs)
        return (
            logits.softmax(dim=1) if self.exclusive and len(self.labels) > 1 else logits.sigmoid()
        ).numpy()


def checkpoint_head(config: PreTrainedConfig) -> LogitHead:
    """Reads a checkpoint's logits as transformers' text-classification pipeline does."""
    if config.problem_type == "regression":
        raise LoadError("The checkpoint is a regression model, which gives scores and no labels.")
    labels = tuple(str(label) for _, label in sorted((config.id2label or {}).items()))
    return LogitHead(labels, exclusive=config.problem_type != "multi_label_classification")


class TrainedHead(nn.Module):
    """Logistic regression on whitened sentence vectors and standardised features.

    With any context, a hidden layer runs beside it: what "yes" means depends on the question, and no sum
    of a score for the turn and a score for the history can say so.
    """

    centre: torch.Tensor  # [rows, dim]
    whitening: torch.Tensor  # [rows, dim, dim]
    feature_mean: torch.Tensor
    feature_scale: torch.Tensor
    temperature: torch.Tensor

    def __init__(self, labels: tuple[str, ...], context: Context, dim: int) -> None:
        super().__init__()
        self.labels = labels
        self.context = context
        self.dim = dim
        features = len(context.default_features)
        self.register_buffer("centre", torch.zeros(context.rows, dim))
        self.register_buffer("whitening", torch.eye(dim).repeat(context.rows, 1, 1))
        self.register_buffer("feature_mean", torch.tensor(context.default_features))
        self.register_buffer("feature_scale", torch.ones(features))
        self.register_buffer("temperature", torch.tensor(1.0))

        width = context.rows * dim + features
        self.paths = nn.ModuleList([nn.Linear(width, len(labels))])
        if width > dim:
            layers = nn.Linear(width, HIDDEN_UNITS), nn.GELU(), nn.Linear(HIDDEN_UNITS, len(labels))
            self.paths.append(nn.Sequential(*layers))

    def unit_rows(self, vectors: torch.Tensor) -> torch.Tensor:
        return normalize(vectors.reshape(-1, self.context.rows, self.dim), dim=2)

    def inputs(self, vectors: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """The turn, the history and the features side by side, each about as long as a unit vector."""
        rows = torch.einsum("trd,rde->tre", self.unit_rows(vectors) - self.centre, self.whitening)
        scores = (features - self.feature_mean) / self.feature_scale
        scores = scores.clamp(-FARTHEST_FEATURE, FARTHEST_FEATURE) / features.shape[1] ** 0.5
        return torch.cat([normalize(rows, dim=2).flatten(1), scores], dim=1)

    def logits(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.stack([path(inputs) for path in self.paths]).sum(dim=0)

    def forward(self, vectors: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        return self.logits(self.inputs(vectors, features)) / self.temperature

    @torch.inference_mode()
    def probabilities(self, outputs: Vectors, features: Vectors) -> Vectors:
        logits: torch.Tensor = self(torch.from_numpy(outputs), torch.from_numpy(features))
        return logits.softmax(dim=1).numpy()
