"""The prompt with which a code model fills in the middle of a text."""

from collections.abc import Mapping
from dataclasses import dataclass

import tokenizers

from app.sources.known_tokens import INFILL_END_TOKENS, INFILL_TOKENS


@dataclass(frozen=True)
class InfillFormat:
    """A model's fill-in-the-middle tokens."""

    prefix_token: str
    suffix_token: str
    middle_token: str
    end_tokens: frozenset[int]  # a middle may end with one of these, and not only with the model's EOS

    @classmethod
    def find(cls, backend: tokenizers.Tokenizer, named_tokens: Mapping[str, str]) -> "InfillFormat | None":
        """Return the tokens that a tokenizer's config names, or else a known set that its vocabulary has."""
        added = {token.content: index for index, token in backend.get_added_tokens_decoder().items()}
        end_tokens = frozenset(added[token] for token in INFILL_END_TOKENS if token in added)
        named = [named_tokens.get(f"{part}_token", "") for part in ("prefix", "suffix", "middle")]
        for prefix, suffix, middle in (named, *INFILL_TOKENS):
            if {prefix, suffix, middle} <= added.keys():
                return cls(prefix, suffix, middle, end_tokens)
        return None

    def render(self, prefix: str, suffix: str) -> str:
        if self.prefix_token == "[PREFIX]":  # Mistral's models read the suffix first, and no third token
            return f"{self.suffix_token}{suffix}{self.prefix_token}{prefix}"
        return f"{self.prefix_token}{prefix}{self.suffix_token}{suffix}{self.middle_token}"
