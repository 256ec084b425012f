"""`Sampler.sample` for a whole batch on a GPU. Only the tokens are copied back, with one synchronization."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from app.devices import upload
from app.engine.sampler import Sampler, TokenMask

FLOAT32_MAX = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class SamplingInput:
    """All that is needed, besides the logits, to sample one row of a batch."""

    sampler: Sampler
    tokens: list[int]  # so far
    vocab_size: int | None
    mask: TokenMask | None = None


def sample_on_device(logits: Tensor, by_row: Mapping[int, SamplingInput]) -> dict[int, int]:
    """Return a token for each row. A row that is not finite is left out, for the host sampler to report."""
    if not by_row:
        return {}
    device, width, inputs = logits.device, logits.shape[1], list(by_row.values())
    scores = logits[upload(list(by_row), torch.long, device)].float()
    if any((each.vocab_size or width) < width for each in inputs):
        sizes = upload([[each.vocab_size or width] for each in inputs], torch.long, device)
        scores.masked_fill_(torch.arange(width, device=device) >= sizes, -torch.inf)
    finite = scores.amax(1).isfinite()
    _apply_penalties(scores, inputs)
    _apply_masks(scores, inputs)

    best, tokens = scores.max(1)
    if non_greedy := [index for index, each in enumerate(inputs) if each.sampler.params.temperature]:
        rows = upload(non_greedy, torch.long, device)
        tokens[rows] = _sample(scores[rows] - best[rows, None], [inputs[index] for index in non_greedy])
    sampled = tokens.masked_fill(~(finite & best.isfinite()), -1).tolist()
    return {row: token for row, token in zip(by_row, sampled, strict=True) if token >= 0}


def _apply_penalties(scores: Tensor, inputs: list[SamplingInput]) -> None:
    by_row = {row: found for row, each in enumerate(inputs) if (found := each.sampler.penalties(each.tokens))}
    if not by_row:
        return
    offsets = np.concatenate([row * scores.shape[1] + each.tokens for row, each in by_row.items()])
    terms = np.concatenate([each.terms for each in by_row.values()], axis=1)
    flat, index = scores.view(-1), upload(offsets, torch.long, scores.device)
    bias, repetition, penalty = upload(terms, torch.float64, scores.device)
    biased = flat[index] + bias
    penalized = torch.where(biased > 0, biased / repetition, biased * repetition) - penalty
    flat[index] = penalized.clamp(-FLOAT32_MAX, FLOAT32_MAX).float()


def _apply_masks(scores: Tensor, inputs: list[SamplingInput]) -> None:
    if masks := {row: each.mask for row, each in enumerate(inputs) if each.mask is not None}:
        allowed = np.stack([np.pad(mask, (0, scores.shape[1] - len(mask))) for mask in masks.values()])
        rows = upload(list(masks), torch.long, scores.device)
        scores[rows] = scores[rows].masked_fill(~upload(allowed, torch.bool, scores.device), -torch.inf)


def _sample(scores: Tensor, inputs: list[SamplingInput]) -> Tensor:
    """Apply the temperature, top-k, top-p and min-p, and sample. Each row's highest score must be 0."""
    width, params = scores.shape[1], [each.sampler.params for each in inputs]
    columns: list[list[float]] = [
        [max(each.temperature, 1e-30) for each in params],
        [each.top_k if 0 < each.top_k < width else width for each in params],
        [each.top_p for each in params],
        [max(each.min_p, 1e-30) for each in params],
        [each.sampler.uniform(len(each.tokens)) for each in inputs],
    ]
    temperature, top_k, top_p, threshold, uniform = upload(columns, torch.float64, scores.device)[..., None]
    probs = (scores / temperature.float()).exp()  # the largest is 1
    if any(0 < each.top_k < width or each.top_p < 1 for each in params):
        sorted_scores = scores.sort(descending=True).values
        kth_score = sorted_scores.gather(1, top_k.long() - 1)
        probs.masked_fill_(scores < kth_score, 0)
        sorted_probs = (sorted_scores / temperature.float()).exp().masked_fill_(sorted_scores < kth_score, 0)
        top_p_threshold = sorted_probs.gather(1, _inverse_cdf(sorted_probs, top_p, right=False))
        threshold = torch.where(top_p < 1, threshold.maximum(top_p_threshold), threshold)
    return _inverse_cdf(probs.masked_fill_(probs < threshold.float(), 0), uniform, right=True)[:, 0]


def _inverse_cdf(probs: Tensor, fraction: Tensor, right: bool) -> Tensor:
    """Return the index at which each row's cumulative sum reaches that fraction of its total."""
    cdf = probs.cumsum(1, dtype=torch.float64)
    return torch.searchsorted(cdf, fraction * cdf[:, -1:], right=right).clamp(max=probs.shape[1] - 1)
