"""Tokenizes texts, and query-document pairs, within an encoder's length limit."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING, Self, TypeVar

from tokenizers import Tokenizer

from app.errors import ContextLengthExceeded, InvalidRequest, LoadError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# This is far beyond any language. A text with more counts as too long without being tokenized, so that a
# huge one costs next to nothing.
MAX_CHARACTERS_PER_TOKEN = 64
_SEND_TEXT = "Send the text itself. LangChain does that with `check_embedding_ctx_length=False`."

Cuttable = TypeVar("Cuttable", str, list[int])


@dataclass(frozen=True)
class TokenizedInput:
    """The token ids of one input, and whether it was truncated to fit."""

    ids: list[int]
    truncated: bool
    type_ids: list[int] | None = None  # of a pair

    def __len__(self) -> int:
        return len(self.ids)


def count_tokens(inputs: Sequence[TokenizedInput]) -> tuple[int, int]:
    """Return the total number of tokens, and the number of inputs that were truncated."""
    return sum(map(len, inputs)), sum(item.truncated for item in inputs)


def copy_backend(tokenizer: "PreTrainedTokenizerBase") -> Tokenizer:
    """Return a copy of the Rust tokenizer that neither truncates nor pads.

    The original cannot be shared, because transformers leaves the settings of its last call on it.
    """
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    return backend


def check_unicode(text: str, subject: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"{subject} is not valid Unicode: it has a lone surrogate.", param) from None


def _too_long(size: str, max_length: int, param: str) -> ContextLengthExceeded:
    return ContextLengthExceeded(f"{size}, and this model takes at most {max_length} tokens.", param)


def _no_room(max_length: int) -> InvalidRequest:
    message = f"A limit of {max_length} tokens leaves no room beside the special tokens."
    return InvalidRequest(message, "truncate_prompt_tokens")


def _cut(sequence: Cuttable, length: int, left: bool) -> Cuttable:
    """Return at most `length` items of a sequence: its last ones if it is cut on the `left`."""
    return sequence[max(0, len(sequence) - length) :] if left else sequence[:length]


class EncoderTokenizer:
    """A thread-safe tokenizer for single inputs.

    Truncation keeps the start of an input, or on request its end. With `keep_end` it cuts the middle out.
    """

    def __init__(self, backend: Tokenizer, max_length: int, prompt: str = "", keep_end: bool = False) -> None:
        self.backend = backend
        self._keep_end = keep_end
        self._vocab_size: int = self.backend.get_vocab_size()
        self._configure(max_length, prompt)

    def with_settings(self, max_length: int, prompt: str) -> Self:
        """Return a copy with other settings. It shares the backend."""
        tokenizer = copy.copy(self)
        tokenizer._configure(max_length, prompt)
        return tokenizer

    def with_truncation(self, max_tokens: int | None, left: bool) -> Self:
        """Return a copy that has a lower limit, or that cuts off the start of an input and not its end."""
        max_length = min(max_tokens or self._max_length, self._max_length)
        if max_length <= self._num_special:
            raise _no_room(max_length)
        tokenizer = self.with_settings(max_length, self._prompt)
        if left:
            tokenizer._truncate_left, tokenizer._tail_length = True, max_length - self._num_leading_special
        return tokenizer

    def _configure(self, max_length: int, prompt: str) -> None:
        self._prompt = prompt
        self._max_length = max_length
        sample = self.backend.encode("a")
        special = sample.special_tokens_mask
        if max_length <= sum(special):
            raise LoadError(f"A limit of {max_length} tokens leaves no room beside the special tokens.")
        num_trailing_special = special[::-1].index(0)
        self._num_special, self._num_leading_special = sum(special), special.index(0)
        self._outer_special = {end: sample.ids[end] for end in (0, -1) if special[end]}
        self._truncate_left = False
        self._tail_length = max_length // 2 if self._keep_end else num_trailing_special

    def encode(self, inputs: Sequence[str | list[int]], truncate: bool) -> list[TokenizedInput]:
        """Tokenize texts, and take token ids as they are. An error names the input's index."""
        return [
            self._from_text(index, item, truncate)
            if isinstance(item, str)
            else self._from_ids(index, item, truncate)
            for index, item in enumerate(inputs)
        ]

    def _from_text(self, index: int, text: str, truncate: bool) -> TokenizedInput:
        limit = self._max_length * MAX_CHARACTERS_PER_TOKEN
        clipped = len(text) > limit
        if clipped:
            if not truncate:
                raise _too_long(f"Input {index} has {len(text)} characters", self._max_length, "input")
            if self._keep_end:
                text = f"{text[: limit // 2]} {text[-limit // 2 :]}"
            else:
                text = _cut(text, limit, self._truncate_left)
        check_unicode(text, f"Input {index}", "input")
        # Unlike `encode`, the batch call releases the GIL, which a forward pass may be waiting for.
        [encoding] = self.backend.encode_batch_fast([self._prompt + text])
        return self._fit(index, encoding.ids, truncate, clipped)

    def _from_ids(self, index: int, ids: list[int], truncate: bool) -> TokenizedInput:
        tokenized = self._fit(index, ids, truncate, clipped=False)
        for token in (min(ids), max(ids)):
            if not 0 <= token < self._vocab_size:
                raise InvalidRequest(
                    f"Input {index} has the token id {token}; this model's are 0 to {self._vocab_size - 1}. "
                    + _SEND_TEXT,
                    "input",
                )
        # Another tokenizer's ids would give a meaningless vector. They lack this one's special tokens.
        if self._outer_special and all(ids[end] != token for end, token in self._outer_special.items()):
            message = (
                f"Input {index} lacks the special tokens that this model's tokenizer puts around a text."
            )
            raise InvalidRequest(f"{message} {_SEND_TEXT}", "input")
        return tokenized

    def _fit(self, index: int, ids: list[int], truncate: bool, clipped: bool) -> TokenizedInput:
        """Enforce the length limit. `clipped` says that the text lost characters before tokenization."""
        if not ids:
            raise InvalidRequest(f"Input {index} has no tokens.", "input")
        if len(ids) <= self._max_length:
            return TokenizedInput(ids, truncated=clipped)
        if not truncate:
            raise _too_long(f"Input {index} has {len(ids)} tokens", self._max_length, "input")
        tail = self._tail_length
        return TokenizedInput(ids[: self._max_length - tail] + ids[len(ids) - tail :], truncated=True)


