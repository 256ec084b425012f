"""Turns prompts into token ids."""

import json
import math
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import tokenizers
from llguidance import LLTokenizer, TokenizerWrapper
from transformers import AutoTokenizer

from app.errors import ContextLengthExceeded, InvalidRequest, LoadError
from app.messages import Prompt, TextPrompt
from app.prompts import prompt_param
from app.text.chat_template import NO_OVERRIDES, ChatTemplate, ChatTemplateConfig
from app.text.escaping import ESCAPE, ChatEscaper, possible_controls, unescaping_copy

# It is part of a generator's fingerprint. Increment it when the same files would give a prompt other tokens.
TOKENIZATION_VERSION = 2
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

    Text is split as `file` says, which is the folder's `tokenizer.json` by default. Adapters that tokenize
    alike share one tokenizer, and pass their `ChatTemplateConfig` as `overrides`.
    """

    def __init__(self, folder: Path, vocab_size: int, file: Path | None = None) -> None:
        try:
            self._hf_tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.backend = self._read_backend(file or folder / "tokenizer.json")
        except Exception as error:
            raise LoadError(f"Cannot load the tokenizer in {folder}: {error}") from error
        if self.backend.get_vocab_size(with_added_tokens=False) < 16:
            raise LoadError(f"{folder} has no tokenizer files.")  # transformers then makes up an empty one
        self.vocab_size = vocab_size
        self.max_chars_per_token = max(map(len, self.backend.get_vocab()))
        self._eos_tokens = configured_eos_tokens(folder) | ({self._hf_tokenizer.eos_token_id} - {None})

        special = {i: t.content for i, t in self.backend.get_added_tokens_decoder().items() if t.special}
        self.special_tokens: dict[int, str] = special
        self._chat_templates: dict[str, ChatTemplate] = {}
        self._escapers: dict[ChatTemplate, ChatEscaper] = {}
        self._vocabularies: dict[frozenset[int], ByteVocabulary | None] = {}

    def matches(self, file: Path) -> bool:
        """Return whether a `tokenizer.json` gives every text the same tokens as this tokenizer does."""
        return _rules(self._read_backend(file)) == _rules(self.backend)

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
                template, add_special_tokens = self.chat_template(overrides), False
                text = template.apply(self._escaper(template).escape(prompt))
                backend = self._unescaping_backend if ESCAPE in text else self.backend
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

    def _read_backend(self, file: Path) -> tokenizers.Tokenizer:
        """Read a `tokenizer.json`, which has the rules that the model was trained with.

        transformers' classes replace those by their own, so its tokenizer only adds what the file lacks.
        """
        backend: tokenizers.Tokenizer = self._hf_tokenizer.backend_tokenizer
        if file.is_file():
            theirs, backend = backend, tokenizers.Tokenizer.from_file(str(file))
            known = {(token.content, token.special) for token in backend.get_added_tokens_decoder().values()}
            added = [token for _, token in sorted(theirs.get_added_tokens_decoder().items())]
            backend.add_tokens([token for token in added if (token.content, token.special) not in known])
            backend.post_processor = backend.post_processor or theirs.post_processor
            backend.decoder = backend.decoder or theirs.decoder
        backend.no_truncation()
        backend.no_padding()
        return backend

    def _escaper(self, template: ChatTemplate) -> ChatEscaper:
        """Return the escaper for the special tokens, and for the other tags that delimit a chat's blocks."""
        if template not in self._escapers:
            tags = dict(enumerate(t.content for t in possible_controls(self.backend) if not t.special))
            output_tags = {tags[index] for index in template.profile.output_format.markers(tags)}
            controls = {*self.special_tokens.values(), *output_tags, *filter(template.writes, tags.values())}
            self._escapers[template] = ChatEscaper(controls, output_tags - template.eos_texts)
        return self._escapers[template]

    @cached_property
    def _unescaping_backend(self) -> tokenizers.Tokenizer:
        return unescaping_copy(self.backend)


def _rules(backend: tokenizers.Tokenizer) -> list[Any]:
    """Return all that decides a text's tokens, without what differs between two savings of one tokenizer."""

    def essentials(entry: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entry.items() if value and key != "trim_offsets"}

    spec = json.loads(backend.to_str(), object_hook=essentials)
    parts = map(spec.get, ("added_tokens", "normalizer", "pre_tokenizer", "model"))
    return [*parts, _encode(backend, _SENTINEL, add_special_tokens=True)]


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
