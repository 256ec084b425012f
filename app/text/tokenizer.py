"""Turns prompts into token ids."""

import json
import math
import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import tokenizers
from llguidance import LLTokenizer, TokenizerWrapper
from transformers import AutoTokenizer

from app.errors import ContextLengthExceeded, InvalidRequest, LoadError
from app.messages import ChatPrompt, Prompt, TextPrompt
from app.prompts import prompt_param
from app.text.chat_template import NO_OVERRIDES, ChatTemplate, ChatTemplateConfig

_SPLIT_PROBES = ("Steps:\n\n1. Add 2,048.", "It's  naïve, 東京!")
_SENTINEL = "\x02"  # a character that merges with no other
_PIECE_LENGTH = 2**15  # characters
_TOKENS_PER_CUT = 64  # more than cutting a text in two can add


class ByteVocabulary:
    """The bytes of each token, which grammars and logprobs need.

    Its attributes and `__call__` are those that llguidance's `TokenizerWrapper` requires. Marker tokens
    are not declared as special, so a grammar treats one like the text that it spells.
    """

    bos_token_id = None

    def __init__(self, backend: tokenizers.Tokenizer, size: int, marker_tokens: Collection[int]) -> None:
        self._backend = backend
        self._sentinel_ids = _encode(backend, _SENTINEL, add_special_tokens=False)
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
        ids = _encode(self._backend, _SENTINEL + text, add_special_tokens=False)
        if ids[: len(self._sentinel_ids)] == self._sentinel_ids:
            return ids[len(self._sentinel_ids) :]
        return _encode(self._backend, text, add_special_tokens=False)


