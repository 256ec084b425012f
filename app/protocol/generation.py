"""The parameters that every generation request has, and their translation into a GenerateRequest."""

from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from app.config import SteeringScales
from app.errors import InvalidRequest
from app.messages import GenerateRequest, Prompt, SamplingParams, Target
from app.protocol.dialects import GENERATION_DEMANDS, GENERATION_HINTS, NO_OP_KEYS
from app.protocol.fields import StopString, StopStrings, TokenBudget
from app.protocol.objects import FailFastList, RequestBody, RouterFeatures, TokenIds, TruncationLength, named
from app.protocol.openai.structured_outputs import StructuredOutputFields

MAX_BIASES = 4096
MAX_TOKENS_NAMES = "max_tokens", "max_output_tokens", "max_new_tokens", "n_predict"

TokenLimit = PositiveInt | Literal[-1]  # -1: up to the server's cap or the end of the context
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenIdKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]  # the keys of a JSON object are strings
BadWord = Annotated[str, Field(pattern=r"\S", max_length=256)]
Bias = Annotated[float, Field(ge=-100, le=100)]


class BaseGenerationRequest(RequestBody, StructuredOutputFields):
    """The fields that all generation requests share.

    A sampling parameter that is left out takes the model's default, or else the default shown here.
    """

    no_op_keys = NO_OP_KEYS
    hint_keys = GENERATION_HINTS
    unsupported_keys = GENERATION_DEMANDS

    model: str
    max_tokens: Annotated[TokenLimit | None, named(*MAX_TOKENS_NAMES)] = None
    max_completion_tokens: PositiveInt | None = None  # it overrides `max_tokens`
    stop: StopString | StopStrings = Field(default=[])
    stop_sequences: StopStrings = Field(default=[])
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31, description="0 or -1: no limit")] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[
        float, Field(ge=0.01, le=100), named("repetition_penalty", "repeat_penalty")
    ] = 1.0
    repeat_last_n: Annotated[int, Field(description="Penalties always cover the whole text.")] = -1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    logit_bias: dict[TokenIdKey, Bias] = Field(default={})
    ignore_eos: bool = False
    router_features: RouterFeatures = Field(default=[])
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    steering: Annotated[SteeringScales, Field(description="The scale of each direction, by name.")] | None = (
        None
    )
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63, description="Lower is sooner.")] = 0
    min_tokens: TokenBudget = 0
    stop_token_ids: Annotated[FailFastList[NonNegativeInt], Field(max_length=1024)] = Field(default=[])
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    bad_words: Annotated[FailFastList[BadWord], Field(max_length=1024)] = Field(default=[])
    allowed_token_ids: Annotated[TokenIds, Field(max_length=2**18)] | None = None
    truncate_prompt_tokens: TruncationLength | None = None
    truncation_side: Annotated[Literal["left", "right"], named("truncation_side", "truncation_direction")] = (
        "left"
    )

    @field_validator("top_k")
    @classmethod
    def _normalize_top_k(cls, top_k: int) -> int:
        return max(top_k, 0)

    @field_validator("seed")
    @classmethod
    def _normalize_seed(cls, seed: int | None) -> int | None:
        """Take -1 for a random seed, as vLLM and llama-server do."""
        return None if seed == -1 else seed

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _check_bias_count(cls, biases: Any) -> Any:
        """Check the number of entries before pydantic validates each one."""
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise ValueError(f"It is over the limit of {MAX_BIASES} tokens")
        return biases

    def _build_request(
        self, prompt: Prompt | tuple[Prompt, ...], fingerprint: str | None, **options: Any
    ) -> GenerateRequest:
        """Build a GenerateRequest from the shared fields, and the protocol's own in `options`.

        A `fingerprint` pins the weights that may answer.
        """
        has_penalty = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        if has_penalty and self.repeat_last_n != -1:
            message = "This server does not support 'repeat_last_n'; penalties cover the whole text."
            raise InvalidRequest(f"{message} Leave it out.", "repeat_last_n")
        limit = self.max_completion_tokens or self.max_tokens
        sampling = {field.name: getattr(self, field.name) for field in fields(SamplingParams)}
        sampling["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        return GenerateRequest(
            target=Target(self.model, fingerprint),
            prompt=prompt,
            sampling=SamplingParams(**sampling),
            unset=frozenset(sampling.keys() - self.model_fields_set),
            max_tokens=None if limit == -1 else limit,
            stop=(*([self.stop] if isinstance(self.stop, str) else self.stop), *self.stop_sequences),
            constraint=self.constraint(),
            ignore_eos=self.ignore_eos,
            router_features=tuple(self.router_features),
            cache_salt=self.cache_salt,
            steering=self.steering,
            stream=self.stream,
            priority=self.priority,
            min_tokens=self.min_tokens,
            stop_token_ids=tuple(self.stop_token_ids),
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            bad_words=tuple(self.bad_words),
            allowed_token_ids=tuple(self.allowed_token_ids or ()),
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            **options,
        )
