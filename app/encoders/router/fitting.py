"""Fits a classification head on a frozen encoder's embeddings."""

import torch
from torch.nn.functional import cross_entropy

from app.encoders.router.dataset import RouterDataset
from app.encoders.router.heads import TrainedHead

# This is scikit-learn's C. Unit vectors have small components, so at the usual 1 no label is ever confident.
INVERSE_PENALTY = 20
MAX_ITERATIONS = 100


def fit_head(data: RouterDataset, embeddings: torch.Tensor) -> TrainedHead:
    """Return a fitted head. The fit is deterministic, so that every replica gets the same head."""
    head, features = TrainedHead(data.labels, data.tokenizer.spec, embeddings.shape[2]), data.features
    vectors = head.unit_vectors(embeddings)
    head.centre = vectors.mean(dim=0)
    head.whitening = torch.stack([_whitening(column, data.targets) for column in vectors.unbind(dim=1)])
    std = (features.double() - head.feature_mean).square().mean(dim=0).sqrt().float()
    head.feature_scale = std.where(std > 0, torch.inf)  # so that a constant feature is ignored
    _initialise(head)
    _minimise_loss(head, head.preprocess(embeddings, features), data)
    return head


def _whitening(vectors: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return a within-class whitening matrix, which shrinks differences such as wording.

    Few examples give a poor covariance estimate, so it is mixed with the identity and weighs at most half.
    """
    count, dim = vectors.shape
    sums = torch.zeros(int(targets.max()) + 1, dim).index_add(0, targets, vectors)
    residuals = (vectors - sums[targets] / targets.bincount()[targets, None]).double()
    variances, directions = torch.linalg.eigh(residuals.T @ residuals / count)
    weight = count / (count + dim) / 2
    scales = (weight * variances / variances.mean().clamp(min=1e-9) + 1 - weight).rsqrt()
    whitening: torch.Tensor = directions * scales @ directions.T
    return whitening.float()


def _initialise(head: TrainedHead) -> None:
    generator = torch.Generator().manual_seed(0)
    for weight in head.paths[0].parameters():
        torch.nn.init.zeros_(weight)
    for weight in head.paths[1:].parameters():
        torch.nn.init.normal_(weight, std=0.1, generator=generator)


def _minimise_loss(head: TrainedHead, inputs: torch.Tensor, data: RouterDataset) -> None:
    optimiser = torch.optim.LBFGS(
        head.parameters(),
        max_iter=MAX_ITERATIONS,
        tolerance_change=1e-6,
        history_size=10,
        line_search_fn="strong_wolfe",
    )
    sample_weights = data.sample_weights
    matrices = [weight for weight in head.parameters() if weight.ndim == 2]

    def closure() -> torch.Tensor:
        optimiser.zero_grad()
        data_loss = cross_entropy(head.logits(inputs), data.targets, reduction="none") @ sample_weights
        penalty = sum(matrix.square().sum() for matrix in matrices) / (2 * INVERSE_PENALTY)
        loss = (data_loss + penalty) / len(inputs)
        loss.backward()
        return loss

    optimiser.step(closure)
