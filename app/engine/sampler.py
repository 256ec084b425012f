"""Sampling one token from one row of logits, on the host."""

import secrets
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from app.messages import SamplingParams
from app.models.interface import check_finite

LogitsRow = NDArray[np.float32]  # [vocabulary]
TokenMask = NDArray[np.bool_]  # [vocabulary], True for the tokens that may be sampled


class Penalties(NamedTuple):
    """The logit bias and the penalties of the tokens that have any.

    A logit gets its bias, is scaled down by the repetition penalty, and loses the other two penalties.
    """

    tokens: NDArray[np.int64]  # ascending
    terms: NDArray[np.float64]  # [3, tokens]: bias, repetition penalty, presence plus frequency penalty


class Sampler:
    """The sampler of one sequence.

    A token depends only on the logits, the tokens so far and the seed, never on the batch or on earlier
    calls. A sequence can therefore be preempted, or resumed on another replica, without changing its text.
    """

    def __init__(self, params: SamplingParams, prompt_length: int) -> None:
        self.params = params
        self._prompt_len = prompt_length
        self._in_prompt: NDArray[np.int64] | None = None  # its distinct tokens, if they are penalized
        self._seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        self._biased_tokens = np.array(list(params.logit_bias), int)
        self._biases = np.array(list(params.logit_bias.values()), np.float32)

    def sample(self, logits: LogitsRow, tokens: list[int], mask: TokenMask | None = None) -> int:
        """Return the token that follows `tokens`, from among those that `mask` allows."""
        check_finite(logits)
        scores = self._apply_penalties(logits, tokens)
        if mask is None:
            return self._sample_index(scores, len(tokens))
        candidates = np.flatnonzero(mask)
        return int(candidates[self._sample_index(scores[candidates], len(tokens))])

    def processed_logits(
        self, logits: LogitsRow, tokens: list[int], mask: TokenMask | None, sampled: int
    ) -> NDArray[np.floating]:
        """Return logits whose softmax is the distribution that `sampled` was drawn from, after `tokens`.

        As in vLLM, a greedy token's have the penalties and the mask, but no temperature or cutoff.
        """
        params, scores = self.params, self._apply_penalties(logits, tokens).astype(np.float64)
        if mask is not None:
            scores[~mask] = -np.inf
        if params.temperature == 0:
            return scores
        with np.errstate(over="ignore"):
            scaled: NDArray[np.floating] = (scores - scores.max()) / max(params.temperature, 1e-30)
        if params.top_k or params.top_p < 1 or params.min_p:
            _, candidates = self._candidates(scores)
            is_cut = np.ones(len(scores), bool)
            is_cut[candidates] = is_cut[sampled] = False  # rounding may have moved the cutoff past it
            scaled[is_cut] = -np.inf
        return scaled

    def uniform(self, position: int) -> float:
        """Return the random number in [0, 1) that picks the token at a position."""
        return np.random.default_rng([self._seed, position]).random()

    def penalties(self, tokens: list[int]) -> Penalties | None:
        """Return the bias and penalties for the token that follows `tokens`, or None if none is set."""
        params, repetition = self.params, self.params.repetition_penalty
        is_penalized = repetition != 1 or params.presence_penalty or params.frequency_penalty
        if not is_penalized and not params.logit_bias:
            return None
        if self._in_prompt is None:
            self._in_prompt = np.unique(np.array(tokens[: self._prompt_len] if repetition != 1 else [], int))
        output = tokens[self._prompt_len :] if is_penalized else []
        generated, counts = np.unique(np.array(output, int), return_counts=True)
        seen = np.concatenate([self._in_prompt, generated])
        affected = np.union1d(seen, self._biased_tokens)
        bias, scale, penalty = terms = np.repeat([[0.0], [1.0], [0.0]], len(affected), axis=1)
        bias[affected.searchsorted(self._biased_tokens)] = self._biases
        scale[affected.searchsorted(seen)] = repetition  # as in transformers, the prompt counts too
        penalty[affected.searchsorted(generated)] = (
            params.presence_penalty + params.frequency_penalty * counts
        )
        return Penalties(affected, terms)

    def _apply_penalties(self, logits: LogitsRow, tokens: list[int]) -> NDArray[np.floating]:
        if not (penalties := self.penalties(tokens)):
            return logits
        affected, (bias, repetition, penalty) = penalties
        scores = logits.astype(np.float64)
        biased = scores[affected] + bias
        with np.errstate(over="ignore"):
            scores[affected] = np.where(biased > 0, biased / repetition, biased * repetition) - penalty
        return scores.clip(-1e300, 1e300)

    def _sample_index(self, scores: NDArray[np.floating], position: int) -> int:
        """Sample by the inverse CDF."""
        if self.params.temperature == 0:
            return int(scores.argmax())
        probs, candidates = self._candidates(scores)
        cdf = probs[candidates].cumsum(dtype=np.float64)
        return int(candidates[cdf.searchsorted(self.uniform(position) * cdf[-1], side="right")])

    def _candidates(self, scores: NDArray[np.floating]) -> tuple[NDArray[np.floating], NDArray[np.intp]]:
        """Apply the temperature, top-k, top-p and min-p in turn. Returns weights, and the indices left."""
        params = self.params
        with np.errstate(over="ignore"):
            probs = np.exp((scores - scores.max()) / max(params.temperature, 1e-30))  # the largest is 1
        threshold = max(params.min_p, 1e-30)
        if 0 < params.top_k < len(scores):
            probs[scores < np.partition(scores, -params.top_k)[-params.top_k]] = 0
        if params.top_p < 1:
            threshold = max(threshold, _top_p_threshold(probs, params.top_p))
        return probs, np.flatnonzero(probs >= threshold)


def _top_p_threshold(probs: NDArray[np.floating], top_p: float) -> float:
    """Return the smallest of the largest `probs` that make up `top_p`. Only a short list is sorted."""
    mass = top_p * probs.sum(dtype=np.float64)
    for cutoff in (1e-2, 1e-4, 1e-6, 0):
        largest = np.sort(probs[probs > cutoff])[::-1]
        last = largest.cumsum(dtype=np.float64).searchsorted(mass)
        if last < len(largest):
            return float(largest[last])
    return 0
