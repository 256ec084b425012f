"""The requests and events that cross between deployments. Every wire protocol is translated into these."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from app.errors import ModelIdentityMismatch


@dataclass(frozen=True)
class Target:
    """Whom a request expects to answer it. The replica checks this where it does the work."""

    model: str
    fingerprint: str | None = None

    def check(self, loaded: str) -> None:
        if self.fingerprint not in (None, loaded):
            raise ModelIdentityMismatch(
                f"Model '{self.model}' has loaded the weights {loaded}, not the requested {self.fingerprint}."
            )


@dataclass(frozen=True)
class ModelInfo:
    """What a loaded model says about itself."""

    fingerprint: str
    device: str
    dtype: str
    runtime: str
    max_length: int
    dim: int | None = None
    labels: tuple[str, ...] = ()
    adapters: dict[str, str] = field(default_factory=dict)  # name → fingerprint
    warnings: tuple[str, ...] = ()


# Generation


@dataclass(frozen=True)
class Chat:
    """Messages as chat templates take them: each has a `role` and a string `content`."""

    messages: list[dict[str, Any]]
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True


@dataclass(frozen=True)
class Text:
    """A prompt that no template touches."""

    text: str
    add_special_tokens: bool = True


Prompt = Chat | Text | list[int]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0  # 0: no limit
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None


@dataclass(frozen=True)
class GenerateRequest:
    target: Target
    prompt: Prompt
    sampling: Sampling = Sampling()
    max_tokens: int | None = None  # None: up to the server's cap or the end of the context
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    stream: bool = True  # False: nobody is reading along, so later text may come in one piece


FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Started:
    """A generation's first event: it has left the queue and joined the batch."""

    fingerprint: str
    prompt_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Delta:
    """One or more new tokens and the text that they settle. The last delta has a `finish_reason`."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None


# Encoding


@dataclass(frozen=True)
class EmbedRequest:
    target: Target
    inputs: list[str] | list[list[int]]
    normalize: bool = True
    truncate: bool | None = None  # None: as the model's config says


@dataclass(frozen=True)
class Embeddings:
    fingerprint: str
    vectors: NDArray[np.float32]  # [inputs, dim]
    tokens: int
    truncated: int  # how many inputs were cut


@dataclass(frozen=True)
class ClassifyRequest:
    target: Target
    texts: list[str]
    truncate: bool = False


@dataclass(frozen=True)
class Classification:
    fingerprint: str
    labels: tuple[str, ...]
    probs: NDArray[np.float32]  # [texts, labels]
