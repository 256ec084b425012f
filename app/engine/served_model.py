"""What a request's model name refers to in the engine."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from app.config import GeneratorConfig, SamplingConfig
from app.errors import InvalidRequest
from app.kernels.interface import LoRAHandle
from app.messages import Prompt
from app.prompts import MAX_TRUNCATED_SIZE, check_size
from app.text.chat_template import NO_OVERRIDES, ChatTemplateConfig
from app.text.template_profile import TemplateProfile
from app.text.tokenizer import ByteVocabulary, Tokenizer

_MIN_TOKENIZE_LIMIT = 2**18  # tokens


@dataclass
class ServedModel:
    """What a request's model name refers to: the base model, alone or with one LoRA adapter.

    An adapter may have its own tokenizer, chat template, EOS tokens and sampling defaults.
    """

    fingerprint: str  # of the weights, without any steering
    config: GeneratorConfig
    context_length: int
    tokenizer: Tokenizer
    eos_tokens: frozenset[int]
    sampling_defaults: dict[str, Any]  # from `generation_config.json`
    lora: LoRAHandle | None = None
    chat_template_config: ChatTemplateConfig = NO_OVERRIDES
    directions: dict[str, str] = field(default_factory=dict)  # the hash of each, in the order of applying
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

    def encode(self, prompt: Prompt, must_fit: bool = True) -> list[int]:
        """Return a generation's token ids. One that need not fit the context is about to be truncated."""
        self._check_size(prompt, 0 if must_fit else MAX_TRUNCATED_SIZE)
        max_tokens = self.context_length if must_fit else MAX_TRUNCATED_SIZE
        return self.tokenizer.encode(prompt, self.chat_template_config, max_tokens)

    def tokenize(self, prompt: Prompt) -> list[int]:
        """Return a prompt's token ids, also if there are too many: a client may be asking just that."""
        self._check_size(prompt)
        max_tokens = max(2 * self.context_length, _MIN_TOKENIZE_LIMIT)
        return self.tokenizer.encode(prompt, self.chat_template_config, max_tokens)

    def decode(self, ids: list[int]) -> str:
        self._check_size(ids)
        return self.tokenizer.decode(ids)

    def _check_size(self, prompt: Prompt, allowance: int = 0) -> None:
        limit = max(allowance, self.context_length * self.tokenizer.max_chars_per_token)
        check_size(prompt, limit, self.context_length)


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """Return the sampling parameters in a folder's `generation_config.json`, except any out of range."""
    path = folder / "generation_config.json"
    given = json.loads(path.read_bytes()) if path.is_file() else {}
    defaults: dict[str, Any] = {}
    for key in given.keys() & SamplingConfig.model_fields:
        with suppress(ValueError):
            defaults |= SamplingConfig.model_validate({key: given[key]}).given
    return defaults
