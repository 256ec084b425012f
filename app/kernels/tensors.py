"""How weights and caches lie in torch tensors. The reference and the Triton kernels have this in common."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.devices import upload
from app.kernels.interface import Attention

BLOCK_SIZE = 16


@dataclass(frozen=True)
class Matrix:
    weight: Tensor
    bias: Tensor | None
    site: int


@dataclass(frozen=True)
class KvCache:
    attention: Attention
    keys: Tensor  # [slots, kv_heads, head_dim]
    values: Tensor
    qk_norm: Tensor | None
    rotary: Tensor | None


class TensorStorage:
    block_size = BLOCK_SIZE

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.warnings: list[str] = []

    def vector(self, weight: Tensor) -> Tensor:
        # A copy, so never a view of the checkpoint's file.
        return weight.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def matrix(
        self, weight: Tensor, bias: Tensor | None = None, site: int = 0, exact: bool = False
    ) -> Matrix:
        return Matrix(self.vector(weight), None if bias is None else self.vector(bias), site)

    def kv_cache(self, attention: Attention, blocks: int) -> KvCache:
        shape = (2, blocks * self.block_size, attention.kv_heads, attention.head_dim)
        keys, values = torch.empty(shape, device=self.device, dtype=self.dtype)
        qk_norm = None if attention.qk_norm is None else self.vector(attention.qk_norm)
        rotary = None if attention.rotary is None else attention.rotary.to(self.device)
        return KvCache(attention, keys, values, qk_norm, rotary)

    def by_block(self, cache: KvCache) -> list[Tensor]:
        return [slots.unflatten(0, (-1, self.block_size)) for slots in (cache.keys, cache.values)]

    def embed(self, table: Matrix, tokens: Sequence[int]) -> Tensor:
        return self.take(table.weight, tokens)

    def take(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        return x[upload(rows, torch.long, self.device)]

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]:
        return x.cpu().float().numpy()

    def from_torch(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def to_torch(self, x: Tensor) -> Tensor:
        return x
