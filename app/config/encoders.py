"""The configs of embedders and rerankers, and of a user's own torch module."""

from typing import Annotated, Any, Literal, Self

from pydantic import PositiveInt, StringConstraints, model_validator

from app.config.base import BackendConfig, Section, Source


class EncoderConfig(BackendConfig):
    """The keys that embedders, rerankers and routers share."""

    quantization: Literal["int8"] | None = None
    runtime: Literal["auto", "eager", "onnx"] = "auto"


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
        if self.factory and self.quantization:
            raise ValueError(
                "'quantization' cannot be combined with a 'factory', whose module we do not know"
            )
        return self


class InputLimits(Section):
    """Limits on the number and length of an encoder's inputs."""

    max_inputs: PositiveInt = 2048
    max_length: PositiveInt | None = None
    truncate: bool = False


class EmbedderConfig(CustomModuleConfig, InputLimits):
    """A model that turns texts into vectors."""

    kind: Literal["embedder"] = "embedder"


class RerankerConfig(EncoderConfig, InputLimits):
    """A cross-encoder that scores documents against a query."""

    kind: Literal["reranker"] = "reranker"
