"""Renders a chat into a prompt with a model's chat template."""

import inspect
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jinja2
import tokenizers
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from app.errors import InvalidRequest
from app.messages import ChatPrompt, ImageInput
from app.text.history import (
    INSTRUCTION_ROLES,
    RESULT_TAGS,
    Message,
    arrangements,
    tool_schema,
    with_tool_instructions,
)
from app.text.images import ContentFormat, probe_content_format
from app.text.template_profile import TemplateProber

# transformers treats these as its own arguments, `chat_template` among them, and not as template variables.
_RESERVED_KWARGS = {
    "messages",
    "conversations",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
}
# transformers renders templates only through a tokenizer, but that needs no vocabulary.
_RENDERER: Any = TokenizersBackend(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))
_PROBED_ROLES = (
    ("system", "user"),
    ("developer", "user"),
    ("user", "assistant", "tool"),
    ("user", "assistant"),
)
# The end of some words that lead up to a tag, or up to the closing tag after that one.
_SENTENCE = re.compile(r"[A-Za-z]+ [a-z]+[,:]? `?(<[^<>\s]*>[. ]*)?\Z")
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
    """A model's chat templates, and what goes with them."""

    default: str | None = None
    tool_use: str | None = None  # for chats with tools, if those have a template of their own
    named_tokens: dict[str, str] = field(default_factory=dict)  # the variables such as `bos_token`
    response_template: dict[str, Any] | None = None
    tool_format: str | None = None  # from the generator's config; None: detect it
    control_tokens: frozenset[str] = frozenset()  # further tokens that delimit a chat's blocks
    add_special_tokens: bool = False  # whether a chat gets a BOS as a text does, and not only the template's


class ChatTemplate:
    """A model's chat template, with the profile that probing it gave."""

    def __init__(self, config: ChatTemplateConfig, eos_texts: Collection[str]) -> None:
        self._variables = config.named_tokens
        self._default, self._with_tools = config.default, config.tool_use or config.default
        self._markup = {
            *RESULT_TAGS,
            *eos_texts,
            *config.control_tokens,
            self._variables.get("bos_token", ""),
        }
        self._content = probe_content_format(self._render_content) if self._default else ContentFormat()
        prober = TemplateProber(
            self._with_tools or "", partial(self._render_probe, self._with_tools), eos_texts
        )
        self.profile = prober.profile(config.response_template, config.tool_format)
        for template in filter(None, {self._default, self._with_tools}):
            self._markup.add(template)
            for roles in _PROBED_ROLES:
                with suppress(ValueError):
                    self._render_probe(template, [{"role": role, "content": "Probe"} for role in roles])

    def writes(self, tag: str) -> bool:
        """Return whether a tag goes around a chat's texts, and is not just mentioned in a sentence."""
        befores = (before for text in self._markup for before in text.split(tag)[:-1])
        return not all(_SENTENCE.search(before[-80:]) for before in befores)

    def apply(self, chat: ChatPrompt, placeholder: str = "") -> str:
        """Return the prompt, from the first arrangement of the messages in which the template loses none.

        `placeholder` stands for an image, if the template has nothing of its own for one.
        """
        profile, template = self.profile, self._with_tools if chat.tools else self._default
        if template is None:
            raise InvalidRequest("This model has no chat template. Use /v1/completions.", "messages")
        if reserved := sorted(_RESERVED_KWARGS & chat.template_kwargs.keys()):
            raise InvalidRequest(f"'{reserved[0]}' is not a template variable.", "chat_template_kwargs")
        messages, tools = profile.history.adapt(chat.messages), list(map(tool_schema, chat.tools))
        if not re.search("['\"]developer['\"]", template):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if tools and not profile.describes_tools:
            messages = with_tool_instructions(messages, tools, profile.call_example, profile.history)
            tools = []
        effort = _TEMPLATE_EFFORTS.get(chat.reasoning_effort or "")
        options = {"reasoning_effort": effort} if effort and profile.output_format.takes_effort else {}
        options |= chat.template_kwargs

        def render(arranged: list[Message]) -> str:
            return self._render(
                template,
                self._adapt_contents(arranged, chat.images, placeholder),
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
                kept = re.findall(r"ProbeInstruction\d+x", render(arranged_probe)) if words else []
                if set(kept) >= set(words.values()):
                    return text
                lossy = text if lossy is None else lossy
            except ValueError as error:
                errors.append(error)
        if lossy is not None:  # the template shows no message's text, so there is nothing to choose between
            return lossy
        raise InvalidRequest(
            f"The model's chat template refused the messages: {str(errors[0])[:500]}", "messages"
        )

    def _render_probe(self, template: str | None, messages: list[Message], **options: Any) -> str:
        """Render a probe and keep its text, because a template may put a tag together from pieces."""
        self._markup.add(text := self._render(template, self._adapt_contents(messages, {}), **options))
        return text

    def _render_content(self, content: Any) -> str:
        try:
            return self._render(self._default, [{"role": "user", "content": content}])
        except (ValueError, AttributeError):
            return ""

    def _adapt_contents(
        self, messages: list[Message], images: Mapping[str, ImageInput], placeholder: str = ""
    ) -> list[Message]:
        if self._content.takes_strings and not images:
            return messages
        return [self._content.adapt(message, images, placeholder) for message in messages]

    def _render(self, template: str | None, messages: list[Message], **options: Any) -> str:
        """Render messages, or raise a ValueError."""
        if template is None:
            raise ValueError("There is no template.")
        if "enable_thinking" in options and "enable_thinking" not in template:
            options.setdefault("thinking", options["enable_thinking"])  # as DeepSeek and Granite call it
        try:
            text: str = _RENDERER.apply_chat_template(
                messages, chat_template=template, tokenize=False, **self._variables | options
            )
        except _TEMPLATE_ERRORS as error:
            raise ValueError(error) from error
        return text
