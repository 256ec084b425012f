"""From logits to a token."""

import secrets
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from app.errors import ModelFault
from app.messages import Sampling

Row = NDArray[np.float32]  # one position's logits
Mask = NDArray[np.bool_]  # over the vocabulary


def check_finite(logits: Row) -> None:
    if not np.isfinite(logits.max()):
        raise ModelFault("The model gave logits that are not finite. Its weights are damaged or overflow.")


class Adjustment(NamedTuple):
    """A token's logit gets its bias, is moved down by its repetition factor, and loses its penalty."""

    tokens: NDArray[np.int64]  # ascending
    terms: NDArray[np.float64]  # [3, tokens]: bias, repetition, penalty


class Sampler:
    """Its choice depends only on the logits, the tokens so far and the seed, never on the batch or on how
    often it has been called. A sequence can therefore be dropped and resumed."""

    def __init__(self, settings: Sampling, prompt_length: int) -> None:
        self.settings = settings
        self._prompt_length = prompt_length
        self._in_prompt: NDArray[np.int64] | None = None  # its distinct tokens, if they are penalised
        self._seed = secrets.randbits(64) if settings.seed is None else settings.seed % 2**64
        self._biased = np.array(list(settings.logit_bias), int)
        self._biases = np.array(list(settings.logit_bias.values()), np.float32)

    def choose(self, logits: Row, tokens: list[int], allowed: Mask | None = None) -> int:
        check_finite(logits)
        scores = self._adjusted(logits, tokens)
        if allowed is None:
            return self._draw(scores, len(tokens))
        candidates = np.flatnonzero(allowed)
        return int(candidates[self._draw(scores[candidates], len(tokens))])

    def uniform(self, position: int) -> float:
        return np.random.default_rng([self._seed, position]).random()

    def adjustment(self, tokens: list[int]) -> Adjustment | None:
        settings = self.settings
        penalties = (settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty)
        if penalties == (1, 0, 0) and not settings.logit_bias:
            return None
        if self._in_prompt is None:
            self._in_prompt = np.unique(
                np.array(tokens[: self._prompt_length] if penalties[0] != 1 else [], int)
            )
        since = tokens[self._prompt_length :] if penalties != (1, 0, 0) else []
        generated, counts = np.unique(np.array(since, int), return_counts=True)
        seen = np.concatenate([self._in_prompt, generated])
        touched = np.union1d(seen, self._biased)
        bias, repetition, penalty = terms = np.repeat([[0.0], [1.0], [0.0]], len(touched), axis=1)
        bias[touched.searchsorted(self._biased)] = self._biases
        repetition[touched.searchsorted(seen)] = penalties[0]  # as in transformers, the prompt counts too
        penalty[touched.searchsorted(generated)] = penalties[1] + penalties[2] * counts
        return Adjustment(touched, terms)

    def _draw(self, scores: NDArray[np.floating], position: int) -> int:
        if self.settings.temperature == 0:
            return int(scores.argmax())
        candidates, weights = self._distribution(scores)
        totals = weights.cumsum(dtype=np.float64)
        return int(candidates[totals.searchsorted(self.uniform(position) * totals[-1], side="right")])

    def _adjusted(self, logits: Row, tokens: list[int]) -> NDArray[np.floating]:
        if not (adjustment := self.adjustment(tokens)):
            return logits
        touched, (bias, repetition, penalty) = adjustment
        scores = logits.astype(np.float64)
        biased = scores[touched] + bias
        with np.errstate(over="ignore"):
            scores[touched] = np.where(biased > 0, biased / repetition, biased * repetition) - penalty
        return scores.clip(-1e300, 1e300)

    def _distribution(self, scores: NDArray[np.floating]) -> tuple[NDArray[np.intp], NDArray[np.floating]]:
        """The tokens that pass top-k, top-p and min-p, in that order, and their weights, at most 1."""
        settings = self.settings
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
