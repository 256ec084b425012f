"""Fitting a head on a frozen encoder's vectors."""

import torch
from torch.nn.functional import cross_entropy

from app.encoders.router.heads import TrainedHead
from app.encoders.training.dataset import Dataset

# Unit vectors have small components. With the customary penalty of 1, no label would ever be confident.
INVERSE_PENALTY = 20
MOST_STEPS = 100


def fit_head(data: Dataset, vectors: torch.Tensor) -> TrainedHead:
    """Its start is fixed and it takes no random step, so that replicas get the same head."""
    head, features = TrainedHead(data.labels, data.tokenizer.context, vectors.shape[2]), data.features
    rows = head.unit_rows(vectors)
    head.centre = rows.mean(dim=0)
    head.whitening = torch.stack([_whitening(row, data.targets) for row in rows.unbind(dim=1)])
    spread = (features.double() - head.feature_mean).square().mean(dim=0).sqrt().float()
    head.feature_scale = spread.where(spread > 0, torch.inf)  # a feature that never varied says nothing
    _initialise(head)
    _minimise(head, head.inputs(vectors, features), data)
    return head


def _whitening(vectors: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Shrinks the directions in which one label's examples differ, such as wording.

    Few rows give a poor estimate of those, so it is mixed with the identity, and never trusted beyond half.
    """
    count, dim = vectors.shape
    sums = torch.zeros(int(targets.max()) + 1, dim).index_add(0, targets, vectors)
    residuals = (vectors - sums[targets] / targets.bincount()[targets, None]).double()
    variances, directions = torch.linalg.eigh(residuals.T @ residuals / count)
    trust = count / (count + dim) / 2
    scales = (trust * variances / variances.mean().clamp(min=1e-9) + 1 - trust).rsqrt()
    whitening: torch.Tensor = directions * scales @ directions.T
    return whitening.float()


def _initialise(head: TrainedHead) -> None:
    random = torch.Generator().manual_seed(0)
    for weight in head.paths[0].parameters():
        torch.nn.init.zeros_(weight)
    for weight in head.paths[1:].parameters():
        torch.nn.init.normal_(weight, std=0.1, generator=random)


def _minimise(head: TrainedHead, inputs: torch.Tensor, data: Dataset) -> None:
    optimiser = torch.optim.LBFGS(
        head.parameters(),
        max_iter=MOST_STEPS,
        tolerance_change=1e-6,
        history_size=10,
        line_search_fn="strong_wolfe",
    )
    weights, matrices = data.weights, [weight for weight in head.parameters() if weight.ndim == 2]

    def objective() -> torch.Tensor:
        optimiser.zero_grad()
        errors = cross_entropy(head.logits(inputs), data.targets, reduction="none") @ weights
        penalty = sum(matrix.square().sum() for matrix in matrices) / (2 * INVERSE_PENALTY)
        loss = (errors + penalty) / len(inputs)
        loss.backward()
        return loss

    optimiser.step(objective)