class PairTokenizer:
    """A thread-safe tokenizer for pairs of texts. It tokenizes a query once for all its documents."""

    def __init__(self, backend: Tokenizer, max_length: int, prompt: str = "", has_types: bool = True) -> None:
        self._tokenizer = backend
        self._max_length = max_length
        self._prompt = prompt
        self._has_types = has_types
        self._truncate_left = False
        self._max_document_tokens: int | None = None
        self._budget = max_length - self._measure_template()  # for the two texts together
        if self._budget < 2:
            raise LoadError(f"A limit of {max_length} tokens leaves no room for a query and a document.")

    def _measure_template(self) -> int:
        """Find what goes around the two texts, and return its number of tokens."""
        # The template has a (sequence id, token id, type id) for each part of a pair. The sequence id is 0
        # for the query, 1 for the document and None for a special token.
        sample = self._tokenizer.encode("a", "b")
        self._template: list[tuple[int | None, int, int]] = []
        tokens = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
        for sequence_id, run in groupby(tokens, key=lambda token: token[0]):
            parts = list(run)
            self._template += parts if sequence_id is None else parts[:1]
        return int(sample.sequence_ids.count(None))

    def with_truncation(self, max_tokens: int | None, left: bool, max_document_tokens: int | None) -> Self:
        """Return a copy that has lower limits, or that cuts off the start of a text and not its end."""
        tokenizer = copy.copy(self)
        tokenizer._max_length = min(max_tokens or self._max_length, self._max_length)
        tokenizer._budget -= self._max_length - tokenizer._max_length
        tokenizer._truncate_left, tokenizer._max_document_tokens = left, max_document_tokens
        if tokenizer._budget < 2:
            raise _no_room(tokenizer._max_length)
        return tokenizer

    def encode(self, pairs: Sequence[tuple[str, str]], truncate: bool) -> list[TokenizedInput]:
        """Tokenize pairs of a query and a document."""
        encode_query = cache(
            lambda query: self._encode_text(self._prompt + query, "The query", "query", truncate)
        )
        tokenized, limit = [], self._max_document_tokens
        for index, (query, document) in enumerate(pairs):
            first = encode_query(query)
            second = self._encode_text(document, f"Document {index}", "documents", truncate or bool(limit))
            if limit and len(second) > limit:
                second = TokenizedInput(second.ids[:limit], truncated=True)
            excess = len(first) + len(second) - self._budget
            if excess > 0 and not truncate:
                size = f"The query and document {index} have {self._max_length + excess} tokens together"
                raise _too_long(size, self._max_length, "query" if len(first) > self._budget else "documents")
            truncated = excess > 0 or first.truncated or second.truncated
            kept = _longest_first(first.ids, second.ids, self._budget, self._truncate_left)
            tokenized.append(joined := self._join((query, document), kept, truncated))
            if joined.truncated and not (truncated or truncate):
                raise _too_long(f"The prompt for document {index} is too long", self._max_length, "documents")
            if not joined.ids:
                raise InvalidRequest(f"The query and document {index} have no tokens.", "documents")
        return tokenized

    def _encode_text(self, text: str, subject: str, param: str, truncate: bool) -> TokenizedInput:
        is_clipped = len(kept := self._clip(text)) < len(text)
        if is_clipped and not truncate:
            raise _too_long(f"{subject} has {len(text)} characters", self._max_length, param)
        check_unicode(kept, subject, param)
        [encoding] = self._tokenizer.encode_batch_fast([kept], add_special_tokens=False)
        return TokenizedInput(encoding.ids, is_clipped)

    def _clip(self, text: str) -> str:
        return _cut(text, self._max_length * MAX_CHARACTERS_PER_TOKEN, self._truncate_left)

    def _join(self, texts: Sequence[str], kept: Sequence[list[int]], truncated: bool) -> TokenizedInput:
        """Return one sequence for two texts, of which the tokens in `kept` fit."""
        ids: list[int] = []
        type_ids: list[int] = []
        for sequence_id, token_id, type_id in self._template:
            part = [token_id] if sequence_id is None else kept[sequence_id]
            ids += part
            type_ids += [type_id] * len(part)
        return TokenizedInput(ids, truncated, type_ids if self._has_types else None)


def _longest_first(
    query: list[int], document: list[int], budget: int, left: bool
) -> tuple[list[int], list[int]]:
    """Truncate as transformers' `longest_first` does: the shorter text keeps up to half of the budget."""
    shorter = min(len(query), len(document), budget // 2)
    if len(query) > len(document):
        return _cut(query, budget - shorter, left), _cut(document, shorter, left)
    return _cut(query, shorter, left), _cut(document, budget - shorter, left)
