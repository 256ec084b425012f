"""Decides a generator's tokenizer, chat template, BOS, end tokens and sampling defaults from its files.

An adapter's files come before its base model's. They are read as transformers reads them, except that text
is split as `tokenizer.json` says. A GGUF file has been converted to such files, with llama-server's rules.
"""

import json
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import tokenizers
from transformers import AutoTokenizer

from app.config import SamplingConfig
from app.errors import LoadError
from app.sources.digests import fingerprint_by_name
from app.sources.tokenizer_files import (
    CHATS_GET_SPECIAL_TOKENS,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    VOCABULARY_FILES,
    Files,
    tokenizer_files,
)
from app.text.chat_template import ChatTemplateConfig
from app.text.tokenizer import Tokenizer
from app.text.vocabulary import Vocabulary

# It is part of a generator's fingerprint. Increment it when the same files would give a prompt other tokens.
_TOKENIZATION_VERSION = 3
_BYTES_PER_TOKEN = 1024  # an estimate, to count an adapter's own vocabulary in the cache's size


@dataclass(frozen=True)
class GenerationDefaults:
    """What a model's `generation_config.json` says of its answers, apart from the end tokens."""

    sampling: dict[str, Any] = field(default_factory=dict)  # fields of `SamplingParams`
    suppress_tokens: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()


class TokenizerLoader:
    """Loads the tokenizer of a base model, and then those of its adapters, on several threads."""

    def __init__(self, folder: Path, vocab_size: int, tool_format: str | None = None) -> None:
        files = tokenizer_files(folder)
        self.fingerprint = fingerprint_by_name(files, tool_format, _TOKENIZATION_VERSION)
        self._files = files | {"config.json": folder / "config.json"}
        self._tool_format = tool_format
        config = _read_json(self._files, "config.json")
        self._generation = _read_json(files, GENERATION_CONFIG) or config
        vocabulary, template = self._read(self._files, vocab_size)
        eos_tokens = _eos_tokens(vocabulary, template, config, config.get("text_config"), self._generation)
        untrained = {text for token, text in vocabulary.special_tokens.items() if token >= vocab_size}
        self.base = Tokenizer(vocabulary, _escaping(template, untrained), eos_tokens)
        self._tokenizers: WeakValueDictionary[str, Tokenizer] = WeakValueDictionary()
        self._vocabularies: WeakValueDictionary[str, Vocabulary] = WeakValueDictionary()

    def defaults(self, adapter_files: Files | None = None) -> GenerationDefaults:
        """Return the defaults of the base model or of an adapter, without any that are out of range."""
        given = self._generation | _read_json(adapter_files or {}, GENERATION_CONFIG)
        sampling: dict[str, Any] = {}
        for key in given.keys() & SamplingConfig.model_fields:
            with suppress(ValueError):
                sampling |= SamplingConfig.model_validate({key: given[key]}).given
        if given.get("do_sample") is False:
            sampling["temperature"] = 0.0
        suppressed, stops = (_as_list(given.get(key)) for key in ("suppress_tokens", "stop_strings"))
        return GenerationDefaults(sampling, tuple(map(int, suppressed)), tuple(map(str, stops)))

    def load(self, files: Files, vocab_size: int) -> tuple[Tokenizer, int]:
        """Return an adapter's tokenizer and the memory that it adds, which is none if it is shared."""
        base, key = self.base, fingerprint_by_name(files, vocab_size)
        if not files and vocab_size == base.vocabulary.size:
            return base, 0
        if tokenizer := self._tokenizers.get(key):
            return tokenizer, 0

        vocabulary, template, nbytes = base.vocabulary, base.config, 0
        if files.keys() - {GENERATION_CONFIG} or vocab_size != vocabulary.size:
            own, template = self._read(files, vocab_size, is_adapter=True)
            if own.rules != vocabulary.rules:
                vocabulary = self._vocabularies.setdefault(own.rules, own)
                nbytes = vocab_size * _BYTES_PER_TOKEN if vocabulary is own else 0
        if not template.default:
            template = replace(base.config, named_tokens=template.named_tokens)
        elif template.default == base.config.default and not template.response_template:
            template = replace(template, response_template=base.config.response_template)
        # Trainers often add a pad token without an embedding, as no text has it.
        template = _escaping(template, {*base.controls, template.named_tokens.get("pad_token", "")})
        eos_tokens = base.eos_tokens | _eos_tokens(vocabulary, template, _read_json(files, GENERATION_CONFIG))
        self._tokenizers[key] = tokenizer = Tokenizer(vocabulary, template, eos_tokens)
        return tokenizer, nbytes

    def _read(
        self, files: Files, vocab_size: int, is_adapter: bool = False
    ) -> tuple[Vocabulary, ChatTemplateConfig]:
        """Read tokenizer files. The template is only what they have themselves, and may be none."""
        own = _read_json(files, TOKENIZER_CONFIG)
        complete, config, options = files, own, dict[str, bool]()
        if is_adapter and not (own and files.keys() & VOCABULARY_FILES):
            complete, config, options = self._complete(files, own)
        try:
            with tempfile.TemporaryDirectory() as name:
                theirs = _load_with_transformers(Path(name), complete, config, options)
            backend = _read_backend(theirs.backend_tokenizer, complete.get("tokenizer.json"), bool(options))
            if is_adapter and not files.keys() & VOCABULARY_FILES:
                _add_listed_tokens(backend, _read_json(files, "added_tokens.json"))
        except Exception as error:
            raise LoadError(f"Cannot load the tokenizer in {_folder(complete | files)}: {error}") from error
        if backend.get_vocab_size(with_added_tokens=False) < 16:  # transformers then makes up an empty one
            raise LoadError(f"{_folder(files)} has no tokenizer files.")

        given = theirs.chat_template or _read_json(files, "chat_template.json").get("chat_template")
        templates = given if isinstance(given, dict) else {"default": given}
        template = ChatTemplateConfig(
            templates.get("default") or templates.get("tool_use"),
            templates.get("tool_use"),
            {name: str(token) for name, token in theirs.special_tokens_map.items()},
            config.get("response_template"),
            self._tool_format,
            frozenset(config.get("chat_control_tokens") or ()),
            own.get(CHATS_GET_SPECIAL_TOKENS, False),
        )
        return Vocabulary(backend, vocab_size), template

    def _complete(
        self, files: Files, config: dict[str, Any]
    ) -> tuple[Files, dict[str, Any], dict[str, bool]]:
        """Fill in what an adapter's files lack of a whole tokenizer with the base's, except for a template.

        Returns the files, the tokenizer's config, and any options that change its BOS or EOS.
        """
        inherited = _read_json(self._files, TOKENIZER_CONFIG)
        names = {"config.json", "special_tokens_map.json"} if not config else {"config.json"}
        options = {}
        if not files.keys() & VOCABULARY_FILES:
            names |= {*VOCABULARY_FILES, "added_tokens.json"}
            before, after = self.base.vocabulary.enclosing_texts
            flags = {"add_bos_token": bool(before), "add_eos_token": bool(after)}
            changed = {key: config[key] for key in flags if config.get(key) not in (None, inherited.get(key))}
            options = flags | changed if changed else {}
        else:
            inherited.pop("added_tokens_decoder", None)
        inherited.pop("chat_template", None)
        inherited |= self.base.config.named_tokens | _read_json(files, "special_tokens_map.json")
        base_files = {name: path for name, path in self._files.items() if name in names}
        return base_files | files, inherited | config, options


