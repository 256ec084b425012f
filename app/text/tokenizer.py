"""Turns prompts into token ids, which includes applying the chat template."""

import inspect
import json
import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from llguidance import LLTokenizer, TokenizerWrapper
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from app.errors import InvalidRequest, LoadError
from app.messages import ChatPrompt, Prompt, TextPrompt
from app.text.output_format import OutputFormat, is_marker_token
from app.text.tool_prompts import for_native_template, for_plain_template, tool_schema

# transformers treats these as its own arguments, `chat_template` among them, and not as template variables.
_RESERVED_KWARGS = {
    "messages",
    "conversations",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
}


@dataclass(frozen=True)
class ChatTemplateConfig:
    """An adapter's own chat template, EOS token and response template. None means the tokenizer's."""

    template: str | None = None
    eos_token: str | None = None
    response_template: dict[str, Any] | None = None

    @classmethod
    def from_folder(cls, folder: Path) -> "ChatTemplateConfig":
        path, jinja = folder / "tokenizer_config.json", folder / "chat_template.jinja"
        try:
            config = json.loads(path.read_bytes()) if path.is_file() else {}
            template = jinja.read_text("utf-8-sig") if jinja.is_file() else config.get("chat_template")
        except ValueError as error:
            raise LoadError(f"Cannot read the tokenizer files in {folder}: {error}") from error
        if isinstance(template, list):
            template = {named["name"]: named["template"] for named in template}.get("default")
        eos_token = config.get("eos_token")
        eos_token = eos_token["content"] if isinstance(eos_token, dict) else eos_token
        return cls(template, eos_token, config.get("response_template"))


NO_OVERRIDES = ChatTemplateConfig()


class ByteVocabulary:
    """The bytes of each token, which grammars and logprobs need.

    Its attributes and `__call__` are those that llguidance's `TokenizerWrapper` requires. Marker tokens
    are not declared as special, so a grammar treats one like the text that it spells.
    """

    bos_token_id = None

    def __init__(self, backend: tokenizers.Tokenizer, size: int, marker_tokens: Collection[int]) -> None:
        self._backend = backend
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
        return list(self._backend.encode(text, add_special_tokens=False).ids)


class Tokenizer:
    """A model's Hugging Face tokenizer, with chat templating and input checks.

    Adapters with the same vocabulary share one, and pass their `ChatTemplateConfig` as `overrides`.
    `marker_tokens` are the special tokens that delimit reasoning or tool calls, such as `[TOOL_CALLS]`.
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
        self._response_template = getattr(self._hf_tokenizer, "response_template", None)
        markers = {i for i, text in special.items() if is_marker_token(text, self._response_template)}
        self.marker_tokens = frozenset(markers - self._eos_tokens)
        self._byte_vocabulary = None
        with suppress(ValueError):  # built at load time, because it holds the GIL for much of a second
            self._byte_vocabulary = ByteVocabulary(self.backend, vocab_size, self.marker_tokens)

    def encode(self, prompt: Prompt, overrides: ChatTemplateConfig = NO_OVERRIDES) -> list[int]:
        """Return the token ids of a text or a chat. A prompt that is already ids is only checked."""
        match prompt:
            case TextPrompt(text, add_special_tokens):
                ids = _encode(self.backend, text, add_special_tokens)
            case ChatPrompt():
                text = self._apply_chat_template(prompt, overrides)
                backend = self._unescaping_backend if self._escape in text else self.backend
                ids = _encode(backend, text, add_special_tokens=False)
            case _:
                ids = list(prompt)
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

    def byte_vocabulary(self) -> ByteVocabulary:
        """Return the bytes of each token, or refuse the request if llguidance cannot read this tokenizer."""
        if self._byte_vocabulary is None:
            raise InvalidRequest(
                "This model's tokens are no sequences of bytes, so it has no tools, constraints or logprobs."
            )
        return self._byte_vocabulary

    def eos_tokens(self, overrides: ChatTemplateConfig = NO_OVERRIDES) -> frozenset[int]:
        """Return the ids of all tokens that end an output."""
        if overrides.eos_token is None:
            return self._eos_tokens
        if (token := self.backend.token_to_id(overrides.eos_token)) is None:
            raise LoadError(f"Its end token {overrides.eos_token!r} is not in its vocabulary.")
        return self._eos_tokens | {token}

    def chat_template(
        self, overrides: ChatTemplateConfig = NO_OVERRIDES, with_tools: bool = False
    ) -> str | None:
        """Return the template to apply. Some models have a separate one for chats with tools."""
        templates = overrides.template or self._hf_tokenizer.chat_template
        if isinstance(templates, dict):
            return (with_tools and templates.get("tool_use")) or templates.get("default")
        return templates or None

    def output_format(self, overrides: ChatTemplateConfig) -> OutputFormat:
        """Detect how the model writes reasoning and tool calls."""
        response_template = overrides.response_template or self._response_template
        return OutputFormat.detect(self.chat_template(overrides, with_tools=True) or "", response_template)

    def _apply_chat_template(self, chat: ChatPrompt, overrides: ChatTemplateConfig) -> str:
        template = self.chat_template(overrides, with_tools=bool(chat.tools))
        if template is None:
            raise InvalidRequest("This model has no chat template. Use /v1/completions.", "messages")
        if reserved := sorted(_RESERVED_KWARGS & chat.template_kwargs.keys()):
            raise InvalidRequest(f"'{reserved[0]}' is not a template variable.", "chat_template_kwargs")
        messages = self._escape_special_tokens(chat.messages)
        tools = self._escape_special_tokens([tool_schema(tool) for tool in chat.tools])
        variables = {"eos_token": overrides.eos_token} if overrides.eos_token else {}
        if not re.search("['\"]developer['\"]", template):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]

        output_format = self.output_format(overrides)
        if output_format.has_native_tools and "tool_calls" in template:
            messages = for_native_template(messages, output_format.tool_call_format)
        else:
            tools_to_describe = [] if output_format.has_native_tools else tools
            messages = for_plain_template(messages, tools_to_describe, self._supports_system_role(template))
        try:
            text: str = self._hf_tokenizer.apply_chat_template(
                messages,
                tools=tools if tools and output_format.has_native_tools else None,
                chat_template=template,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **variables | self._escape_special_tokens(chat.template_kwargs),
            )
        except (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise InvalidRequest(
                f"The model's chat template refused the messages: {str(error)[:500]}", "messages"
            ) from error
        return text

    def _supports_system_role(self, template: str) -> bool:
        """Whether the template renders a system message, rather than dropping or refusing it."""
        probe = [{"role": "system", "content": self._escape}, {"role": "user", "content": ""}]
        with suppress(Exception):
            text = self._hf_tokenizer.apply_chat_template(probe, chat_template=template, tokenize=False)
            return self._escape in text
        return False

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


def configured_eos_tokens(folder: Path) -> frozenset[int]:
    """Return the EOS token ids that a folder's `config.json` and `generation_config.json` name."""
    found: list[int | None] = []
    for path in (folder / "config.json", folder / "generation_config.json"):
        ids = json.loads(path.read_bytes()).get("eos_token_id") if path.is_file() else None
        found += ids if isinstance(ids, list) else [ids]
    return frozenset(token for token in found if token is not None)


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, the batch call releases the GIL, which the engine's thread needs.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)
