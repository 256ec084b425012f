"""Compressed attention, which sees the latest tokens, and one pooled entry for each group of earlier ones."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from app.kernels.compressed import CompressedKernels
from app.kernels.compressed_layout import CompressedLayout, EntryLists
from app.kernels.interface import Activations, PackedWeight
from app.models.layers.batch import ForwardBatch, RMSNorm
from app.models.layers.caches import PagedEntries, RecurrentState
from app.models.layers.loader import ModuleLoader
from app.models.rope import Rope


def _layout(batch: ForwardBatch) -> CompressedLayout:
    if CompressedLayout not in batch.shared:
        k = batch.kernels
        batch.shared[CompressedLayout] = CompressedLayout(batch.spans, k.block_size, k.device)
    layout: CompressedLayout = batch.shared[CompressedLayout]
    return layout


@dataclass(frozen=True)
class TrailingRope:
    """A rotary embedding that turns pairs of neighbours among the last features of each head."""

    rope: Rope
    lag: int = 0  # how far before each row its position is taken to be

    def __call__(self, x: Activations, head_dim: int, batch: ForwardBatch, undo: bool = False) -> Tensor:
        """Rotate in place, and return the rows as `[rows, heads, head_dim]`."""
        if self not in batch.shared:
            batch.shared[self] = self.rope.cos_sin_at(batch.positions - self.lag)[:, None].chunk(2, dim=2)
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
    cache: PagedEntries

    @classmethod
    def load(
        cls, load: ModuleLoader, kernels: CompressedKernels, dim: int, ratio: int, overlaps: bool, rope: Rope
    ) -> Self:
        """With `overlaps`, an entry also pools the group before its own."""
        num_groups = 1 + overlaps
        width = num_groups * dim
        return cls(
            kernels,
            load.linear(load.hidden_size, {"kv_proj": width, "gate_proj": width}),
            load.constant("position_bias", ratio, width),
            load.norm("kv_norm", dim),
            TrailingRope(rope, lag=ratio - 1),  # an entry has the position of its group's first token
            load.state(num_groups * ratio, 2 * width),
            load.entries(dim, ratio),
        )

    def __call__(self, x: Activations, batch: ForwardBatch) -> EntryLists:
        """Cache the entries of the groups that are now complete, and return those that each row can see."""
        k, spec, layout = batch.kernels, self.cache.spec, _layout(batch)
        projected, ring = k.to_torch(batch.linear(x, self.kv_gate_proj)), k.to_torch(self.ring.slots)
        pooled = k.from_torch(self.kernels.compress(projected, ring, self.position_bias, layout))
        rotated = self.rope(batch.rms_norm(pooled, self.norm), spec.head_dim, batch)
        self.kernels.store(rotated[:, 0], self.cache.entries, spec.ratio, layout)
        return layout.groups(spec.ratio).visible


@dataclass(frozen=True)
class Indexer:
    """A small attention over entries of its own, whose scores choose those that the real attention reads."""

    compressor: Compressor
    q_proj: PackedWeight
    weights_proj: PackedWeight
    rope: TrailingRope
    top_k: int

    def __call__(self, x: Activations, q_latent: Activations, batch: ForwardBatch) -> EntryLists:
        keys, visible = self.compressor.cache, self.compressor(x, batch)
        q = self.rope(batch.linear(q_latent, self.q_proj), keys.spec.head_dim, batch)
        # The model also scales the scores, which changes no choice.
        weights = batch.kernels.to_torch(batch.linear(x, self.weights_proj))
        return self.compressor.kernels.select(q, weights, keys.entries, visible, self.top_k)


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
        k, compressor = batch.kernels, self.compressor
        chosen = compressor(x, batch)
        if self.indexer:  # the two caches have the same slots
            chosen = self.indexer(x, q_latent, batch)
        caches = k.to_torch(self.window.slots), compressor.cache.entries
        y = compressor.kernels.attention(q, kv, *caches, chosen, self.sinks, _layout(batch))
        return k.from_torch(y.flatten(1))
