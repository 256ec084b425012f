"""From a request's prompt to token ids."""

import inspect
import json
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from app.errors import InvalidRequest, LoadError
from app.messages import Chat, Prompt, Text
from app.text import tool_prompts
from app.text.formats import Format, is_marker
from app.text.vocabulary import Vocabulary

# transformers takes these for itself, `chat_template` among them, before a template sees its variables.
_RESERVED = {
    "messages",
    "conversations",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
}


@dataclass(frozen=True)
class Dialect:
    """How an adapter was trained to be spoken to. None: as its base is."""

    template: str | None = None
    end_token: str | None = None
    response_template: dict[str, Any] | None = None

    @classmethod
    def read(cls, folder: Path) -> "Dialect":
        path, jinja = folder / "tokenizer_config.json", folder / "chat_template.jinja"
        try:
            config = json.loads(path.read_bytes()) if path.is_file() else {}
            template = (
                jinja.read_text(encoding="utf-8-sig") if jinja.is_file() else config.get("chat_template")
            )
        except ValueError as error:
            raise LoadError(f"Cannot read the tokenizer files in {folder}: {error}") from error
        if isinstance(template, list):
            template = {named["name"]: named["template"] for named in template}.get("default")
        end_token = config.get("eos_token")
        end_token = end_token["content"] if isinstance(end_token, dict) else end_token
        return cls(template, end_token, config.get("response_template"))


AS_BASE = Dialect()


class Tokenizer:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        try:
            self._library: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.backend: tokenizers.Tokenizer = self._library.backend_tokenizer
        except Exception as error:
            raise LoadError(f"Cannot load the tokenizer in {folder}: {error}") from error
        if self.backend.get_vocab_size(with_added_tokens=False) < 16:
            raise LoadError(f"{folder} has no tokenizer files.")  # transformers then makes up an empty one
        self.backend.no_truncation()
        self.backend.no_padding()
        self.vocab_size = vocab_size
        self.longest_token = max(map(len, self.backend.get_vocab()))
        self._end_tokens = declared_end_tokens(folder) | ({self._library.eos_token_id} - {None})

        control = {i: t.content for i, t in self.backend.get_added_tokens_decoder().items() if t.special}
        self._control = re.compile("|".join(map(re.escape, control.values())) or "(?!)")
        self._wedge = "".join(chr(0xE000 + secrets.randbelow(0x1000)) for _ in range(6))
        self._response_template = getattr(self._library, "response_template", None)
        marking = {i for i, text in control.items() if is_marker(text, self._response_template)}
        self.markers = frozenset(marking - self._end_tokens)
        self._vocabulary = None
        with suppress(ValueError):  # now, because it holds the GIL for a good part of a second
            self._vocabulary = Vocabulary(self.backend, vocab_size, self.markers)

    def vocabulary(self) -> Vocabulary:
        if self._vocabulary is None:
            raise InvalidRequest(
                "This model's tokens are no sequences of bytes, so it has no tools, constraints or logprobs."
            )
        return self._vocabulary

    def format(self, dialect: Dialect = AS_BASE) -> Format:
        shipped = dialect.response_template or self._response_template
        return Format.of(self.template(dialect, with_tools=True) or "", shipped)

    def encode(self, prompt: Prompt, dialect: Dialect = AS_BASE) -> list[int]:
        match prompt:
            case Text(text, add_special_tokens):
                ids = _encode(self.backend, text, add_special_tokens)
            case Chat():
                text = self._render(prompt, dialect)
                ids = _encode(self._unwedging if self._wedge in text else self.backend, text, False)
            case _:
                ids = list(prompt)
        self.check(ids, "prompt")
        return ids

    def decode(self, ids: list[int]) -> str:
        self.check(ids, "tokens")
        return str(self.backend.decode(ids, skip_special_tokens=False))

    def end_tokens(self, dialect: Dialect = AS_BASE) -> frozenset[int]:
        if dialect.end_token is None:
            return self._end_tokens
        if (own := self.backend.token_to_id(dialect.end_token)) is None:
            raise LoadError(f"Its end token {dialect.end_token!r} is not in its vocabulary.")
        return self._end_tokens | {own}

    def check(self, ids: list[int], param: str) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocab_size:
                raise InvalidRequest(
                    f"The token id {token} is not between 0 and {self.vocab_size - 1}.", param
                )

    def template(self, dialect: Dialect = AS_BASE, with_tools: bool = False) -> str | None:
        templates = dialect.template or self._library.chat_template
        if isinstance(templates, dict):
            return (with_tools and templates.get("tool_use")) or templates.get("default")
        return templates or None

    def _render(self, chat: Chat, dialect: Dialect) -> str:
        template = self.template(dialect, with_tools=bool(chat.tools))
        if template is None:
            raise InvalidRequest("This model has no chat template. Use /v1/completions.", "messages")
        if reserved := sorted(_RESERVED & chat.template_kwargs.keys()):
            raise InvalidRequest(f"'{reserved[0]}' is not a template variable.", "chat_template_kwargs")
        messages, own = (
            self._wedged(chat.messages),
            {"eos_token": dialect.end_token} if dialect.end_token else {},
        )
        if not re.search("['\"]developer['\"]", template):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]

        form, tools = self.format(dialect), self._wedged([tool_prompts.describe(tool) for tool in chat.tools])
        if form.native_tools and "tool_calls" in template:
            messages = tool_prompts.for_native_template(messages, form.calls)
        else:
            described = [] if form.native_tools else tools
            messages = tool_prompts.as_plain_turns(messages, described, self._takes_system(template))
        try:
            text: str = self._library.apply_chat_template(
                messages,
                tools=(form.native_tools and tools) or None,
                chat_template=template,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **own | self._wedged(chat.template_kwargs),
            )
        except (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise InvalidRequest(
                f"The model's chat template refused the messages: {str(error)[:500]}", "messages"
            ) from error
        return text

    def _takes_system(self, template: str) -> bool:
        probe = [{"role": "system", "content": self._wedge}, {"role": "user", "content": ""}]
        with suppress(Exception):
            return self._wedge in self._library.apply_chat_template(
                probe, chat_template=template, tokenize=False
            )
        return False

    def _wedged(self, value: Any) -> Any:
        """Drive a wedge into each control token in a caller's text, so that it opens or closes no turn."""
        match value:
            case str():
                return self._control.sub(lambda found: self._wedge.join(found[0]), value)
            case list():
                return [self._wedged(item) for item in value]
            case dict():
                return {self._wedged(key): self._wedged(item) for key, item in value.items()}
        return value

    @cached_property
    def _unwedging(self) -> tokenizers.Tokenizer:
        """The same tokenizer, but it pulls the wedges out once it has looked for control tokens."""
        spec = json.loads(self.backend.to_str())
        for token in spec["added_tokens"]:
            token["normalized"] &= not token["special"]
        steps = [{"type": "Replace", "pattern": {"String": self._wedge}, "content": ""}, spec["normalizer"]]
        spec["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
        return tokenizers.Tokenizer.from_str(json.dumps(spec))


def declared_end_tokens(folder: Path) -> frozenset[int]:
    found: list[int | None] = []
    for path in (folder / "config.json", folder / "generation_config.json"):
        ids = json.loads(path.read_bytes()).get("eos_token_id") if path.is_file() else None
        found += ids if isinstance(ids, list) else [ids]
    return frozenset(token for token in found if token is not None)


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, the batch call releases the GIL, which the engine's thread needs.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)
