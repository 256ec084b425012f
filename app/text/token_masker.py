"""Restricts which tokens may be sampled next, for a grammar, a reasoning budget or a request's own bans."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from app.errors import InvalidRequest
from app.text.grammar import readable_error

_MAX_TOKENS_TO_FINISH_CHARACTER = 3  # a UTF-8 character has up to four bytes


@dataclass
class TokenBans:
    """The tokens that a request rules out, by `allowed_token_ids`, `bad_words` and `min_tokens`."""

    allowed: NDArray[np.bool_] | None  # before any other ban
    bad_words: list[list[int]]  # the last token of each is banned after the others
    min_tokens: int
    stop_tokens: list[int]  # banned until there are `min_tokens`
    output: list[int] = field(default_factory=list)

    def mask(self, vocab_size: int) -> NDArray[np.bool_] | None:
        """Return the tokens that may follow `output`, or None if any may."""
        banned = [
            word[-1]
            for word in self.bad_words
            if self.output[len(self.output) - len(word) + 1 :] == word[:-1]
        ]
        if len(self.output) < self.min_tokens:
            banned += self.stop_tokens
        if not banned:
            return self.allowed
        mask = np.ones(vocab_size, np.bool_) if self.allowed is None else self.allowed.copy()
        mask[banned] = False
        return mask


@dataclass
class TokenMasker:
    """Computes the mask of allowed tokens for each step of one output.

    The output must satisfy at least one of the `matchers`, if there are any. A matcher is dropped once
    it rejects a token. When the reasoning budget is spent, the `reasoning_end_tokens` are forced.
    """

    vocab_size: int
    eos_tokens: frozenset[int]
    matchers: list[LLMatcher]
    reasoning_budget: int | None
    reasoning_end_tokens: list[int]
    bans: TokenBans | None = None
    _forced_tokens: deque[int] = field(default_factory=deque)

    @property
    def is_terminated(self) -> bool:
        """Whether the grammar allows no more tokens."""
        return bool(self.matchers) and all(matcher.is_stopped() for matcher in self.matchers)

    def enforce_budget(self, num_reasoning_tokens: int, mid_character: bool) -> None:
        """Start to force the end tag if the reasoning budget is spent. Call it for each reasoning token."""
        if not self._forced_tokens and self._must_end_reasoning(num_reasoning_tokens, mid_character):
            self._forced_tokens.extend(self.reasoning_end_tokens)

    def next_mask(self) -> NDArray[np.bool_] | None:
        """Return a mask over the vocabulary, or None if every token is allowed."""
        if self._forced_tokens:
            mask = np.zeros(self.vocab_size, np.bool_)
            mask[self._forced_tokens[0]] = True
            return mask
        grammar, bans = self._grammar_mask(), self.bans.mask(self.vocab_size) if self.bans else None
        if bans is None:
            return grammar
        mask = bans if grammar is None else bans & grammar
        if not mask.any():
            raise InvalidRequest(
                "`allowed_token_ids`, `bad_words`, `min_tokens` and any grammar together leave no token."
            )
        return mask

    def _grammar_mask(self) -> NDArray[np.bool_] | None:
        if not self.matchers:
            return None
        bits = np.bitwise_or.reduce([np.frombuffer(m.compute_bitmask(), np.uint8) for m in self.matchers])
        mask = np.unpackbits(bits, count=self.vocab_size, bitorder="little").view(np.bool_)
        eos_tokens = [token for token in self.eos_tokens if token < self.vocab_size]
        mask[eos_tokens] = any(matcher.is_accepting() for matcher in self.matchers)
        if not mask.any():
            raise self._unsatisfiable_error()
        return mask

    def accept_token(self, token: int) -> None:
        """Advance past a token that was sampled."""
        if self._forced_tokens:
            self._forced_tokens.popleft()
        if self.bans:
            self.bans.output.append(token)
        if self.matchers:
            remaining = [matcher for matcher in self.matchers if matcher.consume_token(token)]
            if not remaining:
                raise self._unsatisfiable_error()
            self.matchers = remaining

    def _must_end_reasoning(self, num_reasoning_tokens: int, mid_character: bool) -> bool:
        """Whether the budget is spent and the end tag can come now, without splitting a character."""
        budget, end_tokens = self.reasoning_budget, self.reasoning_end_tokens
        if budget is None or num_reasoning_tokens < budget:
            return False
        if self.matchers:
            return self.matchers[0].validate_tokens(end_tokens) == len(end_tokens)
        return not mid_character or num_reasoning_tokens >= budget + _MAX_TOKENS_TO_FINISH_CHARACTER

    def _unsatisfiable_error(self) -> InvalidRequest:
        reason = readable_error(self.matchers[0].get_error()) or "no text can satisfy it"
        return InvalidRequest(f"The request's schema or pattern cannot be enforced any further: {reason}")
