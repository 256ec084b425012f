"""What a request's model name refers to in the engine."""

from dataclasses import dataclass, field
from typing import NamedTuple

from app.config import GeneratorConfig
from app.engine.images.inputs import ImageReader
from app.engine.prompt_images import PromptImages
from app.errors import InvalidRequest
from app.kernels.interface import LoRAHandle
from app.messages import ChatPrompt, Prompt
from app.messages.prompts import MAX_TRUNCATED_SIZE, check_size
from app.text.loading import GenerationDefaults
from app.text.template_profile import TemplateProfile
from app.text.tokenizer import Tokenizer
from app.text.vocabulary import ByteVocabulary, Vocabulary

_MIN_TOKENIZE_LIMIT = 2**18  # tokens


class EncodedPrompt(NamedTuple):
    """A prompt as a model reads it."""

    token_ids: list[int]
    images: PromptImages | None = None


@dataclass
class ServedModel:
    """What a request's model name refers to: the base model, alone or with one LoRA adapter.

    An adapter may have its own tokenizer, chat template, EOS tokens and sampling defaults.
    """

    fingerprint: str  # of the weights, without any steering
    config: GeneratorConfig
    context_length: int
    tokenizer: Tokenizer
    defaults: GenerationDefaults = field(default_factory=GenerationDefaults)
    lora: LoRAHandle | None = None
    directions: dict[str, str] = field(default_factory=dict)  # the steering directions' digests, in order
    image_reader: ImageReader | None = None  # None if it cannot see

    def __post_init__(self) -> None:
        """Build the grammars' vocabulary now, so that no request waits for that."""
        self.vocabulary.as_bytes(self.tokenizer.marker_tokens)

    @property
    def vocabulary(self) -> Vocabulary:
        return self.tokenizer.vocabulary

    @property
    def profile(self) -> TemplateProfile:
        return self.tokenizer.template.profile

    def byte_vocabulary(self) -> ByteVocabulary:
        """Return the bytes of each token, or refuse the request if llguidance cannot read this tokenizer."""
        if (vocabulary := self.vocabulary.as_bytes(self.tokenizer.marker_tokens)) is None:
            raise InvalidRequest(
                "This model's tokens are no sequences of bytes, so it has no tools, constraints or logprobs."
            )
        return vocabulary

    def encode(self, prompt: Prompt, must_fit: bool = True, salt: str | None = None) -> EncodedPrompt:
        """Return a generation's token ids. One that need not fit the context is about to be truncated."""
        self._check_size(prompt, 0 if must_fit else MAX_TRUNCATED_SIZE)
        max_tokens = self.context_length if must_fit else MAX_TRUNCATED_SIZE
        return self._encode(prompt, max_tokens, salt)

    def tokenize(self, prompt: Prompt, salt: str | None = None) -> list[int]:
        """Return a prompt's token ids, also if there are too many: a client may be asking just that."""
        self._check_size(prompt)
        max_tokens = max(2 * self.context_length, _MIN_TOKENIZE_LIMIT)
        return self._encode(prompt, max_tokens, salt).token_ids

    def decode(self, ids: list[int]) -> str:
        self._check_size(ids)
        return self.vocabulary.decode(ids)

    def _encode(self, prompt: Prompt, max_tokens: int, salt: str | None) -> EncodedPrompt:
        if not (isinstance(prompt, ChatPrompt) and prompt.shown_images()):
            return EncodedPrompt(self.tokenizer.encode(prompt, max_tokens))
        if self.image_reader is None:
            raise InvalidRequest("The request has an image, but this model takes text only.", "messages")
        return EncodedPrompt(*self.image_reader.encode(prompt, self.tokenizer, max_tokens, salt))

    def _check_size(self, prompt: Prompt, allowance: int = 0) -> None:
        limit = max(allowance, self.context_length * self.vocabulary.max_chars_per_token)
        check_size(prompt, limit, self.context_length)
