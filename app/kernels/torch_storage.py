"""Stores weights and KV caches as torch tensors, for both the reference kernels and the Triton kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.kernels.devices import upload
from app.kernels.interface import AttentionSpec, PackedWeight, rounding_eps
from app.quantization.formats import Matrix, QuantizedTensor, StoredMatrix, dense, fuse

BLOCK_SIZE = 16
_DEQUANTIZED = (
    "Quantised weights are held as floats, because only the CPU and Triton kernels keep them small."
)


class TorchWeight(NamedTuple):
    """A linear layer's weight and bias."""

    data: Tensor  # [out_features, in_features]
    bias: Tensor | None
    linear_id: int


class TorchGroupedWeight(NamedTuple):
    """The weights and biases of a group of linear layers."""

    parts: list[Any]  # for adjacent outputs, each `[groups, outputs, in_features]` or else quantised
    num_groups: int
    bias: Tensor | None  # [groups, out_features]
    linear_id: int


class TorchKVCache(NamedTuple):
    """One layer's paged KV cache, with the constants that its attention needs on the device."""

    spec: AttentionSpec
    keys: Tensor  # [slots, num_kv_heads, head_dim]
    values: Tensor  # the same tensor, if the spec's `values_are_keys`
    qk_norm: Tensor | None
    cos_sin: Tensor | None
    scales: Tensor | None  # [slots, num_kv_heads, kv_parts]: in int8, those of each key and value
    sinks: Tensor | None


class TorchStorage:
    """The part of `Kernels` that only stores and copies tensors. Weights get the activations' dtype."""

    block_size = BLOCK_SIZE
    shares_kv = True
    streams_experts = False

    def __init__(self, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype | None = None) -> None:
        self.device = device
        self.activation_dtype, self.kv_dtype = dtype, kv_dtype or dtype
        self.eps = rounding_eps(dtype, self.kv_dtype)
        self.warnings: list[str] = []

    def pack_vector(self, weight: Tensor) -> Tensor:
        # Always a copy, because `weight` may be a view of the checkpoint's file.
        return weight.to(self.device, self.activation_dtype, copy=True, memory_format=torch.contiguous_format)

    def pack_weight(self, weight: Matrix, bias: Tensor | None = None, linear_id: int = 0) -> PackedWeight:
        return self._pack([weight], None if bias is None else self.pack_vector(bias), linear_id)

    def load_weight(
        self, matrices: Sequence[StoredMatrix], bias: Tensor | None = None, linear_id: int = 0
    ) -> PackedWeight:
        parts = fuse([matrix.read() for matrix in matrices])
        return self._pack(parts, None if bias is None else self.pack_vector(bias), linear_id)

    def _pack(self, parts: list[Matrix], bias: Tensor | None, linear_id: int) -> PackedWeight:
        if any(isinstance(part, QuantizedTensor) for part in parts):
            self._warn(_DEQUANTIZED)
        [whole] = fuse(list(map(dense, parts)))
        return TorchWeight(self.pack_vector(dense(whole)), bias, linear_id)

    def pack_grouped(self, weights: Tensor, linear_id: int) -> TorchGroupedWeight:
        return TorchGroupedWeight([self.pack_vector(weights)], len(weights), None, linear_id)

    def load_experts(
        self, experts: Sequence[Sequence[StoredMatrix]], bias: Tensor | None, linear_id: int
    ) -> TorchGroupedWeight:
        parts = [self._stack([matrix.read() for matrix in part]) for part in zip(*experts, strict=True)]
        return TorchGroupedWeight(
            parts, len(experts), None if bias is None else self.pack_vector(bias), linear_id
        )

    def _stack(self, matrices: list[Matrix]) -> Any:
        if any(isinstance(matrix, QuantizedTensor) for matrix in matrices):
            self._warn(_DEQUANTIZED)
        return torch.stack([self.pack_vector(dense(matrix)) for matrix in matrices])

    def prefetch_experts(self, weight: TorchGroupedWeight, ids: Tensor) -> None:
        pass

    def _warn(self, warning: str) -> None:
        self.warnings += [warning] * (warning not in self.warnings)

    def allocate_kv_cache(self, spec: AttentionSpec, num_blocks: int) -> TorchKVCache:
        shape = num_blocks * self.block_size, spec.num_kv_heads
        parts = torch.empty(spec.kv_parts, *shape, spec.head_dim, device=self.device, dtype=self.kv_dtype)
        qk_norm = None if spec.qk_norm is None else self.pack_vector(spec.qk_norm)
        cos_sin = None if spec.cos_sin is None else spec.cos_sin.to(self.device)
        has_scales = self.kv_dtype == torch.int8
        scales = parts.new_empty(*shape, spec.kv_parts, dtype=torch.float32) if has_scales else None
        sinks = None if spec.sinks is None else spec.sinks.to(self.device, torch.float32)
        return TorchKVCache(spec, parts[0], parts[-1], qk_norm, cos_sin, scales, sinks)

    def kv_block_views(self, cache: TorchKVCache) -> list[Tensor]:
        scales = [] if cache.scales is None else [cache.scales.view(self.kv_dtype)]
        parts = [cache.keys, cache.values][: cache.spec.kv_parts]
        return [slots.unflatten(0, (-1, self.block_size)) for slots in parts + scales]

    def embed(self, weight: TorchWeight, token_ids: Sequence[int]) -> Tensor:
        return self.gather_rows(weight.data, token_ids)

    def gather_rows(self, x: Tensor, indices: Sequence[int]) -> Tensor:
        return x[upload(indices, torch.long, self.device)]

    def concat(self, *parts: Tensor) -> Tensor:
        return torch.cat([part.flatten(1) for part in parts], dim=1)

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]:
        return x.cpu().float().numpy()

    def from_torch(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def to_torch(self, x: Tensor) -> Tensor:
        return x

    def rest(self) -> None:
        pass

    def stats(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        pass
