"""The interface to a source of draft tokens, and the simplest such source."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from app.engine.sequence import Sequence

Drafts = dict[Sequence, list[int]]


class Computed(NamedTuple):
    """The part of the latest batch that a sequence kept: its tokens from `start` to its last computed one."""

    sequence: Sequence
    start: int
    first_row: int  # in that batch


class Drafter(Protocol):
    """A source of draft tokens."""

    cost: float  # of drafting one token, as a fraction of a step

    def propose(self, counts: Mapping[Sequence, int]) -> Drafts:
        """Return up to so many draft tokens for each sequence, which already has KV slots for them."""

    def observe(self, batch: list[Computed]) -> None:
        """Follow some sequences of a batch that has just finished, before the model runs another."""
        return


class NgramDrafter(Drafter):
    """A prompt lookup drafter: it proposes what followed the last occurrence of a sequence's final tokens."""

    cost = 0.0

    def propose(self, counts: Mapping[Sequence, int]) -> Drafts:
        return {sequence: self._continuation(sequence.tokens, count) for sequence, count in counts.items()}

    @staticmethod
    def _continuation(tokens: list[int], count: int) -> list[int]:
        text = "".join(map(chr, tokens))  # a character for each token, to search at the speed of C
        for length, most in (8, count), (4, 2):  # shorter matches are wrong too often to pay for their rows
            found = text.rfind(text[-length:], 0, -1)
            if found >= 0:
                return tokens[found + length :][: min(count, most)]
        return []
