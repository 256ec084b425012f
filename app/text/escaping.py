"""Keeps the control tokens in a chat's texts as plain text, so that no text can open or close a block."""

import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import tokenizers

from app.messages import ChatPrompt
from app.text.history import INSTRUCTION_ROLES, Message

# This goes between the characters of a token. It is random, and from Unicode's private use area, so that no
# user's text contains it.
ESCAPE = "".join(chr(0xE000 + secrets.randbelow(0x1000)) for _ in range(6))
# Vocabularies also add words and runs of white space as tokens, and those delimit nothing.
_TAG = re.compile(r"[^\w\s].*\w.*[^\w\s]")


def possible_controls(backend: tokenizers.Tokenizer) -> dict[int, tokenizers.AddedToken]:
    """Return the added tokens that are special, or that look like a tag, by their ids."""
    added = backend.get_added_tokens_decoder().items()
    return {index: token for index, token in added if token.special or _TAG.fullmatch(token.content)}


def unescaping_copy(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Return a copy of a tokenizer that removes the escapes, once it has matched the control tokens."""
    spec, controls = json.loads(backend.to_str()), possible_controls(backend)
    for token in spec["added_tokens"]:
        token["normalized"] &= token["id"] not in controls
    steps = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}, spec["normalizer"]]
    spec["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
    copy = tokenizers.Tokenizer.from_str(json.dumps(spec))
    copy.encode_special_tokens = backend.encode_special_tokens
    return copy


class ChatEscaper:
    """Escapes the control tokens of one chat template.

    `output_tags` are those of them that the model writes within an answer, such as `<think>`. They stay
    tokens in the model's own earlier answers, and in the instructions that tell it how to answer.
    """

    def __init__(self, controls: frozenset[str], output_tags: set[str]) -> None:
        self._all, self._but_output_tags = _any_of(controls), _any_of(controls - output_tags)

    def escape(self, chat: ChatPrompt) -> ChatPrompt:
        tools = [
            replace(tool, description=self._value(tool.description), parameters=self._value(tool.parameters))
            for tool in chat.tools
        ]
        messages, kwargs = list(map(self._message, chat.messages)), self._value(chat.template_kwargs)
        return replace(chat, messages=messages, tools=tuple(tools), template_kwargs=kwargs)

    def _message(self, message: Message) -> Message:
        pattern = self._but_output_tags if message["role"] in ("assistant", *INSTRUCTION_ROLES) else self._all
        others: Message = self._value(message | {"content": None})
        return others | {"content": _escape(pattern, message["content"])}

    def _value(self, value: Any) -> Any:
        match value:
            case str():
                return _escape(self._all, value)
            case list():
                return list(map(self._value, value))
            case dict():
                return {self._value(key): self._value(item) for key, item in value.items()}
        return value


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts))) or "(?!)")


def _escape(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda found: ESCAPE.join(found[0]), text)
