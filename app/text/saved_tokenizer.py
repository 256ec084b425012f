"""Reads the tokenizer files that transformers saves, of which a folder may have only some."""

import json
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken
from transformers import AutoTokenizer

from app.errors import LoadError
from app.sources.tokenizer_files import TOKENIZER_CONFIG, VOCABULARY_FILES, Files

_TEMPLATE_FILES = {
    "chat_template.jinja": "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}


class SavedTokenizer:
    """One folder's tokenizer files. People edit the small ones, so those may have a byte order mark."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.config = self.read_json(TOKENIZER_CONFIG)
        if "added_tokens_decoder" not in self.config:  # only then does transformers read the older file
            self.config |= self.read_json("special_tokens_map.json")

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the object in one of the files, which is empty if that file is missing."""
        try:
            return dict(json.loads(self.files[name].read_bytes())) if name in self.files else {}
        except (TypeError, ValueError) as error:
            raise LoadError(f"Cannot read {self.files[name]}: {error}") from error

    def templates(self) -> dict[str, str]:
        """Return the chat templates by name."""
        if names := [name for name in _TEMPLATE_FILES if name in self.files]:
            return {_TEMPLATE_FILES[name]: self.files[name].read_text("utf-8-sig") for name in names}
        given = self.config.get("chat_template") or self.read_json("chat_template.json").get("chat_template")
        if isinstance(given, list):
            return {each["name"]: each["template"] for each in given}
        return given if isinstance(given, dict) else {"default": given} if given else {}

    def named_tokens(self) -> dict[str, str | None]:
        """Return the tokens such as `bos_token`. None says that there is no such token."""
        extra = self.config.get("extra_special_tokens")
        fields = self.config | (extra if isinstance(extra, dict) else {})
        named = {name: token for name, token in fields.items() if name.endswith("_token")}
        return {name: _content(token) for name, token in named.items() if not isinstance(token, bool)}

    def special_tokens(self) -> set[str]:
        """Return the texts of the named tokens, and of those that the config lists as special."""
        lists = [self.config.get(f"{kind}_special_tokens") for kind in ("extra", "additional")]
        listed = [_content(token) for tokens in lists if isinstance(tokens, list) for token in tokens]
        return set(filter(None, [*listed, *self.named_tokens().values()]))

    def added_tokens(self) -> dict[int, AddedToken]:
        """Return the added tokens whose ids are given outside `tokenizer.json`."""
        special, described = self.special_tokens(), self.config.get("added_tokens_decoder", {})
        listed = self.read_json("added_tokens.json").items()
        return {
            **{index: AddedToken(text, special=text in special) for text, index in listed},
            **{int(index): AddedToken(**fields) for index, fields in described.items()},
        }

    def load(self, default_config: dict[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
        """Load a vocabulary with transformers. Returns it and the named tokens, with their class's defaults.

        transformers' classes replace the rules of a `tokenizer.json`, though those are the ones that the
        model was trained with. So their tokenizer only adds what that file lacks.
        """
        theirs = self._load_with_transformers(default_config)
        backend: tokenizers.Tokenizer = theirs.backend_tokenizer
        if file := self.files.get("tokenizer.json"):
            rebuilt, backend = backend, tokenizers.Tokenizer.from_file(str(file))
            known = {(token.content, token.special) for token in backend.get_added_tokens_decoder().values()}
            added = [token for _, token in sorted(rebuilt.get_added_tokens_decoder().items())]
            backend.add_tokens([token for token in added if (token.content, token.special) not in known])
            backend.post_processor = backend.post_processor or rebuilt.post_processor
            backend.decoder = backend.decoder or rebuilt.decoder
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = theirs.split_special_tokens
        return backend, {name: str(token) for name, token in theirs.special_tokens_map.items()}

    def _load_with_transformers(self, default_config: dict[str, Any]) -> Any:
        """Gather the files in one folder, as they may come from two, and load them from there."""
        config = self.read_json(TOKENIZER_CONFIG) or default_config
        if "tokenizer.json" in self.files:  # that has all the rules, so no code is needed
            config = {key: value for key, value in config.items() if key != "auto_map"}
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, TOKENIZER_CONFIG).write_text(json.dumps(config))
            for name, path in self.files.items():
                if name in VOCABULARY_FILES:
                    Path(scratch, name).symlink_to(path.absolute())
                elif name in ("config.json", "special_tokens_map.json", "added_tokens.json"):
                    Path(scratch, name).write_text(json.dumps(self.read_json(name)))
            return AutoTokenizer.from_pretrained(scratch, trust_remote_code=False)


def _content(token: Any) -> str | None:
    text: str | None = token.get("content") if isinstance(token, dict) else token
    return text
