"""Decides a generator's tokenizer, chat template, BOS, end tokens and sampling defaults from its files.

An adapter's files come before its base model's. They are read as transformers reads them, except that text
is split as `tokenizer.json` says. A GGUF file has been converted to such files, with llama-server's rules.
"""

import copy
import filecmp
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import tokenizers
from tokenizers import AddedToken

from app.config import SamplingConfig
from app.errors import LoadError
from app.sources.digests import fingerprint_by_name
from app.sources.tokenizer_files import CHATS_GET_SPECIAL_TOKENS, GENERATION_CONFIG, Files, tokenizer_files
from app.text.builtin_templates import BUILTIN_TEMPLATES
from app.text.chat_template import ChatTemplateConfig
from app.text.saved_tokenizer import SavedTokenizer
from app.text.tokenizer import Tokenizer
from app.text.vocabulary import Vocabulary

# It is part of a generator's fingerprint. Increment it when the same files would give a prompt other tokens.
_TOKENIZATION_VERSION = 3
_BYTES_PER_TOKEN = 1024  # an estimate, to count an adapter's own vocabulary in the cache's size
_UNAPPLIED_DEFAULTS = ("bad_words_ids", "begin_suppress_tokens", "min_new_tokens", "no_repeat_ngram_size")


@dataclass(frozen=True)
class GenerationDefaults:
    """What a model's `generation_config.json` says of its answers, apart from the end tokens."""

    sampling: dict[str, Any] = field(default_factory=dict)  # fields of `SamplingParams`
    suppress_tokens: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    warning: str | None = None


class TokenizerLoader:
    """Loads the tokenizer of a base model, and then those of its adapters, on several threads."""

    def __init__(self, folder: Path, vocab_size: int, tool_format: str | None = None) -> None:
        files = tokenizer_files(folder)
        self.fingerprint = fingerprint_by_name(files, tool_format, _TOKENIZATION_VERSION)
        self._saved = saved = SavedTokenizer(files | {path.name: path for path in folder.glob("config.json")})
        self._tokenizers: WeakValueDictionary[str, Tokenizer] = WeakValueDictionary()
        self._vocabularies: WeakValueDictionary[str, Vocabulary] = WeakValueDictionary()
        try:
            backend, named_tokens = saved.load({})
        except Exception as error:
            raise LoadError(f"Cannot load the tokenizer in {folder}: {error}") from error
        if backend.get_vocab_size(with_added_tokens=False) < 16:
            raise LoadError(f"{folder} has no tokenizer files.")  # transformers then makes up an empty one

        vocabulary, config = Vocabulary(backend, vocab_size), saved.read_json("config.json")
        self._generation = saved.read_json(GENERATION_CONFIG) or config
        untrained = frozenset(
            text for token, text in vocabulary.special_tokens.items() if token >= vocab_size
        )
        bare = ChatTemplateConfig(
            BUILTIN_TEMPLATES.get(config.get("model_type", "")),
            named_tokens=named_tokens,
            tool_format=tool_format,
            control_tokens=untrained,
        )
        eos_tokens = _eos_tokens(
            vocabulary, named_tokens, config, config.get("text_config"), self._generation
        )
        self.base = Tokenizer(vocabulary, _with_templates(bare, saved), eos_tokens)

    def defaults(self, adapter_files: Files | None = None) -> GenerationDefaults:
        """Return the defaults of the base model or of an adapter, without any that are out of range."""
        own = SavedTokenizer(adapter_files or {}).read_json(GENERATION_CONFIG)
        given = self._generation | ({"do_sample": True} if own.get("temperature") else {}) | own
        sampling: dict[str, Any] = {}
        for key in given.keys() & SamplingConfig.model_fields:
            with suppress(ValueError):
                sampling |= SamplingConfig.model_validate({key: given[key]}).given
        if given.get("do_sample") is False:
            sampling["temperature"] = 0.0
        suppressed, stops = (_as_list(given.get(key)) for key in ("suppress_tokens", "stop_strings"))
        unapplied = ", ".join(f"`{key}`" for key in _UNAPPLIED_DEFAULTS if given.get(key))
        warning = f"Its generation config has {unapplied}, which is not applied." if unapplied else None
        return GenerationDefaults(sampling, tuple(map(int, suppressed)), tuple(map(str, stops)), warning)

    def load(self, files: Files, vocab_size: int) -> tuple[Tokenizer, int]:
        """Return an adapter's tokenizer and the memory that it adds, which is none if it is shared."""
        base, key = self.base, fingerprint_by_name(files, vocab_size)
        if not files and vocab_size == base.vocabulary.size:
            return base, 0
        if tokenizer := self._tokenizers.get(key):
            return tokenizer, 0

        saved = SavedTokenizer(files)
        try:
            read = self._read_own if self._has_own_vocabulary(files, vocab_size) else self._extend_base
            backend, named_tokens = read(saved)
        except Exception as error:
            raise LoadError(f"Cannot load its tokenizer: {error}") from error
        vocabulary, nbytes = self._share(backend, vocab_size)
        # Trainers often add a pad token without an embedding, as no text has it.
        controls = base.controls | {named_tokens.get("pad_token", "")}
        config = _with_templates(
            replace(base.config, named_tokens=named_tokens, control_tokens=controls), saved
        )
        eos_tokens = base.eos_tokens | _eos_tokens(
            vocabulary, named_tokens, saved.read_json(GENERATION_CONFIG)
        )
        self._tokenizers[key] = tokenizer = Tokenizer(vocabulary, config, eos_tokens)
        return tokenizer, nbytes

    def _has_own_vocabulary(self, files: Files, vocab_size: int) -> bool:
        """Return whether an adapter has a whole vocabulary that is not the base's SentencePiece file."""
        if "tokenizer.json" in files or {"vocab.json", "merges.txt"} <= files.keys():
            return True
        own, bases = files.get("tokenizer.model"), self._saved.files.get("tokenizer.model")
        if own and bases:
            return not filecmp.cmp(own, bases, shallow=False)
        return bool(own) and vocab_size > self.base.vocabulary.size and "added_tokens.json" not in files

    def _read_own(self, saved: SavedTokenizer) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
        """Load an adapter's vocabulary. Without a config of its own, it has the base's class and names."""
        kind = {key: value for key, value in self._saved.config.items() if key == "tokenizer_class"}
        return saved.load(kind | self.base.config.named_tokens)

    def _extend_base(self, saved: SavedTokenizer) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
        """Return the base's vocabulary, or a copy with the tokens, BOS and EOS that an adapter adds."""
        merged = self.base.config.named_tokens | saved.named_tokens()
        named = {name: token for name, token in merged.items() if token}
        backend = _with_tokens(self.base.vocabulary.backend, saved.added_tokens())
        for text in sorted(saved.special_tokens() - {named.get("pad_token")}):
            if backend.token_to_id(text) is None:
                raise ValueError(f"no file gives the id of {text!r}. Save its tokenizer.json with it.")

        before, after = self.base.vocabulary.enclosing_texts
        bos = self._enclosing("bos_token", before, saved, named)
        eos = self._enclosing("eos_token", after, saved, named)
        return backend if (bos, eos) == (before, after) else _with_enclosing(backend, bos, eos), named

    def _enclosing(self, name: str, bases: str, saved: SavedTokenizer, named: dict[str, str]) -> str:
        """Return the BOS or EOS that an adapter adds to a text. The same flag as the base's keeps that."""
        flag = saved.config.get(f"add_{name}")
        if flag in (None, self._saved.config.get(f"add_{name}")):
            return bases
        return named.get(name, "") if flag else ""

    def _share(self, backend: tokenizers.Tokenizer, size: int) -> tuple[Vocabulary, int]:
        """Return a loaded vocabulary with the same rules, or else a new one and the memory that it takes."""
        base = self.base.vocabulary
        if backend is base.backend and size == base.size:
            return base, 0
        if (own := Vocabulary(backend, size)).rules == base.rules:
            return base, 0
        shared = self._vocabularies.setdefault(own.rules, own)
        return shared, size * _BYTES_PER_TOKEN if shared is own else 0


