"""A generator and its adapters."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from app.config.base import BackendConfig, Name, SamplingConfig, Section, Source, SystemPrompt
from app.config.stages import Stages


class SpeculationConfig(Section):
    draft_model: Source | None = None  # None: look guesses up in the sequence itself
    max_draft_tokens: Annotated[int, Field(ge=1, le=15)] = 7


class DiskCacheConfig(Section):
    path: Source
    max_gb: PositiveFloat = 10


class AdapterConfig(Section):
    source: Source
    system_prompt: SystemPrompt | None = None
    max_concurrent_requests: PositiveInt | None = None


def _a_source_will_do(value: Any) -> Any:
    return value if isinstance(value, dict | AdapterConfig) else {"source": value}


class GeneratorConfig(BackendConfig):
    kind: Literal["generator"] = "generator"
    adapters: dict[Name, Annotated[AdapterConfig, BeforeValidator(_a_source_will_do)]] = {}
    adapter_dir: Source | None = None
    adapter_roots: list[Source] = []  # further folders that the load route may read
    adapter_cache_gb: PositiveFloat = 2.0
    preload: bool | list[Name] = False
    context_length: PositiveInt | None = None
    max_tokens: PositiveInt = 4096
    kv_cache_gb: PositiveFloat | None = None  # None: what is left of its share of a card, or else 1
    disk_cache: DiskCacheConfig | None = None
    runtime: Literal["auto", "torch", "triton"] = "auto"
    quantization: Literal["int8"] | None = None
    speculation: SpeculationConfig | None = None
    pipeline_stages: Stages = []
    sampling: SamplingConfig = SamplingConfig()
    thinking_sampling: SamplingConfig = SamplingConfig()

    @field_validator("speculation", mode="before")
    @classmethod
    def _on_or_off(cls, value: Any) -> Any:
        return {True: {}, False: None}[value] if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _check_what_stages_can_do(self) -> Self:
        for key, used in {"disk_cache": self.disk_cache, "speculation.draft_model": self.draft_model}.items():
            if used and self.pipeline_stages:
                raise ValueError(f"'pipeline_stages' cannot be combined with '{key}'")
        return self

    def on_stage(self, index: int) -> Self:
        own = self.pipeline_stages[index].model_dump(
            include={"device", "dtype", "threads"}, exclude_none=True
        )
        return self.model_copy(update=own)

    @property
    def draft_model(self) -> str | None:
        return self.speculation.draft_model if self.speculation else None

    @property
    def sources(self) -> dict[str, str]:
        draft = {"speculation.draft_model": self.draft_model} if self.draft_model else {}
        adapters = {f"adapters.{name}": adapter.source for name, adapter in self.adapters.items()}
        return super().sources | draft | adapters
