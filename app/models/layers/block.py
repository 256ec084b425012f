"""The residual connection round each attention layer, MLP or recurrent layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from app.kernels.interface import Activations
from app.models.layers.batch import ForwardBatch, RMSNorm

Sublayer: TypeAlias = Callable[
    [Activations, ForwardBatch], Activations
]  # in place, if a CUDA graph is to replay it


class Module(Protocol):
    """A function of the hidden states. Given a `residual`, it adds its output to that in place."""

    def __call__(
        self, x: Activations, batch: ForwardBatch, residual: Activations | None = None
    ) -> Activations: ...


@dataclass(frozen=True)
class Residual:
    """A sublayer that adds `module(norm(x))` to `x`, after either a `post_norm` or a `scale`."""

    norm: RMSNorm
    module: Module
    post_norm: RMSNorm | None = None
    scale: float = 1.0

    def __call__(self, x: Activations, batch: ForwardBatch) -> Activations:
        normed = batch.rms_norm(x, self.norm)
        if self.post_norm is None and self.scale == 1:
            return self.module(normed, batch, residual=x)
        y = self.module(normed, batch)
        x += batch.rms_norm(y, self.post_norm) if self.post_norm else y * self.scale
        return x