def _with_templates(config: ChatTemplateConfig, saved: SavedTokenizer) -> ChatTemplateConfig:
    """Put a folder's templates, and what goes with them, in the place of those in `config`."""
    templates = saved.templates()
    if default := templates.get("default") or templates.get("tool_use"):
        config = replace(
            config,
            default=default,
            tool_use=templates.get("tool_use"),
            response_template=config.response_template if default == config.default else None,
            add_special_tokens=saved.config.get(CHATS_GET_SPECIAL_TOKENS, False),
        )
    return replace(
        config,
        response_template=saved.config.get("response_template") or config.response_template,
        control_tokens=config.control_tokens.union(saved.config.get("chat_control_tokens") or ()),
    )


def _with_tokens(backend: tokenizers.Tokenizer, tokens: dict[int, AddedToken]) -> tokenizers.Tokenizer:
    """Return a tokenizer that has these tokens at these ids. It is a copy if any is new."""
    new = {index: token for index, token in tokens.items() if backend.token_to_id(token.content) != index}
    extended = copy.deepcopy(backend) if new else backend
    for index, token in sorted(new.items()):
        extended.add_tokens([token])
        if (found := extended.token_to_id(token.content)) != index:
            raise ValueError(f"it gives {token.content!r} the id {index}, where it would get {found}.")
    return extended


def _with_enclosing(backend: tokenizers.Tokenizer, bos: str, eos: str) -> tokenizers.Tokenizer:
    """Return a copy of a tokenizer that puts these tokens, which may be empty, around a text."""
    special = [(token, backend.token_to_id(token)) for token in {bos, eos} if token]
    changed, pieces = copy.deepcopy(backend), list(filter(None, [bos, "$A", eos]))
    changed.post_processor = tokenizers.processors.TemplateProcessing(pieces, special_tokens=special)
    return changed


def _eos_tokens(
    vocabulary: Vocabulary, named_tokens: dict[str, str], *configs: dict[str, Any] | None
) -> frozenset[int]:
    """Return the ids of the tokenizer's EOS token, and of those that some configs name."""
    ids = [token for config in configs for token in _as_list((config or {}).get("eos_token_id"))]
    ids.append(vocabulary.backend.token_to_id(named_tokens.get("eos_token", "")))
    return frozenset(token for token in ids if token is not None and token >= 0)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
