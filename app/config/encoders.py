"""The configs of embedders and rerankers, and of a user's own torch module."""

from typing import Annotated, Any, Literal, Self

from pydantic import PositiveInt, StringConstraints, model_validator

from app.config.adapters import AdapterHostConfig
from app.config.base import BackendConfig, Section, Source


class EncoderConfig(AdapterHostConfig, BackendConfig):
    """The keys that embedders, rerankers and routers share."""

    quantization: Literal["int8"] | None = None
    runtime: Literal["auto", "eager", "onnx"] = "auto"

    @property
    def sources(self) -> dict[str, str]:
        return super().sources | self.adapter_sources

    @model_validator(mode="after")
    def _check_adapters(self) -> Self:
        for name, adapter in self.adapters.items():
            if adapter.system_prompt or adapter.steering or adapter.capture:
                raise ValueError(
                    f"'{name}' has a 'system_prompt', 'steering' or 'capture', which only a generator takes"
                )
        return self


class CustomModuleConfig(EncoderConfig):
    """The keys that load a user's own torch module. With a `factory`, `source` gives only the tokenizer."""

    factory: Annotated[str, StringConstraints(pattern=r"^[\w.]+:[\w.]+$")] | None = None
    factory_args: dict[str, Any] = {}
    checkpoint: Source | None = None
    checkpoint_prefix: str | None = None
    missing_keys: list[str] = []  # keys that the checkpoint may lack; `*` is a wildcard
    unexpected_keys: list[str] = []

    @model_validator(mode="after")
    def _check_dependent_keys(self) -> Self:
        needs = {"factory_args": "factory", "checkpoint": "factory"}
        needs |= dict.fromkeys(["checkpoint_prefix", "missing_keys", "unexpected_keys"], "checkpoint")
        for key, needed in needs.items():
            if getattr(self, key) and not getattr(self, needed):
                raise ValueError(f"'{key}' needs a '{needed}'")
        for key in ("quantization", "adapters", "adapter_dir"):
            if self.factory and getattr(self, key):
                raise ValueError(f"'{key}' cannot be combined with a 'factory', whose module we do not know")
        return self


class InputLimits(Section):
    """Limits on the number and length of an encoder's inputs."""

    max_inputs: PositiveInt = 2048
    max_length: PositiveInt | None = None
    truncate: bool = False


class EmbedderConfig(CustomModuleConfig, InputLimits):
    """A model that turns texts into vectors."""

    kind: Literal["embedder"] = "embedder"
    pooling: Literal["cls", "mean", "lasttoken", "splade"] | None = None  # None: the model's own


class RerankerConfig(EncoderConfig, InputLimits):
    """A cross-encoder that scores documents against a query, or any other sequence classifier."""

    kind: Literal["reranker"] = "reranker"
