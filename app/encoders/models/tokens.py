"""Inputs as token ids that fit an encoder."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from app.errors import ContextLengthExceeded, InvalidRequest, LoadError

# Far beyond any language. A text with more counts as too long unread, so a huge one costs next to nothing.
MAX_CHARACTERS_PER_TOKEN = 64


class Tokens(NamedTuple):
    ids: list[int]
    truncated: bool


def private_copy(tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
    """transformers leaves the settings of its last call on the original. This one neither cuts nor pads."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    return backend


def refuse_surrogates(text: str, subject: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"{subject} is not valid Unicode: it has a lone surrogate.", param) from None


class InputTokenizer:
    """Safe to share between threads. Truncation keeps an input's start, and with `keep_end` its end too."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, max_length: int, prompt: str = "", keep_end: bool = False
    ) -> None:
        self._tokenizer = private_copy(tokenizer)
        self._keep_end = keep_end
        self._vocab_size: int = self._tokenizer.get_vocab_size()
        self._configure(max_length, prompt)

    def variant(self, max_length: int, prompt: str) -> Self:
        """One with other settings. It shares the vocabulary, which can take a second to copy."""
        variant = copy.copy(self)
        variant._configure(max_length, prompt)
        return variant

    def _configure(self, max_length: int, prompt: str) -> None:
        self._prompt = prompt
        self._max_length = max_length
        special = self._tokenizer.encode("a").special_tokens_mask
        if max_length <= sum(special):
            raise LoadError(f"A limit of {max_length} tokens leaves no room beside the special tokens.")
        closing_tokens = special[::-1].index(0)
        self._tail = max_length // 2 if self._keep_end else closing_tokens

    def encode(self, inputs: Sequence[str | list[int]], truncate: bool) -> list[Tokens]:
        """Token ids are taken as they are, special tokens and all. An error names the input's index."""
        return [
            self._from_text(index, item, truncate)
            if isinstance(item, str)
            else self._from_ids(index, item, truncate)
            for index, item in enumerate(inputs)
        ]

    def _from_text(self, index: int, text: str, truncate: bool) -> Tokens:
        window = self._max_length * MAX_CHARACTERS_PER_TOKEN
        clipped = len(text) > window
        if clipped:
            if not truncate:
                raise self._too_long(index, f"{len(text)} characters")
            text = f"{text[: window // 2]} {text[-window // 2 :]}" if self._keep_end else text[:window]
        refuse_surrogates(text, f"Input {index}", "input")
        # Unlike `encode`, the batch call releases the GIL, which a forward pass may be waiting for.
        [encoding] = self._tokenizer.encode_batch_fast([self._prompt + text])
        ids, cut = self._fit(index, encoding.ids, truncate)
        return Tokens(ids, cut or clipped)

    def _from_ids(self, index: int, ids: list[int], truncate: bool) -> Tokens:
        tokens = self._fit(index, ids, truncate)
        for token in (min(ids), max(ids)):
            if not 0 <= token < self._vocab_size:
                raise InvalidRequest(
                    f"Input {index} has the token id {token}; this model's are 0 to {self._vocab_size - 1}.",
                    "input",
                )
        return tokens

    def _fit(self, index: int, ids: list[int], truncate: bool) -> Tokens:
        if not ids:
            raise InvalidRequest(f"Input {index} has no tokens.", "input")
        if len(ids) <= self._max_length:
            return Tokens(ids, truncated=False)
        if not truncate:
            raise self._too_long(index, f"{len(ids)} tokens")
        return Tokens(ids[: self._max_length - self._tail] + ids[len(ids) - self._tail :], truncated=True)

    def _too_long(self, index: int, size: str) -> ContextLengthExceeded:
        return ContextLengthExceeded(
            f"Input {index} has {size}, and this model takes at most {self._max_length} tokens.", "input"
        )
