"""The residual connection round each attention layer, MLP or recurrent layer, and its steering hooks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias, cast

from app.kernels.interface import Activations
from app.models.layers.batch import ForwardBatch, RMSNorm
from app.models.steering import Hook, Hooks

Sublayer: TypeAlias = Callable[[Activations, ForwardBatch], Activations]  # it may overwrite its input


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
        if self.post_norm is None and self.scale == 1:
            return self.module(batch.rms_norm(x, self.norm), batch, residual=x)
        x += self.output(x, batch)
        return x

    def output(self, x: Activations, batch: ForwardBatch) -> Activations:
        y = self.module(batch.rms_norm(x, self.norm), batch)
        if self.post_norm:
            return batch.rms_norm(y, self.post_norm)
        return y if self.scale == 1 else y * self.scale


class Branch(Protocol):
    """A sublayer that adds an output to the residual stream."""

    def __call__(self, x: Activations, batch: ForwardBatch) -> Activations: ...

    def output(self, x: Activations, batch: ForwardBatch) -> Activations:
        """Return what it would add to `x`."""


@dataclass(frozen=True)
class HookedBranch:
    """A sublayer that, in a steered batch, passes a branch's output through a hook before it is added."""

    branch: Branch
    hook: Hook

    def __call__(self, x: Activations, batch: ForwardBatch) -> Activations:
        if not batch.is_steered:
            return self.branch(x, batch)
        self.hook(y := self.branch.output(x, batch), batch.metadata)
        x += y
        return x


@dataclass(frozen=True)
class HookedStream:
    """A sublayer that, in a steered batch, passes the residual stream through a hook."""

    hook: Hook

    def __call__(self, x: Activations, batch: ForwardBatch) -> Activations:
        if batch.is_steered:
            self.hook(x, batch.metadata)
        return x


def with_hooks(layer: list[Sublayer], index: int, hooks: Hooks) -> list[Sublayer]:
    """Return the sublayers of layer `index` with its hooks."""
    attention, ffn, *rest = layer
    if hook := hooks.get((index, "attention")):
        attention = HookedBranch(cast(Branch, attention), hook)
    if hook := hooks.get((index, "ffn")):
        ffn = HookedBranch(cast(Branch, ffn), hook)
    if hook := hooks.get((index, "residual")):
        rest.append(HookedStream(hook))
    return [attention, ffn, *rest]