class Tokenizer:
    """A model's Hugging Face tokenizer, with chat templating and input checks.

    Adapters with the same vocabulary share one, and pass their `ChatTemplateConfig` as `overrides`.
    """

    def __init__(self, folder: Path, vocab_size: int) -> None:
        try:
            self._hf_tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.backend: tokenizers.Tokenizer = self._hf_tokenizer.backend_tokenizer
        except Exception as error:
            raise LoadError(f"Cannot load the tokenizer in {folder}: {error}") from error
        if self.backend.get_vocab_size(with_added_tokens=False) < 16:
            raise LoadError(f"{folder} has no tokenizer files.")  # transformers then makes up an empty one
        self.backend.no_truncation()
        self.backend.no_padding()
        self.vocab_size = vocab_size
        self.max_chars_per_token = max(map(len, self.backend.get_vocab()))
        self._eos_tokens = configured_eos_tokens(folder) | ({self._hf_tokenizer.eos_token_id} - {None})

        special = {i: t.content for i, t in self.backend.get_added_tokens_decoder().items() if t.special}
        self._special_token_pattern = re.compile("|".join(map(re.escape, special.values())) or "(?!)")
        # Random characters from Unicode's private use area, so that no user's text contains them.
        self._escape = "".join(chr(0xE000 + secrets.randbelow(0x1000)) for _ in range(6))
        self.warnings = _pre_tokenizer_warnings(folder, self.backend)
        self.special_tokens: dict[int, str] = special
        self._chat_templates: dict[str, ChatTemplate] = {}
        self._vocabularies: dict[frozenset[int], ByteVocabulary | None] = {}

    def encode(
        self, prompt: Prompt, overrides: ChatTemplateConfig = NO_OVERRIDES, max_tokens: float = math.inf
    ) -> list[int]:
        """Return the token ids of a text or a chat. A prompt that is already ids is only checked.

        A long text with well over `max_tokens` is refused without being tokenized in full.
        """
        if isinstance(prompt, list):
            ids = list(prompt)
        else:
            if isinstance(prompt, TextPrompt):
                text, backend, add_special_tokens = prompt.text, self.backend, prompt.add_special_tokens
            else:
                text, add_special_tokens = (
                    self.chat_template(overrides).apply(self._escape_chat(prompt)),
                    False,
                )
                backend = self._unescaping_backend if self._escape in text else self.backend
            if _has_more_tokens(backend, text, max_tokens):
                message = f"The input has over {max_tokens} tokens, which is more than the context holds."
                raise ContextLengthExceeded(message, prompt_param(prompt))
            ids = _encode(backend, text, add_special_tokens)
        self.check_token_ids(ids, "prompt")
        return ids

    def decode(self, ids: list[int]) -> str:
        self.check_token_ids(ids, "tokens")
        return str(self.backend.decode(ids, skip_special_tokens=False))

    def check_token_ids(self, ids: list[int], param: str) -> None:
        """Refuse ids outside the vocabulary. `param` names the request's field in the error."""
        last = self.vocab_size - 1
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token <= last:
                raise InvalidRequest(f"The token id {token} is not between 0 and {last}.", param)

    def byte_vocabulary(self, marker_tokens: frozenset[int]) -> ByteVocabulary | None:
        """Return the bytes of each token, or None if llguidance cannot read this tokenizer.

        Call it at load time, because building one holds the GIL for much of a second.
        """
        if marker_tokens not in self._vocabularies:
            self._vocabularies[marker_tokens] = None
            with suppress(ValueError):
                self._vocabularies[marker_tokens] = ByteVocabulary(
                    self.backend, self.vocab_size, marker_tokens
                )
        return self._vocabularies[marker_tokens]

    def eos_tokens(self, overrides: ChatTemplateConfig = NO_OVERRIDES) -> frozenset[int]:
        """Return the ids of all tokens that end an output."""
        if overrides.eos_token is None:
            return self._eos_tokens
        if (token := self.backend.token_to_id(overrides.eos_token)) is None:
            raise LoadError(f"Its end token {overrides.eos_token!r} is not in its vocabulary.")
        return self._eos_tokens | {token}

    def chat_template(self, overrides: ChatTemplateConfig = NO_OVERRIDES) -> ChatTemplate:
        """Return the chat template. The first call for some overrides probes it, which takes milliseconds."""
        if (key := repr(overrides)) not in self._chat_templates:
            eos_texts = filter(None, map(self.backend.id_to_token, self.eos_tokens(overrides)))
            self._chat_templates[key] = ChatTemplate(self._hf_tokenizer, overrides, list(eos_texts))
        return self._chat_templates[key]

    def marker_tokens(self, overrides: ChatTemplateConfig = NO_OVERRIDES) -> frozenset[int]:
        """Return the special tokens that delimit reasoning or tool calls, such as `[TOOL_CALLS]`."""
        output_format = self.chat_template(overrides).profile.output_format
        return output_format.markers(self.special_tokens) - self._eos_tokens

    def _escape_chat(self, chat: ChatPrompt) -> ChatPrompt:
        escape = self._escape_special_tokens
        tools = [
            replace(t, description=escape(t.description), parameters=escape(t.parameters)) for t in chat.tools
        ]
        kwargs = escape(chat.template_kwargs)
        return replace(chat, messages=escape(chat.messages), tools=tuple(tools), template_kwargs=kwargs)

    def _escape_special_tokens(self, value: Any) -> Any:
        """Keep special tokens in a user's text as plain text, so that they cannot start or end a turn.

        The escape goes between the characters of each one, and `_unescaping_backend` removes it again.
        """
        match value:
            case str():
                return self._special_token_pattern.sub(lambda found: self._escape.join(found[0]), value)
            case list():
                return [self._escape_special_tokens(item) for item in value]
            case dict():
                escape = self._escape_special_tokens
                return {escape(key): escape(item) for key, item in value.items()}
        return value

    @cached_property
    def _unescaping_backend(self) -> tokenizers.Tokenizer:
        """A copy of the backend whose normalizer removes the escapes, after special tokens are matched."""
        spec = json.loads(self.backend.to_str())
        for token in spec["added_tokens"]:
            token["normalized"] &= not token["special"]
        steps = [{"type": "Replace", "pattern": {"String": self._escape}, "content": ""}, spec["normalizer"]]
        spec["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
        return tokenizers.Tokenizer.from_str(json.dumps(spec))


def _pre_tokenizer_warnings(folder: Path, backend: tokenizers.Tokenizer) -> list[str]:
    """Warn if transformers' class for this tokenizer splits text otherwise than `tokenizer.json` says."""
    if not (path := folder / "tokenizer.json").is_file():
        return []
    saved = tokenizers.Tokenizer.from_file(str(path))
    saved.no_truncation()
    saved.no_padding()
    differing = (t for t in _SPLIT_PROBES if _encode(saved, t, False) != _encode(backend, t, False))
    if not (text := next(differing, None)):
        return []
    return [
        f"transformers tokenizes {text!r} otherwise than tokenizer.json does, and Roundhouse follows "
        "transformers. To follow the file, set the `tokenizer_class` to `TokenizersBackend`."
    ]


def configured_eos_tokens(folder: Path) -> frozenset[int]:
    """Return the EOS token ids that a folder's `config.json` and `generation_config.json` name."""
    found: list[int | None] = []
    for path in (folder / "config.json", folder / "generation_config.json"):
        ids = json.loads(path.read_bytes()).get("eos_token_id") if path.is_file() else None
        found += ids if isinstance(ids, list) else [ids]
    return frozenset(token for token in found if token is not None)


def _has_more_tokens(tokenizer: tokenizers.Tokenizer, text: str, limit: float) -> bool:
    """Count a very long text's tokens piece by piece. Tokenizing takes a hundred times a text's memory."""
    if len(text) <= max(4 * _PIECE_LENGTH, 2 * limit):
        return False
    pieces = (text[start : start + _PIECE_LENGTH] for start in range(0, len(text), _PIECE_LENGTH))
    counts = (len(_encode(tokenizer, piece, False)) - _TOKENS_PER_CUT for piece in pieces)
    return any(total > limit for total in accumulate(counts))


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, the batch call releases the GIL, which the engine's thread needs.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)
