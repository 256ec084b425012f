"""From logits to a token."""

import secrets

import numpy as np
from numpy.typing import NDArray

from app.errors import ModelFault
from app.messages import Sampling

Row = NDArray[np.float32]  # one position's logits
Mask = NDArray[np.bool_]  # over the vocabulary


def check_finite(logits: Row) -> None:
    if not np.isfinite(logits.max()):
        raise ModelFault("The model gave logits that are not finite. Its weights are damaged or overflow.")


class Sampler:
    """Its choice depends only on the logits, the tokens so far and the seed, never on the batch or on how
    often it has been called. A sequence can therefore be dropped and resumed."""

    def __init__(self, settings: Sampling, prompt_length: int) -> None:
        self._settings = settings
        self._prompt_length = prompt_length
        self._seed = secrets.randbits(64) if settings.seed is None else settings.seed % 2**64
        self._biased = np.array(list(settings.logit_bias), int)
        self._biases = np.array(list(settings.logit_bias.values()), np.float32)

    def choose(self, logits: Row, tokens: list[int], allowed: Mask | None = None) -> int:
        check_finite(logits)
        if len(self._biased):
            logits = logits.copy()
            logits[self._biased] += self._biases
        scores = self._penalised(logits, tokens)
        if allowed is None:
            return self._draw(scores, len(tokens))
        candidates = np.flatnonzero(allowed)
        return int(candidates[self._draw(scores[candidates], len(tokens))])

    def _draw(self, scores: NDArray[np.floating], position: int) -> int:
        if self._settings.temperature == 0:
            return int(scores.argmax())
        candidates, weights = self._distribution(scores)
        totals = weights.cumsum(dtype=np.float64)
        draw = np.random.default_rng([self._seed, position]).random()
        return int(candidates[totals.searchsorted(draw * totals[-1], side="right")])

    def _penalised(self, logits: NDArray[np.floating], tokens: list[int]) -> NDArray[np.floating]:
        settings = self._settings
        if (settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty) == (1, 0, 0):
            return logits
        scores = logits.astype(np.float64)
        seen = np.unique(tokens)  # as in transformers, repetition counts the prompt too
        with np.errstate(over="ignore"):
            scores[seen] *= np.where(
                scores[seen] > 0, 1 / np.float64(settings.repetition_penalty), settings.repetition_penalty
            )
        generated, counts = np.unique(np.array(tokens[self._prompt_length :], int), return_counts=True)
        scores[generated] -= settings.presence_penalty + settings.frequency_penalty * counts
        return scores.clip(-1e300, 1e300)

    def _distribution(self, scores: NDArray[np.floating]) -> tuple[NDArray[np.intp], NDArray[np.floating]]:
        """The tokens that pass top-k, top-p and min-p, in that order, and their weights, at most 1."""
        settings = self._settings
        with np.errstate(over="ignore"):
            weights = np.exp((scores - scores.max()) / max(settings.temperature, 1e-30))
        floor = max(settings.min_p, 1e-30)
        if 0 < settings.top_k < len(scores):
            weights[scores < np.partition(scores, -settings.top_k)[-settings.top_k]] = 0
        if settings.top_p < 1:
            floor = max(floor, _nucleus_floor(weights, settings.top_p))
        candidates = np.flatnonzero(weights >= floor)
        return candidates, weights[candidates]


def _nucleus_floor(weights: NDArray[np.floating], top_p: float) -> float:
    """The least weight among the heaviest that make up `top_p`. Only a short list of them is sorted."""
    wanted = top_p * weights.sum(dtype=np.float64)
    for cutoff in (1e-2, 1e-4, 1e-6, 0):
        heaviest = np.sort(weights[weights > cutoff])[::-1]
        last = heaviest.cumsum(dtype=np.float64).searchsorted(wanted)
        if last < len(heaviest):
            return float(heaviest[last])
    return 0
