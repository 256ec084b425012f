"""`Sampler.sample` for a whole batch on a GPU. Only the tokens are copied back, with one synchronization."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from app.engine.sampler import Sampler, TokenMask
from app.kernels.devices import upload

FLOAT32_MAX = torch.finfo(torch.float32).max
SEARCH_BLOCK = 512
SHORTLIST = 4096  # the likeliest tokens, which `top_p` sorts. Only a row that needs more is sorted whole.
NOT_FINITE, PAST_SHORTLIST = -1, -2  # in place of a token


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
    tokens = _tokens(logits, by_row, SHORTLIST)
    if flat := {row: by_row[row] for row, token in tokens.items() if token == PAST_SHORTLIST}:
        tokens |= _tokens(logits, flat, logits.shape[1])
    return {row: token for row, token in tokens.items() if token != NOT_FINITE}


def _tokens(logits: Tensor, by_row: Mapping[int, SamplingInput], shortlist: int) -> dict[int, int]:
    device, width, inputs = logits.device, logits.shape[1], list(by_row.values())
    scores = _rows(logits, list(by_row)).to(torch.float32, copy=True)
    if any((each.vocab_size or width) < width for each in inputs):
        sizes = upload([[each.vocab_size or width] for each in inputs], torch.long, device)
        scores.masked_fill_(torch.arange(width, device=device) >= sizes, -torch.inf)
    finite = scores.amax(1).isfinite()
    _apply_penalties(scores, inputs)
    _apply_masks(scores, inputs)

    best, tokens = scores.max(1)
    if non_greedy := [index for index, each in enumerate(inputs) if each.sampler.params.temperature]:
        shifted = _rows(scores.sub_(best[:, None]), non_greedy)
        drawn = _sample(shifted, [inputs[index] for index in non_greedy], shortlist)
        tokens[upload(non_greedy, torch.long, device)] = drawn
    sampled = tokens.masked_fill(~(finite & best.isfinite()), NOT_FINITE).tolist()
    return dict(zip(by_row, sampled, strict=True))


def _rows(matrix: Tensor, rows: list[int]) -> Tensor:
    return matrix if rows == list(range(len(matrix))) else matrix[upload(rows, torch.long, matrix.device)]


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


def _sample(scores: Tensor, inputs: list[SamplingInput], shortlist: int) -> Tensor:
    """Apply the temperature, top-k, top-p and min-p, and sample. Each row's highest score must be 0."""
    width, params = scores.shape[1], [each.sampler.params for each in inputs]
    top_ks = [each.top_k if 0 < each.top_k < width else width for each in params]
    columns: list[list[float]] = [
        [max(each.temperature, 1e-30) for each in params],
        list(top_ks),
        [each.top_p for each in params],
        [max(each.min_p, 1e-30) for each in params],
        [each.sampler.uniform(len(each.tokens)) for each in inputs],
    ]
    temperature, top_k, top_p, threshold, uniform = upload(columns, torch.float64, scores.device)[..., None]
    probs = (scores / temperature.float()).exp_()  # the largest is 1
    is_past, has_top_p = None, any(each.top_p < 1 for each in params)
    limits = [
        k if k < width else shortlist * (each.top_p < 1) for k, each in zip(top_ks, params, strict=True)
    ]
    if count := min(max(limits), width):
        best = (scores.topk(count) if count < width else scores.sort(descending=True)).values
        kth_score = best.gather(1, top_k.long().clamp(max=count) - 1).masked_fill_(top_k == width, -torch.inf)
        probs.masked_fill_(scores < kth_score, 0)
        if has_top_p:  # under `top_k`, any token that `best` lacks is tied with its last
            best_probs = (best / temperature.float()).exp_().masked_fill_(best < kth_score, 0)
            mass = top_p * probs.sum(1, keepdim=True)
            last = _search(best_probs, lambda _: mass, right=False)
            threshold = torch.where(top_p < 1, threshold.maximum(best_probs.gather(1, last)), threshold)
            if count < width:
                is_past = (top_p < 1) & (top_k == width) & (best_probs.sum(1, keepdim=True) < mass)
    probs.masked_fill_(probs < threshold.float(), 0)
    tokens = _search(probs, lambda total: uniform * total, right=True)
    return (tokens if is_past is None else tokens.masked_fill_(is_past, PAST_SHORTLIST))[:, 0]


def _search(probs: Tensor, target: Callable[[Tensor], Tensor], right: bool) -> Tensor:
    """Return the index at which each row's cumulative sum reaches the `target` for its total.

    A cumulative sum of a whole row is slow on a GPU, so this first finds a block, and then a token in it.
    """
    rows, width = probs.shape
    blocks = F.pad(probs, (0, -width % SEARCH_BLOCK)).view(rows, -1, SEARCH_BLOCK)
    bounds = F.pad(blocks.sum(2).cumsum(1, dtype=torch.float64), (1, 0))
    wanted = target(bounds[:, -1:])
    block = (torch.searchsorted(bounds, wanted, right=right) - 1).clamp_(0, blocks.shape[1] - 1)
    cdf = blocks.take_along_dim(block[..., None], 1)[:, 0].cumsum(1, dtype=torch.float64)
    # The two sums may round differently, which must not lead past the block's last possible token.
    remainder = (wanted - bounds.gather(1, block)).minimum(cdf[:, -1:] * (1 - 1e-15))
    return (block * SEARCH_BLOCK + torch.searchsorted(cdf, remainder, right=right)).clamp_(max=width - 1)
