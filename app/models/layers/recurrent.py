"""The parts of recurrent layers, which mix tokens through a state of fixed size instead of a KV cache."""

from dataclasses import dataclass
from typing import Self

import torch

from app.kernels.interface import Activations, ScanSpec
from app.models.layers.batch import ForwardBatch
from app.models.layers.caches import RecurrentState
from app.models.layers.loader import ModuleLoader


@dataclass(frozen=True)
class CausalConv:
    """A short convolution of each feature over the latest tokens."""

    weights: Activations  # see `Kernels.causal_conv`
    state: RecurrentState
    silu: bool

    @classmethod
    def load(cls, load: ModuleLoader, features: int, taps: int, bias: bool, silu: bool = True) -> Self:
        weight = load.constant("weight", features, 1, taps)[:, 0].T
        biases = load.constant("bias", features) if bias else torch.zeros_like(weight[0])
        weights = load.kernels.from_torch(torch.cat([weight, biases[None]]))
        return cls(weights, load.state(taps - 1, features), silu)

    def __call__(self, x: Activations, batch: ForwardBatch) -> Activations:
        return batch.kernels.causal_conv(x, self.weights, self.state.slots, batch.metadata, self.silu)


@dataclass(frozen=True)
class Scan:
    """The recurrence of Mamba-2 or of the gated delta rule."""

    spec: ScanSpec
    parameters: Activations  # see `Kernels.recurrent_scan`
    state: RecurrentState

    @classmethod
    def load(cls, load: ModuleLoader, spec: ScanSpec, heads: int, key_dim: int, value_dim: int) -> Self:
        rate, dt_bias = load.constant("A_log", heads).exp(), load.constant("dt_bias", heads)
        skip = torch.zeros_like(rate) if spec.delta_rule else load.constant("D", heads)
        parameters = load.kernels.from_torch(torch.stack([rate, dt_bias, skip]))
        return cls(spec, parameters, load.state(heads, key_dim, value_dim))

    def __call__(self, qkv: Activations, gates: Activations, batch: ForwardBatch) -> Activations:
        return batch.kernels.recurrent_scan(
            qkv, gates, self.parameters, self.state.slots, self.spec, batch.metadata
        )
