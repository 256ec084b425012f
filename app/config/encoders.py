"""Embedders, rerankers, and a user's own torch module."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    PositiveInt,
    StringConstraints,
    model_validator,
)

from app.config.base import BackendConfig, Section, Source


class CustomModuleConfig(BackendConfig):
    """The user's own torch module. `source` then gives only the tokenizer."""

    factory: Annotated[str, StringConstraints(pattern=r"^[\w.]+:[\w.]+$")] | None = None
    factory_args: dict[str, Any] = {}
    checkpoint: Source | None = None
    checkpoint_prefix: str | None = None
    missing_keys: list[str] = []  # that the checkpoint may lack; `*` is a wildcard
    unexpected_keys: list[str] = []

    @model_validator(mode="after")
    def _each_key_needs_the_one_before(self) -> Self:
        needs = {"factory_args": "factory", "checkpoint": "factory"}
        needs |= dict.fromkeys(["checkpoint_prefix", "missing_keys", "unexpected_keys"], "checkpoint")
        for key, needed in needs.items():
            if getattr(self, key) and not getattr(self, needed):
                raise ValueError(f"'{key}' needs a '{needed}'")
        return self


class InputLimits(Section):
    max_inputs: PositiveInt = 2048
    max_length: PositiveInt | None = None
    truncate: bool = False


class EmbedderConfig(CustomModuleConfig, InputLimits):
    kind: Literal["embedder"] = "embedder"


class RerankerConfig(BackendConfig, InputLimits):
    kind: Literal["reranker"] = "reranker"
