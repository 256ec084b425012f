"""Replacements for a vision tower's linear layers, attention and activations, which run on our kernels."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from app.kernels.interface import GELU_TANH, AttentionSpec, Kernels, Span, TokenOverrides
from app.models.interface import Projection
from app.models.layers.batch import ForwardBatch
from app.models.lora_weights import LoRAWeights

TOWER_ATTENTION = "roundhouse_tower"  # the `attn_implementation` that our attention is registered under


class TowerContext:
    """The state of a tower's current run, which the tower's own code would not pass down to our layers."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.start(None, lambda: None)

    def start(self, lora: LoRAWeights | None, between_layers: Callable[[], None]) -> None:
        self._lora, self.between_layers = lora, between_layers
        self._batches: dict[int, ForwardBatch] = {}
        self.zeros = cache(lambda *shape: torch.zeros(shape))  # scratch space that the layers share

    def batch(self, rows: int) -> ForwardBatch:
        if rows not in self._batches:
            blocks = range(-(-rows // self.kernels.block_size))
            self._batches[rows] = ForwardBatch(self.kernels, [Span(0, rows, blocks, self._lora)], [])
        return self._batches[rows]


class TowerLinear(nn.Module):
    """A linear layer that runs on our kernels, with the current adapter."""

    def __init__(self, context: TowerContext, projection: Projection) -> None:
        super().__init__()
        self._context, self._projection = context, projection
        self.weight = torch.empty(0, dtype=context.kernels.activation_dtype)  # some towers read its dtype

    def forward(self, x: Tensor) -> Tensor:
        context, k, rows = self._context, self._context.kernels, x.flatten(0, -2)
        context.between_layers()
        y = context.batch(len(rows)).linear(k.from_torch(rows), self._projection.weight)
        return k.to_torch(y).view(*x.shape[:-1], -1)


class PatchEmbedding(TowerLinear):
    """A convolution whose stride is its size, computed as a linear layer on each patch."""

    def __init__(self, context: TowerContext, projection: Projection, size: tuple[int, ...]) -> None:
        super().__init__(context, projection)
        self._size = size

    def forward(self, x: Tensor) -> Tensor:
        for dim, size in enumerate(self._size, 2):
            x = x.unfold(dim, size, size)
        first_feature = 1 + len(self._size)
        return super().forward(x.movedim(1, first_feature).flatten(first_feature)).movedim(-1, 1)


class TowerGELU(nn.Module):
    """The tanh form of GELU, computed on the CPU kernels as a gated linear unit whose `up` is one."""

    def __init__(self, context: TowerContext) -> None:
        super().__init__()
        self._context = context

    def forward(self, x: Tensor) -> Tensor:
        k, rows, width = self._context.kernels, x.flatten(0, -2), x.shape[-1]
        gate_up = self._context.zeros(len(rows), 2 * width)
        gate_up[:, :width] = rows
        return k.to_torch(k.glu(k.from_torch(gate_up), GELU_TANH._replace(shift=1.0))).view(x.shape)


def _tower_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Run a tile's attention on the CPU kernels. It is not causal, and a mask hides only padding.

    The inputs are `[1, heads, tokens, head_dim]`, and the output is `[1, tokens, heads, head_dim]`.
    """
    context: TowerContext = module.tower_context
    [query], [key], [value] = (each.transpose(1, 2) for each in (query, key, value))
    k, (tokens, heads, head_dim) = context.kernels, query.shape
    last_keys = torch.full([tokens], tokens - 1)
    if attention_mask is not None:  # the order of the keys is free, so the hidden ones go last
        mask = attention_mask[0, 0, 0]
        is_hidden = ~mask if mask.dtype == torch.bool else mask < 0
        order = is_hidden.argsort(stable=True)
        key, value, last_keys = key[order], value[order], last_keys - is_hidden.sum()
    spec = AttentionSpec(heads, key.shape[1], head_dim, scale=options.get("scaling"))
    kv_cache = k.allocate_kv_cache(spec, -(-tokens // k.block_size))
    qkv = k.from_torch(torch.cat([query, key, value], dim=1).flatten(1))
    output = context.batch(tokens).attention(qkv, kv_cache, overrides=TokenOverrides(last_keys=last_keys))
    return k.to_torch(output).view(1, tokens, heads, head_dim), None


AttentionInterface.register(TOWER_ATTENTION, _tower_attention)
AttentionMaskInterface.register(TOWER_ATTENTION, sdpa_mask)
