"""The classification head that is trained on a router's examples."""

import torch
from torch import nn
from torch.nn.functional import normalize

from app.encoders.router.inputs import RouterInputSpec
from app.encoders.router.served_heads import MAX_Z_SCORE, FittedHead

HIDDEN_SIZE = 64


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
    centroids: torch.Tensor | None  # [in-scope labels, dim], if the head has a distance score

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
        self.register_buffer("centroids", None)

        input_size = spec.num_sequences * dim + num_features
        self.paths = nn.ModuleList([nn.Linear(input_size, len(labels))])
        if input_size > dim:
            layers = nn.Linear(input_size, HIDDEN_SIZE), nn.GELU(), nn.Linear(HIDDEN_SIZE, len(labels))
            self.paths.append(nn.Sequential(*layers))

    def add_distance_score(self, centroids: torch.Tensor, weight: float, bias: float) -> None:
        """Make the served head treat a text that is far from every centroid as out of scope.

        The log-odds of that are `weight * distance + bias`. The logits of `forward` do not include them.
        """
        self.centroids = centroids
        self.register_buffer("distance_weight", torch.tensor(weight))
        self.register_buffer("distance_bias", torch.tensor(bias))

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

    def for_serving(self) -> FittedHead:
        return FittedHead(self.labels, {name: value.numpy() for name, value in self.state_dict().items()})
