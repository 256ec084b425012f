"""The parameters that every generating route takes, and the GenerateRequest that they become."""

from abc import abstractmethod
from dataclasses import fields
from typing import Annotated, Any

from pydantic import Field, field_validator

from app.http.inputs import Body, Features
from app.messages import GenerateRequest, Prompt, Sampling, Target

MAX_BIASES = 4096
# What OpenAI's clients say about billing, storage and caching. None of it can change an answer.
OPENAI_BOOKKEEPING = frozenset({"user", "safety_identifier", "service_tier", "store"}) | {
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
}

Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]  # as the key of a JSON object
Bias = Annotated[float, Field(ge=-100, le=100)]


class GenerationBody(Body):
    """A sampling parameter that is left out has the model's default, and failing that the one shown here."""

    model: str
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31, description="0 or -1: no limit")] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    logit_bias: dict[TokenId, Bias] = Field(default={})
    ignore_eos: bool = False
    router_features: Features = Field(default=[])
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None

    @field_validator("top_k")
    @classmethod
    def _one_way_to_say_no_limit(cls, top_k: int) -> int:
        return max(top_k, 0)

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_before_reading(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise ValueError(f"It is over the limit of {MAX_BIASES} tokens")
        return biases

    @abstractmethod
    def request(self, fingerprint: str | None) -> GenerateRequest: ...

    def _request(
        self, prompt: Prompt | tuple[Prompt, ...], fingerprint: str | None, **options: Any
    ) -> GenerateRequest:
        sampling = {field.name: getattr(self, field.name) for field in fields(Sampling)}
        sampling["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        return GenerateRequest(
            target=Target(self.model, fingerprint),
            prompt=prompt,
            sampling=Sampling(**sampling),
            unset=frozenset(sampling.keys() - self.model_fields_set),
            ignore_eos=self.ignore_eos,
            router_features=tuple(self.router_features),
            cache_salt=self.cache_salt,
            stream=self.stream,
            **options,
        )
