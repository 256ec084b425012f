"""What layers remember between steps: an attention layer's keys and values, and a recurrent layer's state."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch

from app.kernels.compressed import EntryCache, EntrySpec, entry_dtype
from app.kernels.interface import NO_OVERRIDES, Activations, AttentionSpec, Kernels, KVCache, TokenOverrides
from app.models.interface import ImageBatch
from app.models.layers.batch import ForwardBatch, QKNorm
from app.models.rope import Rope


@dataclass
class PagedAttention:
    """Attention without its projections: the norms of queries and keys, RoPE, and the KV cache."""

    spec: AttentionSpec
    rope: Rope | None
    qk_norm: QKNorm | None
    kv_cache: KVCache = None  # until it is allocated
    cos_sin: torch.Tensor | None = None  # and so is this
    is_always_causal: bool = False  # also in an image whose tokens see each other in other layers

    def __call__(self, qkv: Activations, batch: ForwardBatch, qk_norm: QKNorm | None = None) -> Activations:
        overrides = self._overrides(batch, batch.images) if batch.images else NO_OVERRIDES
        return batch.attention(qkv, self.kv_cache, qk_norm or self.qk_norm, overrides)

    def _overrides(self, batch: ForwardBatch, images: ImageBatch) -> TokenOverrides:
        last_keys = None if self.is_always_causal else images.last_keys
        if images.rope_positions is None or self.rope is None or self.cos_sin is None:
            return TokenOverrides(None, last_keys)
        if self.rope not in batch.shared:
            batch.shared[self.rope] = self.rope.multi_axis_cos_sin(self.cos_sin, images.rope_positions)
        return TokenOverrides(batch.shared[self.rope], last_keys)


@dataclass
class PagedEntries:
    """The paged cache of compressed attention, which has one vector for each group of tokens."""

    spec: EntrySpec
    cache: EntryCache = field(init=False)
    blocks: torch.Tensor = field(init=False)  # the same memory by block, in the type of other KV blocks

    def allocate(self, kernels: Kernels, num_blocks: int, max_model_len: int) -> None:
        """Allocate zeros, because a block is saved to disk whole even if no group ends in it."""
        dtype = entry_dtype(kernels.kv_dtype)
        shape = num_blocks * self.spec.per_block, self.spec.head_dim * dtype.itemsize
        if kernels.device.type == "cpu":  # NumPy's zeros take memory only once they are written
            memory = torch.from_numpy(np.zeros(shape, np.uint8))
        else:
            memory = torch.zeros(shape, dtype=torch.uint8, device=kernels.device)
        self.cache = EntryCache(memory.view(dtype), self.spec.ratio, -(-max_model_len // self.spec.ratio))
        self.blocks = memory.view(num_blocks, -1).view(kernels.kv_dtype)


@dataclass
class RecurrentState:
    """A tensor that a recurrent layer keeps for each sequence, in float32. A sequence's is in one slot."""

    shape: tuple[int, ...]
    slots: Activations = field(init=False)

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.shape)

    def allocate(self, kernels: Kernels, num_slots: int) -> None:
        empty = torch.empty(num_slots, *self.shape, dtype=torch.float32, device=kernels.device)
        self.slots = kernels.from_torch(empty)
