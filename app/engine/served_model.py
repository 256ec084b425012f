"""What a request's model name refers to in the engine."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from app.config import GeneratorConfig, SamplingConfig
from app.errors import ContextLengthExceeded, InvalidRequest
from app.kernels.interface import LoRAHandle
from app.messages import ChatPrompt, Prompt, TextPrompt
from app.text.chat_template import NO_OVERRIDES, ChatTemplateConfig
from app.text.template_profile import TemplateProfile
from app.text.tokenizer import ByteVocabulary, Tokenizer

_MAX_TRUNCATED_SIZE = 2**21  # characters or tokens of an input that is to be truncated


@dataclass
class ServedModel:
    """What a request's model name refers to: the base model, alone or with one LoRA adapter.

    An adapter may have its own tokenizer, chat template, EOS tokens and sampling defaults.
    """

    fingerprint: str
    config: GeneratorConfig
    context_length: int
    tokenizer: Tokenizer
    eos_tokens: frozenset[int]
    sampling_defaults: dict[str, Any]  # from `generation_config.json`
    lora: LoRAHandle | None = None
    chat_template_config: ChatTemplateConfig = NO_OVERRIDES
    profile: TemplateProfile = field(init=False)
    marker_tokens: frozenset[int] = field(init=False)

    def __post_init__(self) -> None:
        """Probe the template and build the grammars' vocabulary now, so that no request waits for that."""
        self.profile = self.tokenizer.chat_template(self.chat_template_config).profile
        self.marker_tokens = self.tokenizer.marker_tokens(self.chat_template_config)
        self.tokenizer.byte_vocabulary(self.marker_tokens)

    def byte_vocabulary(self) -> ByteVocabulary:
        """Return the bytes of each token, or refuse the request if llguidance cannot read this tokenizer."""
        if (vocabulary := self.tokenizer.byte_vocabulary(self.marker_tokens)) is None:
            raise InvalidRequest(
                "This model's tokens are no sequences of bytes, so it has no tools, constraints or logprobs."
            )
        return vocabulary

    def encode(self, prompt: Prompt, will_truncate: bool = False) -> list[int]:
        self._check_size(prompt, _MAX_TRUNCATED_SIZE if will_truncate else 0)
        return self.tokenizer.encode(prompt, self.chat_template_config)

    def decode(self, ids: list[int]) -> str:
        self._check_size(ids)
        return self.tokenizer.decode(ids)

    def _check_size(self, prompt: Prompt, allowance: int = 0) -> None:
        """Refuse an input whose length alone shows that it cannot fit, since tokenizing megabytes is slow."""
        match prompt:
            case TextPrompt(text):
                size = len(text)
            case ChatPrompt(messages):
                calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
                size = sum(len(m["content"]) + 1 for m in messages) + len(str(calls))
                # Templates drop earlier reasoning, so a valid chat may have more of it than would fit.
                size = max(size, sum(len(message.get("reasoning_content", "")) for message in messages) // 8)
            case _:
                size = len(prompt)
        if size > max(allowance, self.context_length * self.tokenizer.max_chars_per_token):
            unit = "tokens" if isinstance(prompt, list) else "characters"
            message = f"The input has {size} {unit}, and the context holds {self.context_length} tokens."
            raise ContextLengthExceeded(message, prompt_param(prompt))


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """Return the sampling parameters in a folder's `generation_config.json`, except any out of range."""
    path = folder / "generation_config.json"
    given = json.loads(path.read_bytes()) if path.is_file() else {}
    defaults: dict[str, Any] = {}
    for key in given.keys() & SamplingConfig.model_fields:
        with suppress(ValueError):
            defaults |= SamplingConfig.model_validate({key: given[key]}).given
    return defaults


def prompt_param(prompt: Prompt) -> str:
    """Return the name of the request's field that holds this prompt."""
    return "messages" if isinstance(prompt, ChatPrompt) else "prompt"
