"""The configs of an adapter, and the keys of a model that takes adapters."""

from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveFloat, PositiveInt

from app.config.base import Name, Section, Source, SteeringScales, SystemPrompt
from app.config.capture import CaptureConfig


def _expand_capture(value: Any) -> Any:
    """Accept `true`, and `false`, which unlike None overrides the base model's setting."""
    return {"rate": int(value)} if isinstance(value, bool) else value


class AdapterConfig(Section):
    """An adapter of a generator or an encoder."""

    source: Source
    system_prompt: SystemPrompt | None = None
    max_concurrent_requests: PositiveInt | None = None
    steering: SteeringScales = {}
    ignore_base_mismatch: bool = False  # serves it although its config names another base model
    capture: Annotated[CaptureConfig | None, BeforeValidator(_expand_capture)] = None  # None: as its base


def expand_source(value: Any) -> Any:
    """Accept a bare source in place of the section of an adapter or a steering file."""
    return value if isinstance(value, dict | Section) else {"source": value}


class AdapterHostConfig(Section):
    """The keys that give a model its adapters."""

    adapters: dict[Name, Annotated[AdapterConfig, BeforeValidator(expand_source)]] = {}
    adapter_dir: Source | None = None
    adapter_roots: list[Source] = []  # more folders that adapters may be loaded from at run time
    adapter_cache_gb: PositiveFloat = 2.0
    preload: bool | list[Name] = False

    @property
    def adapter_sources(self) -> dict[str, str]:
        return {f"adapters.{name}": adapter.source for name, adapter in self.adapters.items()}
