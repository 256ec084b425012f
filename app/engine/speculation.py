"""Guessing a sequence's next tokens, so that one step can confirm several.

Every token is still chosen by the request's sampler from the model's own logits. A right guess only means
that the next row of logits is already there, so speculation changes neither greedy nor seeded text.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Protocol

from app.engine.scheduler import Scheduler, Sequence
from app.kernels.interface import Span
from app.models.interface import Decoder

Drafts = dict[Sequence, list[int]]

# Of one more row, as a share of a step. Until a batch is full, reading the weights dominates.
ROW_COST = 0.15
_CATCH_UP = 8  # prompt tokens that a draft model may read for each token that is still to be generated


class Drafter(Protocol):
    cost: float  # of drafting one token, as a share of a step

    def draft(self, wanted: Mapping[Sequence, int]) -> Drafts:
        """Up to so many tokens for each sequence. Each has blocks for that many more."""

    def forget(self, sequence: Sequence) -> None: ...


class Lookup:
    """Guesses that a sequence goes on as it did when its last few tokens last occurred."""

    cost = 0.0

    def draft(self, wanted: Mapping[Sequence, int]) -> Drafts:
        return {sequence: self._continuation(sequence.tokens, count) for sequence, count in wanted.items()}

    def forget(self, sequence: Sequence) -> None:
        pass

    @staticmethod
    def _continuation(tokens: list[int], count: int) -> list[int]:
        text = "".join(map(chr, tokens))  # a character for each token, to search at the speed of C
        for length in (8, 4, 3, 2):
            found = text.rfind(text[-length:], 0, -1)
            if found >= 0:
                return tokens[found + length :][: min(count, length)]  # a short match is weak evidence
        return []


class DraftModel:
    """A smaller model with the same vocabulary, run greedily and without adapters.

    Its KV cache is addressed by the sequence's own block numbers, and is filled only when drafts are wanted.
    """

    def __init__(self, decoder: Decoder, cost: float, vocab_size: int, prefill_budget: int) -> None:
        self.cost = cost
        self._decoder = decoder
        self._vocab_size = vocab_size  # of the larger model, which may pad its table differently
        self._prefill_budget = prefill_budget
        self._cached: dict[Sequence, tuple[list[int], int]] = {}  # its blocks, and how many tokens they hold

    def draft(self, wanted: Mapping[Sequence, int]) -> Drafts:
        drafts: Drafts = {sequence: [] for sequence in wanted}
        feed, budget = {}, self._prefill_budget
        for sequence in wanted:
            blocks, start = self._cached.get(sequence, (None, 0))
            start = start if blocks is sequence.blocks else 0  # preemption gave it others
            if len(sequence.tokens) - start > _CATCH_UP * (sequence.limit - len(sequence.tokens)):
                continue
            if tokens := sequence.tokens[start : start + budget]:
                feed[sequence] = start, tokens
                self._cached[sequence] = sequence.blocks, start + len(tokens)
                budget -= len(tokens)
        while feed:
            guesses, ahead = self._guess(feed), {}
            for (sequence, (start, tokens)), guess in zip(feed.items(), guesses, strict=True):
                if (end := start + len(tokens)) >= len(sequence.tokens):  # else it is still catching up
                    drafts[sequence].append(guess)
                    if len(drafts[sequence]) < wanted[sequence]:
                        ahead[sequence] = end, [guess]
            feed = ahead
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._cached.pop(sequence, None)

    def _guess(self, feed: Mapping[Sequence, tuple[int, list[int]]]) -> list[int]:
        tokens: list[int] = []
        spans, rows = [], []
        for sequence, (start, new) in feed.items():
            tokens += [min(token, self._decoder.vocab_size - 1) for token in new]
            spans.append(Span(start, len(new), sequence.blocks))
            rows.append(len(tokens) - 1)
        logits = self._decoder.kernels.to_torch(self._decoder.compute(tokens, spans, rows))
        return logits[:, : self._vocab_size].argmax(1).tolist()


class Speculator:
    """Decides how far to guess: only into rows that the batch leaves spare, and only while guesses pay."""

    def __init__(self, drafter: Drafter, scheduler: Scheduler, max_tokens: int, batch_rows: int) -> None:
        self.drafted = self.accepted = 0
        self._drafter = drafter
        self._scheduler = scheduler
        self._max_tokens = max_tokens
        self._batch_rows = batch_rows
        self._odds: defaultdict[Sequence, float] = defaultdict(lambda: 0.7)  # that a guess is right

    def draft(self, step: Mapping[Sequence, int]) -> Drafts:
        share = 0 if self._scheduler.row_limit else (self._batch_rows - sum(step.values())) // len(step)
        wanted = {}
        for sequence in step:
            if share > 0 and sequence.pending == 1:
                count = min(share, self._worthwhile(sequence), sequence.limit - len(sequence.tokens) - 1)
                if count > 0 and self._scheduler.reserve(sequence, count):
                    wanted[sequence] = count
        return self._drafter.draft(wanted)

    def record(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        for right in [True] * accepted + [False] * (accepted < drafted):
            self._odds[sequence] += 0.15 * (right - self._odds[sequence])

    def forget(self, sequence: Sequence) -> None:
        self._odds.pop(sequence, None)
        self._drafter.forget(sequence)

    def _worthwhile(self, sequence: Sequence) -> int:
        """The nth guess saves a step only if all before it are right too."""
        odds, cost = self._odds[sequence], self._drafter.cost + ROW_COST
        count = sum(odds**n > cost for n in range(1, self._max_tokens + 1))
        if count == 0:
            self._odds[sequence] += 0.005  # the text may change its nature, so try again before long
        return count
