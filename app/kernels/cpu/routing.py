"""The kernels before and after a mixture's experts: choosing them, and summing their outputs."""

import math

import numpy as np

from app.kernels.cpu.jit import Floats, Ints, kernel, subroutine, use_widest_vectors
from app.kernels.cpu.thread_pool import parallel

_EXCLUDED = np.float32(-np.inf)


@subroutine
def _take_best(ranking: Floats) -> int:
    """Return the index of the highest value, and exclude it. Among NaNs it still returns a new index."""
    best = 0
    for index in range(1, len(ranking)):
        if ranking[index] > ranking[best] or ranking[best] == _EXCLUDED:
            best = index
    ranking[best] = _EXCLUDED
    return best


@kernel
def _exclude_groups(ranking: Floats, num_groups: int, top_groups: int) -> None:
    groups = ranking.reshape(num_groups, -1)
    totals = np.empty(num_groups, np.float32)
    for index in range(num_groups):
        remaining = groups[index].copy()
        totals[index] = groups[index, _take_best(remaining)] + groups[index, _take_best(remaining)]
    for _ in range(top_groups):
        _take_best(totals)
    for index in range(num_groups):
        if totals[index] != _EXCLUDED:
            groups[index].fill(_EXCLUDED)


@kernel
def select_experts(
    logits: Floats,
    bias: Floats,
    top_k: int,
    sigmoid: bool,
    normalize: bool,
    eps: float,
    scale: float,
    num_groups: int,
    top_groups: int,
) -> tuple[Ints, Floats]:
    """See `Kernels.select_experts`. The arguments after `bias` are the fields of a `RoutingSpec`."""
    ids, weights = np.empty((len(logits), top_k), np.int64), np.empty((len(logits), top_k), np.float32)
    scores, ranking = np.empty(len(bias), np.float32), np.empty(len(bias), np.float32)
    for row in range(len(logits)):
        largest, total = logits[row, 0], 0.0
        for logit in logits[row]:
            largest = max(largest, logit)
        for expert, logit in enumerate(logits[row]):
            scores[expert] = 1 / (1 + math.exp(-logit)) if sigmoid else math.exp(logit - largest)
            total += scores[expert]
        for expert in range(len(scores)):
            scores[expert] /= 1 if sigmoid else total
            ranking[expert] = scores[expert] + bias[expert]
        if top_groups < num_groups:
            _exclude_groups(ranking, num_groups, top_groups)
        total = eps
        for place in range(top_k):
            ids[row, place] = _take_best(ranking)
            total += scores[ids[row, place]]
        for place in range(top_k):
            weights[row, place] = scores[ids[row, place]] * scale / (total if normalize else 1)
    return ids, weights


@parallel
def _add_weighted(row: int, y: Floats, weights: Floats, out: Floats) -> None:
    use_widest_vectors()
    total = out[row]
    for place, weight in enumerate(weights[row]):
        output = y[row * weights.shape[1] + place]
        for index in range(len(total)):
            total[index] += weight * output[index]


@kernel
def add_weighted(thread_pool: Ints, y: Floats, weights: Floats, out: Floats) -> None:
    _add_weighted(thread_pool, len(out), (y, weights, out))
