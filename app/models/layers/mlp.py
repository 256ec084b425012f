"""The MLP of a dense model, and the mixture of experts that takes its place in a sparse one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from app.kernels.interface import SILU, Activation, Activations, GroupedWeight, PackedWeight, RoutingSpec
from app.models.layers.batch import ForwardBatch
from app.models.layers.block import Module, Residual, Sublayer
from app.models.layers.loader import ModuleLoader


@dataclass(frozen=True)
class GatedMLP:
    """A gated linear unit between two linear layers."""

    gate_up_proj: PackedWeight
    down_proj: PackedWeight
    activation: Activation = SILU

    @classmethod
    def load(cls, load: ModuleLoader, size: int, bias: bool = False, activation: Activation = SILU) -> Self:
        gate_up = load.linear(load.hidden_size, {"gate_proj": size, "up_proj": size}, bias)
        return cls(gate_up, load.linear(size, {"down_proj": load.hidden_size}, bias), activation)

    def __call__(
        self, x: Activations, batch: ForwardBatch, residual: Activations | None = None
    ) -> Activations:
        hidden = batch.kernels.glu(batch.linear(x, self.gate_up_proj), self.activation)
        return batch.linear(hidden, self.down_proj, residual)


@dataclass(frozen=True)
class Router:
    """The linear layer that chooses each token's experts."""

    weight: PackedWeight
    spec: RoutingSpec
    score_bias: Activations | None = None

    def __call__(self, x: Activations, batch: ForwardBatch) -> tuple[Activations, Activations]:
        """Return the ids of the chosen experts, and their weights."""
        return batch.kernels.select_experts(batch.linear(x, self.weight), self.spec, self.score_bias)


@dataclass(frozen=True)
class Experts:
    """A layer's experts, each of which is a `GatedMLP`."""

    gate_up_proj: GroupedWeight
    down_proj: GroupedWeight
    activation: Activation = SILU

    def prefetch(self, ids: Activations, batch: ForwardBatch) -> None:
        for weight in (self.gate_up_proj, self.down_proj):
            batch.kernels.prefetch_experts(weight, ids)

    def __call__(
        self,
        x: Activations,
        ids: Activations,
        weights: Activations,
        batch: ForwardBatch,
        residual: Activations | None = None,
    ) -> Activations:
        k = batch.kernels
        hidden = k.glu(k.grouped_linear(x, self.gate_up_proj, ids, batch.metadata), self.activation)
        return k.weighted_sum(
            k.grouped_linear(hidden, self.down_proj, ids, batch.metadata), weights, residual
        )


@dataclass
class MixtureOfExperts:
    """A router, its experts, and in some models an MLP that all tokens share."""

    router: Callable[[Activations, ForwardBatch], tuple[Activations, Activations]]  # such as a `Router`
    experts: Experts
    shared: Module | None = None
    following: "MixtureOfExperts | None" = None  # that of the next layer

    def __call__(
        self, x: Activations, batch: ForwardBatch, residual: Activations | None = None
    ) -> Activations:
        ids, weights = self.router(x, batch)
        if batch.kernels.streams_experts:
            self._prefetch(x, ids, batch)
        y = self.experts(x, ids, weights, batch, residual)
        return self.shared(x, batch, residual=y) if self.shared else y

    def _prefetch(self, x: Activations, ids: Activations, batch: ForwardBatch) -> None:
        """Fetch this layer's experts, and then those that the next layer is likely to choose.

        Hidden states change little between layers, so the next router is asked about this layer's input.
        Only the better half of its choice is fetched, because a wrong prediction takes the disk's time.
        """
        self.experts.prefetch(ids, batch)
        if self.following:
            likely, _ = self.following.router(x, batch)
            self.following.experts.prefetch(likely[:, : (likely.shape[1] + 1) // 2], batch)


def treats_rows_alone(sublayer: Sublayer) -> bool:
    """Return whether a sublayer is known to need nothing of a row but its hidden states and its adapter."""
    module = sublayer.module if isinstance(sublayer, Residual) else None
    is_routed_by_value = isinstance(module, MixtureOfExperts) and isinstance(module.router, Router)
    return is_routed_by_value or isinstance(module, GatedMLP)