def _load_with_transformers(
    folder: Path, files: Files, config: dict[str, Any], options: dict[str, bool]
) -> Any:
    """Gather some tokenizer files and their config in an empty folder, and load them from there."""
    for name, path in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        if name in VOCABULARY_FILES:
            (folder / name).symlink_to(path.absolute())
        elif path.is_file():  # people edit these, and some editors add a byte order mark
            (folder / name).write_text(path.read_text("utf-8-sig"), "utf-8")
    if "tokenizer.json" in files:  # that has all the rules, so no code is needed
        config = {key: value for key, value in config.items() if key != "auto_map"}
    (folder / TOKENIZER_CONFIG).write_text(json.dumps(config))
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)


def _read_backend(theirs: tokenizers.Tokenizer, file: Path | None, their_bos: bool) -> tokenizers.Tokenizer:
    """Read a `tokenizer.json`, which has the rules that the model was trained with.

    transformers' classes replace those by their own, so its tokenizer only adds what the file lacks.
    """
    backend = theirs
    if file:
        backend = tokenizers.Tokenizer.from_file(str(file))
        known = {(token.content, token.special) for token in backend.get_added_tokens_decoder().values()}
        added = [token for _, token in sorted(theirs.get_added_tokens_decoder().items())]
        backend.add_tokens([token for token in added if (token.content, token.special) not in known])
        if their_bos or not backend.post_processor:
            backend.post_processor = theirs.post_processor
        backend.decoder = backend.decoder or theirs.decoder
    backend.no_truncation()
    backend.no_padding()
    return backend


def _add_listed_tokens(backend: tokenizers.Tokenizer, ids: dict[str, int]) -> None:
    """Add the tokens of an `added_tokens.json` that are not in the vocabulary yet."""
    for token in sorted(ids, key=ids.__getitem__):
        if backend.token_to_id(token) is None:
            backend.add_tokens([token])
        if (found := backend.token_to_id(token)) != ids[token]:
            raise ValueError(
                f"added_tokens.json gives {token!r} the id {ids[token]}, but it would get {found}"
            )


def _escaping(template: ChatTemplateConfig, tokens: set[str]) -> ChatTemplateConfig:
    """Return a config under which some further tokens are plain text in a chat."""
    return replace(template, control_tokens=template.control_tokens | tokens)


def _eos_tokens(
    vocabulary: Vocabulary, template: ChatTemplateConfig, *configs: dict[str, Any] | None
) -> frozenset[int]:
    """Return the ids of the tokenizer's EOS token, and of those that some configs name."""
    named = template.named_tokens.get("eos_token")
    ids = [token for config in configs for token in _as_list((config or {}).get("eos_token_id"))]
    ids += _as_list(vocabulary.backend.token_to_id(named) if named else None)
    return frozenset(token for token in ids if token is not None and token >= 0)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _folder(files: Files) -> Path:
    return next(reversed(files.values())).parent


def _read_json(files: Files, name: str) -> dict[str, Any]:
    """Return the object in one of the files, which is empty if that file is missing."""
    if name not in files or not files[name].is_file():
        return {}
    try:
        return dict(json.loads(files[name].read_bytes()))
    except (TypeError, ValueError) as error:
        raise LoadError(f"Cannot read {files[name]}: {error}") from error
