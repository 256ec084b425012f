"""A model's tokens, and the rules that split a text into them."""

import hashlib
import json
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

import tokenizers
from llguidance import LLTokenizer, TokenizerWrapper

from app.errors import InvalidRequest
from app.text.escaping import unescaping_copy

_SENTINEL = "\x02"  # a character that merges with no other


class ByteVocabulary:
    """The bytes of each token, which grammars and logprobs need.

    Its attributes and `__call__` are those that llguidance's `TokenizerWrapper` requires. Marker tokens
    are not declared as special, so a grammar treats one like the text that it spells.
    """

    bos_token_id = None

    def __init__(self, backend: tokenizers.Tokenizer, size: int, marker_tokens: Collection[int]) -> None:
        self._backend = backend
        self._sentinel_ids = encode(backend, _SENTINEL, add_special_tokens=False)
        decoder = LLTokenizer(backend.to_str(), eos_token=0, slices=[])
        added = backend.get_added_tokens_decoder()
        self.tokens = [
            added[i].content.encode() if i in added else decoder.decode_bytes([i])
            for i in range(min(size, decoder.vocab_size))
        ]
        # Ids that only pad the embedding table have no bytes. One extra id serves as llguidance's EOS.
        self.tokens += [b""] * (size - len(self.tokens)) + [b"<end>"]
        self.eos_token_id = size
        special = (i for i, token in added.items() if token.special and i not in marker_tokens and i < size)
        self.special_token_ids = [*special, size]
        self.ll_tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: str) -> list[int]:
        """Encode text as the continuation of other text, which SentencePiece would begin with a space."""
        ids = encode(self._backend, _SENTINEL + text, add_special_tokens=False)
        if ids[: len(self._sentinel_ids)] == self._sentinel_ids:
            return ids[len(self._sentinel_ids) :]
        return encode(self._backend, text, add_special_tokens=False)


class Vocabulary:
    """A tokenizer of the `tokenizers` library, for a model with `size` embeddings.

    It takes tens of megabytes, so all models that split text alike share one.
    """

    def __init__(self, backend: tokenizers.Tokenizer, size: int) -> None:
        self.backend, self.size = backend, size
        self.max_chars_per_token = max(map(len, backend.get_vocab()))
        added = backend.get_added_tokens_decoder()
        self.special_tokens: dict[int, str] = {i: t.content for i, t in added.items() if t.special}
        self._byte_vocabularies: dict[frozenset[int], ByteVocabulary | None] = {}

    def decode(self, ids: list[int]) -> str:
        self.check_token_ids(ids, "tokens")
        return str(self.backend.decode(ids, skip_special_tokens=False))

    def check_token_ids(self, ids: list[int], param: str) -> None:
        """Refuse ids outside the vocabulary. `param` names the request's field in the error."""
        last = self.size - 1
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token <= last:
                raise InvalidRequest(f"The token id {token} is not between 0 and {last}.", param)

    def as_bytes(self, marker_tokens: frozenset[int]) -> ByteVocabulary | None:
        """Return the bytes of each token, or None if llguidance cannot read this tokenizer.

        Call it at load time, because building one holds the GIL for much of a second.
        """
        if marker_tokens not in self._byte_vocabularies:
            built = None
            with suppress(ValueError):
                built = ByteVocabulary(self.backend, self.size, marker_tokens)
            self._byte_vocabularies[marker_tokens] = built
        return self._byte_vocabularies[marker_tokens]

    @cached_property
    def enclosing_texts(self) -> tuple[str, str]:
        """The special tokens that `add_special_tokens` puts before a text and after it, such as a BOS."""
        encoding = self.backend.encode("a")
        pairs = zip(encoding.tokens, encoding.special_tokens_mask, strict=True)
        pieces = "".join(token if is_added else _SENTINEL for token, is_added in pairs).split(_SENTINEL)
        return pieces[0], pieces[-1]

    @cached_property
    def rules(self) -> str:
        """A hash of all that decides a text's tokens, which is the same for two savings of one tokenizer."""

        def essentials(entry: dict[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in entry.items() if value and key != "trim_offsets"}

        spec = json.loads(self.backend.to_str(), object_hook=essentials)
        parts = [spec.get(key) for key in ("added_tokens", "normalizer", "pre_tokenizer", "model")]
        parts += [self.size, self.enclosing_texts, self.backend.encode_special_tokens]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    @cached_property
    def unescaping_backend(self) -> tokenizers.Tokenizer:
        return unescaping_copy(self.backend)


def encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, the batch call releases the GIL, which the engine's thread needs.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)
