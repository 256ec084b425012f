"""A tokenizer as llguidance sees it: the bytes of each token."""

from collections.abc import Collection

import tokenizers
from llguidance import LLTokenizer, TokenizerWrapper


class Vocabulary:
    """The attributes and the call are those that llguidance asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, backend: tokenizers.Tokenizer, size: int, markers: Collection[int]) -> None:
        """A special token among the `markers` is text, so a grammar takes it as it takes its spelling."""
        self._backend = backend
        reader = LLTokenizer(backend.to_str(), eos_token=0, slices=[])
        added = backend.get_added_tokens_decoder()
        self.tokens = [
            added[i].content.encode() if i in added else reader.decode_bytes([i])
            for i in range(min(size, reader.vocab_size))
        ]
        # Rows that only pad the model's table stay empty. So does a last one, which stands for "the end".
        self.tokens += [b""] * (size - len(self.tokens)) + [b"<end>"]
        self.eos_token_id = size
        special = (i for i, token in added.items() if token.special and i not in markers and i < size)
        self.special_token_ids = [*special, size]
        self.compiled = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)
