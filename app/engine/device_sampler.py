"""What `Sampler.choose` does, for a whole step on the device. Only the tokens come back, in one wait."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from app.devices import upload
from app.engine.sampler import Mask, Sampler

LARGEST = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Draw:
    sampler: Sampler
    tokens: list[int]  # so far
    vocab_size: int | None
    allowed: Mask | None = None


def draw_tokens(logits: Tensor, draws: Mapping[int, Draw]) -> dict[int, int]:
    """By row. One whose logits are not finite is left out, for its sampler to say so."""
    if not draws:
        return {}
    device, width, wanted = logits.device, logits.shape[1], list(draws.values())
    scores = logits[upload(list(draws), torch.long, device)].float()
    if any((draw.vocab_size or width) < width for draw in wanted):
        sizes = upload([[draw.vocab_size or width] for draw in wanted], torch.long, device)
        scores.masked_fill_(torch.arange(width, device=device) >= sizes, -torch.inf)
    finite = scores.amax(1).isfinite()
    _adjust(scores, wanted)
    _mask(scores, wanted)

    best, tokens = scores.max(1)
    if sampled := [index for index, draw in enumerate(wanted) if draw.sampler.settings.temperature]:
        rows = upload(sampled, torch.long, device)
        tokens[rows] = _sample(scores[rows] - best[rows, None], [wanted[index] for index in sampled])
    chosen = tokens.masked_fill(~(finite & best.isfinite()), -1).tolist()
    return {row: token for row, token in zip(draws, chosen, strict=True) if token >= 0}


def _adjust(scores: Tensor, draws: Sequence[Draw]) -> None:
    found = {row: each for row, draw in enumerate(draws) if (each := draw.sampler.adjustment(draw.tokens))}
    if not found:
        return
    places = np.concatenate([row * scores.shape[1] + each.tokens for row, each in found.items()])
    terms = np.concatenate([each.terms for each in found.values()], axis=1)
    flat, index = scores.view(-1), upload(places, torch.long, scores.device)
    bias, repetition, penalty = upload(terms, torch.float64, scores.device)
    biased = flat[index] + bias
    adjusted = torch.where(biased > 0, biased / repetition, biased * repetition) - penalty
    flat[index] = adjusted.clamp(-LARGEST, LARGEST).float()


def _mask(scores: Tensor, draws: Sequence[Draw]) -> None:
    masks = {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None}
    if masks:
        allowed = np.stack([np.pad(mask, (0, scores.shape[1] - len(mask))) for mask in masks.values()])
        rows = upload(list(masks), torch.long, scores.device)
        scores[rows] = scores[rows].masked_fill(~upload(allowed, torch.bool, scores.device), -torch.inf)


def _sample(scores: Tensor, draws: Sequence[Draw]) -> Tensor:
    """From scores whose best is 0."""
    width, asked = scores.shape[1], [draw.sampler.settings for draw in draws]
    columns: list[list[float]] = [
        [max(each.temperature, 1e-30) for each in asked],
        [each.top_k if 0 < each.top_k < width else width for each in asked],
        [each.top_p for each in asked],
        [max(each.min_p, 1e-30) for each in asked],
        [draw.sampler.uniform(len(draw.tokens)) for draw in draws],
    ]
    temperature, top_k, top_p, floor, uniform = upload(columns, torch.float64, scores.device)[..., None]
    weights = (scores / temperature.float()).exp()
    if any(0 < each.top_k < width or each.top_p < 1 for each in asked):
        ranked = scores.sort(descending=True).values
        least = ranked.gather(1, top_k.long() - 1)
        weights.masked_fill_(scores < least, 0)
        heaviest = (ranked / temperature.float()).exp().masked_fill_(ranked < least, 0)
        nucleus = heaviest.gather(1, _reaching(heaviest, top_p, right=False))
        floor = torch.where(top_p < 1, floor.maximum(nucleus), floor)
    return _reaching(weights.masked_fill_(weights < floor.float(), 0), uniform, right=True)[:, 0]


def _reaching(weights: Tensor, share: Tensor, right: bool) -> Tensor:
    """Where each row's running total reaches that share of its sum."""
    totals = weights.cumsum(1, dtype=torch.float64)
    return torch.searchsorted(totals, share * totals[:, -1:], right=right).clamp(max=weights.shape[1] - 1)
