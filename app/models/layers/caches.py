"""What layers remember between steps: an attention layer's keys and values, and a recurrent layer's state."""

import math
from dataclasses import dataclass, field

import torch

from app.kernels.interface import Activations, AttentionSpec, Kernels, KVCache
from app.models.layers.batch import ForwardBatch, QKNorm
from app.models.rope import Rope


@dataclass
class PagedAttention:
    """Attention without its projections: the norms of queries and keys, RoPE, and the KV cache."""

    spec: AttentionSpec
    rope: Rope | None
    qk_norm: QKNorm | None
    kv_cache: KVCache = None  # until it is allocated

    def __call__(self, qkv: Activations, batch: ForwardBatch) -> Activations:
        return batch.attention(qkv, self.kv_cache, self.qk_norm)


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
