"""Which tokens an answer may go on with: those that its grammar allows, or those that close its thought."""

from collections import deque

import numpy as np
from llguidance import LLMatcher

from app.engine.sampler import TokenMask
from app.errors import InvalidRequest
from app.text.grammar import cause

_CHARACTER_TOKENS = 3  # that may be needed to finish a character


class Guide:
    """The answer must fit one of the `matchers`, if there are any. Each drops out once it does not."""

    def __init__(
        self,
        vocab_size: int,
        end_tokens: frozenset[int],
        matchers: list[LLMatcher],
        budget: int | None,
        closing: list[int],
    ) -> None:
        self._vocab_size = vocab_size
        self._end_tokens = [token for token in end_tokens if token < vocab_size]
        self._matchers = matchers
        self._budget = budget
        self._closing = closing
        self._forced: deque[int] = deque()

    @property
    def complete(self) -> bool:
        """Whether the grammar allows nothing more."""
        return bool(self._matchers) and all(matcher.is_stopped() for matcher in self._matchers)

    def watch_thought(self, tokens: int, mid_character: bool) -> None:
        """Call this before each token of a thought, which has so many `tokens` already."""
        if not self._forced and self._must_close(tokens, mid_character):
            self._forced.extend(self._closing)

    def allowed(self) -> TokenMask | None:
        """None where every token is."""
        if self._forced:
            forced = np.zeros(self._vocab_size, np.bool_)
            forced[self._forced[0]] = True
            return forced
        if not self._matchers:
            return None
        bits = np.bitwise_or.reduce([np.frombuffer(m.compute_bitmask(), np.uint8) for m in self._matchers])
        mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        mask[self._end_tokens] = any(matcher.is_accepting() for matcher in self._matchers)
        if not mask.any():
            raise self._dead_end()
        return mask

    def advance(self, token: int) -> None:
        if self._forced:
            self._forced.popleft()
        if self._matchers:
            alive = [matcher for matcher in self._matchers if matcher.consume_token(token)]
            if not alive:
                raise self._dead_end()
            self._matchers = alive

    def _must_close(self, thought_tokens: int, mid_character: bool) -> bool:
        if self._budget is None or thought_tokens < self._budget:
            return False
        if self._matchers:
            return self._matchers[0].validate_tokens(self._closing) == len(self._closing)
        return not mid_character or thought_tokens >= self._budget + _CHARACTER_TOKENS

    def _dead_end(self) -> InvalidRequest:
        why = cause(self._matchers[0]) or "no text can satisfy it"
        return InvalidRequest(f"The request's schema or pattern cannot be enforced any further: {why}")
