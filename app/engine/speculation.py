"""Speculative decoding: a drafter proposes a sequence's next tokens, and one forward pass verifies them all.

Every token is still sampled by the request's sampler from the target model's logits. An accepted draft token
only means that the next row of logits is already there, so speculation changes no greedy or seeded text.
"""

from collections.abc import Mapping
from typing import Protocol
from weakref import WeakKeyDictionary

from app.engine.kv_cache.manager import KVCacheManager
from app.engine.scheduler import Schedule
from app.engine.sequence import Sequence
from app.kernels.interface import Span
from app.models.interface import Decoder

Drafts = dict[Sequence, list[int]]

# One more token in a batch, as a fraction of a step. Until a batch is full, reading the weights dominates.
VERIFY_COST = 0.15
_MAX_PREFILL_RATIO = 8  # prompt tokens that a draft model may read for each token still to be generated


class Drafter(Protocol):
    """A source of draft tokens."""

    cost: float  # of drafting one token, as a fraction of a step

    def propose(self, counts: Mapping[Sequence, int]) -> Drafts:
        """Return up to so many draft tokens for each sequence, which already has KV slots for them."""


class NgramDrafter:
    """A prompt lookup drafter: it proposes what followed the last occurrence of a sequence's final tokens."""

    cost = 0.0

    def propose(self, counts: Mapping[Sequence, int]) -> Drafts:
        return {sequence: self._continuation(sequence.tokens, count) for sequence, count in counts.items()}

    @staticmethod
    def _continuation(tokens: list[int], count: int) -> list[int]:
        text = "".join(map(chr, tokens))  # a character for each token, to search at the speed of C
        for length in (8, 4, 3, 2):
            found = text.rfind(text[-length:], 0, -1)
            if found >= 0:
                return tokens[found + length :][: min(count, length)]  # a short match is weak evidence
        return []


class ModelDrafter:
    """A drafter that runs a smaller model with the same vocabulary, greedily and without adapters.

    Its own KV cache is addressed by the sequence's block table, and is filled only when drafts are wanted.
    """

    def __init__(self, decoder: Decoder, cost: float, vocab_size: int, prefill_budget: int) -> None:
        self.cost = cost
        self._decoder = decoder
        self._vocab_size = vocab_size  # of the target model, which may pad its embeddings differently
        self._prefill_budget = prefill_budget
        self._computed = WeakKeyDictionary[Sequence, tuple[int, int]]()  # the epoch, and the tokens with KV

    def propose(self, counts: Mapping[Sequence, int]) -> Drafts:
        drafts: Drafts = {sequence: [] for sequence in counts}
        inputs, budget = {}, self._prefill_budget
        for sequence in counts:
            epoch, start = self._computed.get(sequence, (None, 0))
            start = start if epoch == sequence.epoch else 0  # preemption gave it other blocks
            if len(sequence.tokens) - start > _MAX_PREFILL_RATIO * sequence.num_remaining_tokens:
                continue
            if tokens := sequence.tokens[start : start + budget]:
                inputs[sequence] = start, tokens
                self._computed[sequence] = sequence.epoch, start + len(tokens)
                budget -= len(tokens)
        while inputs:
            predicted, next_inputs = self._predict(inputs), {}
            for (sequence, (start, tokens)), token in zip(inputs.items(), predicted, strict=True):
                if (end := start + len(tokens)) >= len(sequence.tokens):  # otherwise it is still in prefill
                    drafts[sequence].append(token)
                    if len(drafts[sequence]) < counts[sequence]:
                        next_inputs[sequence] = end, [token]
            inputs = next_inputs
        return drafts

    def _predict(self, inputs: Mapping[Sequence, tuple[int, list[int]]]) -> list[int]:
        """Run each sequence's (start position, tokens), and return each one's most likely next token."""
        tokens: list[int] = []
        spans, logits_indices = [], []
        for sequence, (start, new_tokens) in inputs.items():
            tokens += [min(token, self._decoder.vocab_size - 1) for token in new_tokens]
            spans.append(Span(start, len(new_tokens), sequence.block_table))
            logits_indices.append(len(tokens) - 1)
        logits = self._decoder.kernels.to_torch(
            self._decoder.forward_on_device(tokens, spans, logits_indices)
        )
        return logits[:, : self._vocab_size].argmax(1).tolist()


class Speculator:
    """The policy for how many tokens to draft: no more than a batch has room for, and only while they pay."""

    def __init__(self, drafter: Drafter, kv_cache: KVCacheManager, max_tokens: int, full_batch: int) -> None:
        self.num_drafted = self.num_accepted = 0
        self._drafter = drafter
        self._kv_cache = kv_cache
        self._max_tokens = max_tokens  # in one draft
        self._full_batch = full_batch  # the number of tokens at which a batch becomes compute-bound
        self._acceptance_rates = WeakKeyDictionary[Sequence, float]()  # moving averages

    def propose(self, schedule: Schedule) -> Drafts:
        """Return draft tokens for the decoding sequences of a batch. None is preempted to make room."""
        room = (self._full_batch - sum(schedule.values())) // len(schedule)
        counts = {}
        for sequence in schedule:
            if room > 0 and sequence.num_pending_tokens == 1:
                count = min(room, self._draft_length(sequence), sequence.num_remaining_tokens - 1)
                if count > 0 and self._kv_cache.allocate_slots(sequence, lookahead=count):
                    counts[sequence] = count
        return self._drafter.propose(counts)

    def accept(self, sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
        """Keep the KV of the accepted draft tokens, roll back the rest, and update the acceptance rate."""
        self._kv_cache.commit(sequence, num_accepted)
        self._kv_cache.rewind(sequence)
        self.num_drafted += num_drafted
        self.num_accepted += num_accepted
        for accepted in [True] * num_accepted + [False] * (num_accepted < num_drafted):
            self._acceptance_rates[sequence] += 0.15 * (accepted - self._acceptance_rates[sequence])

    def _draft_length(self, sequence: Sequence) -> int:
        """Count the draft tokens worth their cost. The nth saves a step only if all n are accepted."""
        rate, cost = self._acceptance_rates.setdefault(sequence, 0.7), self._drafter.cost + VERIFY_COST
        count = sum(rate**n > cost for n in range(1, self._max_tokens + 1))
        if count == 0:
            self._acceptance_rates[sequence] += 0.005  # the text may become easier, so try again before long
        return count
