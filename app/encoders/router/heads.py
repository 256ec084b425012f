"""Classification heads, which turn a runner's outputs into a probability for each label."""

from typing import NamedTuple, Self

import torch
from torch import nn
from torch.nn.functional import normalize
from transformers import PreTrainedConfig

from app.encoders.micro_batches import FloatArray
from app.encoders.router.inputs import RouterInputSpec
from app.errors import LoadError

HIDDEN_SIZE = 64
MAX_Z_SCORE = 5  # features are clamped to this, so that one outlier cannot outweigh every other input


class LogitHead(NamedTuple):
    """The head for a model that already returns a logit for each label."""

    labels: tuple[str, ...]
    multi_label: bool = False

    @classmethod
    def from_config(cls, config: PreTrainedConfig) -> Self:
        """Return the head that reads logits as transformers' text-classification pipeline does."""
        if config.problem_type == "regression":
            raise LoadError("The checkpoint is a regression model, which gives scores and no labels.")
        labels = tuple(str(label) for _, label in sorted((config.id2label or {}).items()))
        return cls(labels, multi_label=config.problem_type == "multi_label_classification")

    def probabilities(self, outputs: FloatArray, features: FloatArray) -> FloatArray:
        logits, exclusive = torch.from_numpy(outputs), not self.multi_label and len(self.labels) > 1
        return (logits.softmax(dim=1) if exclusive else logits.sigmoid()).numpy()


class TrainedHead(nn.Module):
    """A logistic regression on whitened sentence embeddings and standardised features.

    With a history or features, an MLP's logits are added to it. What "yes" means depends on the question,
    and no sum of a score for the text and a score for the history can express that.

    The names of its buffers and submodules are the keys in a trained router's `head.safetensors`.
    """

    centre: torch.Tensor  # [num_sequences, dim]
    whitening: torch.Tensor  # [num_sequences, dim, dim]
    feature_mean: torch.Tensor
    feature_scale: torch.Tensor
    temperature: torch.Tensor

    def __init__(self, labels: tuple[str, ...], spec: RouterInputSpec, dim: int) -> None:
        super().__init__()
        self.labels = labels
        self.spec = spec
        self.dim = dim
        num_features = len(spec.default_features)
        self.register_buffer("centre", torch.zeros(spec.num_sequences, dim))
        self.register_buffer("whitening", torch.eye(dim).repeat(spec.num_sequences, 1, 1))
        self.register_buffer("feature_mean", torch.tensor(spec.default_features))
        self.register_buffer("feature_scale", torch.ones(num_features))
        self.register_buffer("temperature", torch.tensor(1.0))

        input_size = spec.num_sequences * dim + num_features
        self.paths = nn.ModuleList([nn.Linear(input_size, len(labels))])
        if input_size > dim:
            layers = nn.Linear(input_size, HIDDEN_SIZE), nn.GELU(), nn.Linear(HIDDEN_SIZE, len(labels))
            self.paths.append(nn.Sequential(*layers))

    def unit_vectors(self, embeddings: torch.Tensor) -> torch.Tensor:
        """Return the L2-normalised embeddings as [batch_size, num_sequences, dim]."""
        return normalize(embeddings.reshape(-1, self.spec.num_sequences, self.dim), dim=2)

    def preprocess(self, embeddings: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """Concatenate the text, the history and the features, each scaled to a norm of about 1."""
        whitened = torch.einsum("bsd,sde->bse", self.unit_vectors(embeddings) - self.centre, self.whitening)
        z_scores = (features - self.feature_mean) / self.feature_scale
        z_scores = z_scores.clamp(-MAX_Z_SCORE, MAX_Z_SCORE) / features.shape[1] ** 0.5
        return torch.cat([normalize(whitened, dim=2).flatten(1), z_scores], dim=1)

    def logits(self, preprocessed: torch.Tensor) -> torch.Tensor:
        return torch.stack([path(preprocessed) for path in self.paths]).sum(dim=0)

    def forward(self, embeddings: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        return self.logits(self.preprocess(embeddings, features)) / self.temperature

    @torch.inference_mode()
    def probabilities(self, outputs: FloatArray, features: FloatArray) -> FloatArray:
        logits: torch.Tensor = self(torch.from_numpy(outputs), torch.from_numpy(features))
        return logits.softmax(dim=1).numpy()
