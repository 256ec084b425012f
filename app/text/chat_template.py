"""Renders a chat into a prompt with a model's chat template."""

import inspect
import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from app.errors import InvalidRequest, LoadError
from app.messages import ChatPrompt
from app.text.history import (
    INSTRUCTION_ROLES,
    RESULT_TAGS,
    Message,
    arrangements,
    tool_schema,
    with_tool_instructions,
)
from app.text.template_profile import TemplateProber

# transformers treats these as its own arguments, `chat_template` among them, and not as template variables.
_RESERVED_KWARGS = {
    "messages",
    "conversations",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
}
_TEMPLATE_ERRORS = (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError)
_TEMPLATE_EFFORTS = {
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}


@dataclass(frozen=True)
class ChatTemplateConfig:
    """An adapter's own chat template, EOS token and response template. None means the tokenizer's."""

    template: str | None = None
    eos_token: str | None = None
    response_template: dict[str, Any] | None = None
    tool_format: str | None = None  # from the generator's config; None: detect it

    @classmethod
    def from_folder(cls, folder: Path, tool_format: str | None = None) -> "ChatTemplateConfig":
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
        return cls(template, eos_token, config.get("response_template"), tool_format)


NO_OVERRIDES = ChatTemplateConfig()


class ChatTemplate:
    """A model's chat template, with the profile that probing it gave.

    Some models have two: one for chats with tools, and one for the others.
    """

    def __init__(self, tokenizer: Any, overrides: ChatTemplateConfig, eos_texts: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._variables = {"eos_token": overrides.eos_token} if overrides.eos_token else {}
        given = overrides.template or tokenizer.chat_template
        templates = given if isinstance(given, dict) else {"default": given}
        self.source: str | None = templates.get("default") or None
        self._with_tools: str | None = templates.get("tool_use") or self.source
        shipped = overrides.response_template or getattr(tokenizer, "response_template", None)
        self.eos_texts = frozenset(eos_texts)
        self._markup = {*filter(None, templates.values()), *RESULT_TAGS, *eos_texts}
        prober = TemplateProber(self._with_tools or "", self._render_probe, eos_texts)
        self.profile = prober.profile(shipped, overrides.tool_format)
        with suppress(ValueError):
            self._render_probe([{"role": role, "content": "Probe"} for role in ("system", "user")])

    def writes(self, tag: str) -> bool:
        """Return whether a tag is among those that go around a chat's texts."""
        return any(tag in text for text in self._markup)

    def apply(self, chat: ChatPrompt) -> str:
        """Return the prompt, from the first arrangement of the messages in which the template loses none."""
        profile, template = self.profile, self._with_tools if chat.tools else self.source
        if template is None:
            raise InvalidRequest("This model has no chat template. Use /v1/completions.", "messages")
        if reserved := sorted(_RESERVED_KWARGS & chat.template_kwargs.keys()):
            raise InvalidRequest(f"'{reserved[0]}' is not a template variable.", "chat_template_kwargs")
        messages, tools = profile.history.adapt(chat.messages), list(map(tool_schema, chat.tools))
        if not re.search("['\"]developer['\"]", template):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if tools and not profile.describes_tools:
            messages, tools = (
                with_tool_instructions(messages, tools, profile.call_example, profile.history),
                [],
            )
        effort = _TEMPLATE_EFFORTS.get(chat.reasoning_effort or "")
        options = {"reasoning_effort": effort} if effort and profile.output_format.takes_effort else {}
        options |= chat.template_kwargs

        def render(arranged: list[Message]) -> str:
            return self._render(
                template,
                arranged,
                tools=tools or None,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **options,
            )

        # A template may edit a text, so a word stands in for each instruction to show whether it is kept.
        words = {i: f"ProbeInstruction{i}x" for i, m in enumerate(messages) if m["role"] in INSTRUCTION_ROLES}
        probe = [m | {"content": words[i]} if i in words else m for i, m in enumerate(messages)]
        lossy, errors = None, []
        for arranged, arranged_probe in zip(arrangements(messages), arrangements(probe), strict=True):
            try:
                text = render(arranged)
                if not words or set(re.findall(r"ProbeInstruction\d+x", render(arranged_probe))) >= {
                    *words.values()
                }:
                    return text
                lossy = text if lossy is None else lossy
            except ValueError as error:
                errors.append(error)
        if lossy is not None:  # the template shows no message's text, so there is nothing to choose between
            return lossy
        raise InvalidRequest(
            f"The model's chat template refused the messages: {str(errors[0])[:500]}", "messages"
        )

    def _render_probe(self, messages: list[Message], **options: Any) -> str:
        """Render a probe and keep its text, because a template may put a tag together from pieces."""
        self._markup.add(text := self._render(self._with_tools, messages, **options))
        return text

    def _render(self, template: str | None, messages: list[Message], **options: Any) -> str:
        """Render messages, or raise a ValueError."""
        if template is None:
            raise ValueError("There is no template.")
        if "enable_thinking" in options and "enable_thinking" not in template:
            options.setdefault("thinking", options["enable_thinking"])  # as DeepSeek and Granite call it
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, **self._variables | options
            )
        except _TEMPLATE_ERRORS as error:
            raise ValueError(error) from error
        return text
