"""Hyper-connections, which replace the residual stream by several that lie side by side in each row."""

from dataclasses import dataclass, replace
from typing import cast

from app.kernels.compressed import CompressedKernels, StreamGates
from app.kernels.interface import Activations
from app.models.layers.batch import ForwardBatch, RMSNorm
from app.models.layers.block import Module, Sublayer
from app.models.steering import Hook, Hooks


@dataclass(frozen=True)
class HyperResidual:
    """A sublayer that runs `module` on a weighted sum of the streams, mixes them, and adds its output."""

    kernels: CompressedKernels
    gates: StreamGates
    norm: RMSNorm
    module: Module
    hook: Hook | None = None  # for the module's output, in a steered batch

    def __call__(self, x: Activations, batch: ForwardBatch) -> Activations:
        k = batch.kernels
        total, gates = self.kernels.read_streams(k.to_torch(x), self.gates)
        y = self.module(batch.rms_norm(k.from_torch(total), self.norm), batch)
        if self.hook and batch.is_steered:
            self.hook(y, batch.metadata)
        return k.from_torch(self.kernels.write_streams(k.to_torch(x), k.to_torch(y), gates))


@dataclass(frozen=True)
class HyperHead:
    """A sublayer that merges the streams into one, after the last layer."""

    kernels: CompressedKernels
    gates: StreamGates

    def __call__(self, x: Activations, batch: ForwardBatch) -> Activations:
        total, _ = self.kernels.read_streams(batch.kernels.to_torch(x), self.gates)
        return batch.kernels.from_torch(total)


@dataclass(frozen=True)
class HookedStreams:
    """A sublayer that, in a steered batch, moves every stream by as much as a hook moves their mean."""

    hook: Hook
    num_streams: int

    def __call__(self, x: Activations, batch: ForwardBatch) -> Activations:
        if batch.is_steered:
            streams = batch.kernels.to_torch(x).unflatten(1, (self.num_streams, -1))
            mean = streams.mean(1)
            moved = mean.clone()
            self.hook(batch.kernels.from_torch(moved), batch.metadata)
            streams += (moved - mean)[:, None]
        return x


def streams_with_hooks(layer: list[Sublayer], index: int, hooks: Hooks) -> list[Sublayer]:
    """Do `with_hooks` for a layer of two `HyperResidual`s."""
    attention, ffn = cast(list[HyperResidual], layer)
    hooked: list[Sublayer] = [
        replace(attention, hook=hooks.get((index, "attention"))),
        replace(ffn, hook=hooks.get((index, "ffn"))),
    ]
    if hook := hooks.get((index, "residual")):
        hooked.append(HookedStreams(hook, ffn.gates.num_streams))
    return hooked
