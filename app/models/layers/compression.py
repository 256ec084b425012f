"""Compressed attention, which sees the latest tokens, and one pooled entry for each group of earlier ones."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from app.kernels.compressed import Chosen, CompressedKernels, EntryCache, Layout
from app.kernels.devices import upload
from app.kernels.interface import Activations, PackedWeight
from app.models.layers.batch import ForwardBatch, RMSNorm
from app.models.layers.caches import PagedEntries, RecurrentState
from app.models.layers.loader import ModuleLoader
from app.models.rope import Rope


def _layout(kernels: CompressedKernels, batch: ForwardBatch) -> Layout:
    if kernels not in batch.shared:
        batch.shared[kernels] = kernels.layout(batch.kernels, batch.spans, batch.metadata)
    return batch.shared[kernels]


@dataclass(frozen=True)
class TrailingRope:
    """A rotary embedding that turns pairs of neighbours among the last features of each head."""

    rope: Rope
    inv_freq: Tensor = field(compare=False)  # on the device
    lag: int = 0  # how far before each row its position is taken to be

    @classmethod
    def of(cls, rope: Rope, device: torch.device) -> Self:
        return cls(rope, upload(rope.inv_freq, torch.float32, device))

    def __call__(self, x: Activations, head_dim: int, batch: ForwardBatch, undo: bool = False) -> Tensor:
        """Rotate in place, and return the rows as `[rows, heads, head_dim]`."""
        if self not in batch.shared:
            angles = (batch.positions - self.lag)[:, None, None] * self.inv_freq
            batch.shared[self] = angles.cos() * self.rope.scale, angles.sin() * self.rope.scale
        cos, sin = batch.shared[self]
        heads, sin = batch.kernels.to_torch(x).view(len(x), -1, head_dim), -sin if undo else sin
        pairs = heads[..., -2 * cos.shape[2] :].unflatten(2, (-1, 2))
        even, odd = pairs.unbind(3)
        pairs.copy_(torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=3))
        return heads


@dataclass(frozen=True)
class Compressor:
    """A module that pools each group of tokens into an entry of a paged cache."""

    kernels: CompressedKernels
    kv_gate_proj: PackedWeight
    position_bias: Tensor  # [ratio, features]
    norm: RMSNorm
    rope: TrailingRope
    ring: RecurrentState
    entries: PagedEntries

    @classmethod
    def load(
        cls,
        load: ModuleLoader,
        kernels: CompressedKernels,
        dim: int,
        ratio: int,
        overlaps: bool,
        rope: TrailingRope,
    ) -> Self:
        """With `overlaps`, an entry also pools the group before its own."""
        num_groups = 1 + overlaps
        width = num_groups * dim
        return cls(
            kernels,
            load.linear(load.hidden_size, {"kv_proj": width, "gate_proj": width}),
            load.constant("position_bias", ratio, width),
            load.norm("kv_norm", dim),
            replace(rope, lag=ratio - 1),  # an entry has the position of its group's first token
            load.state(num_groups * ratio, 2 * width),
            load.entries(dim, ratio),
        )

    def __call__(self, x: Activations, batch: ForwardBatch) -> EntryCache:
        """Add the entries of the groups that are now complete to the cache, and return that."""
        k, layout = batch.kernels, _layout(self.kernels, batch)
        projected, ring = k.to_torch(batch.linear(x, self.kv_gate_proj)), k.to_torch(self.ring.slots)
        pooled = k.from_torch(self.kernels.compress(projected, ring, self.position_bias, layout))
        rotated = self.rope(batch.rms_norm(pooled, self.norm), self.entries.spec.head_dim, batch)
        self.kernels.store(rotated[:, 0], self.entries.cache, layout)
        return self.entries.cache


@dataclass(frozen=True)
class Indexer:
    """A small attention over entries of its own, whose scores choose those that the real attention reads."""

    compressor: Compressor
    q_proj: PackedWeight
    weights_proj: PackedWeight
    rope: TrailingRope
    top_k: int

    def __call__(self, x: Activations, q_latent: Activations, batch: ForwardBatch) -> Chosen:
        kernels, keys = self.compressor.kernels, self.compressor(x, batch)
        q = self.rope(batch.linear(q_latent, self.q_proj), keys.entries.shape[1], batch)
        # The model also scales the scores, which changes no choice.
        weights = batch.kernels.to_torch(batch.linear(x, self.weights_proj))
        return kernels.select(q, weights, keys, self.top_k, _layout(kernels, batch))


@dataclass(frozen=True)
class CompressedAttention:
    """Attention over a window of tokens, and over all entries or those that an `indexer` chooses."""

    compressor: Compressor
    indexer: Indexer | None
    window: RecurrentState
    sinks: Tensor

    def __call__(
        self, q: Tensor, kv: Tensor, x: Activations, q_latent: Activations, batch: ForwardBatch
    ) -> Activations:
        kernels, window = self.compressor.kernels, batch.kernels.to_torch(self.window.slots)
        cache, chosen = self.compressor(x, batch), self.indexer and self.indexer(x, q_latent, batch)
        y = kernels.attention(q, kv, window, cache, chosen, self.sinks, _layout(kernels, batch))
        return batch.kernels.from_torch(y.flatten(1))
