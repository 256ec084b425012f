"""Replacements for a vision tower's linear layers, attention and activations, which use every core."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from app.kernels.interface import Kernels, Span
from app.models.interface import Projection
from app.models.layers.batch import ForwardBatch
from app.models.lora_weights import LoRAWeights

TOWER_ATTENTION = "roundhouse_tower"  # the `attn_implementation` that our attention is registered under


class TowerContext:
    """The state of a tower's current run, which the tower's own code would not pass down to our layers."""

    def __init__(self, kernels: Kernels, threads: int) -> None:
        self.kernels = kernels
        # Beside the compiled kernels torch has one thread, so we share its work among threads of our own.
        self._threads = threads if kernels.name == "numba" else 1
        self._helpers = ThreadPoolExecutor(max(1, self._threads - 1), "tower")
        self.start(None, lambda: None)

    def start(self, lora: LoRAWeights | None, between_layers: Callable[[], None]) -> None:
        self._lora, self.between_layers = lora, between_layers
        self._batches: dict[int, ForwardBatch] = {}

    def batch(self, rows: int) -> ForwardBatch:
        if rows not in self._batches:
            self._batches[rows] = ForwardBatch(self.kernels, [Span(0, rows, [0], self._lora)], [])
        return self._batches[rows]

    def in_parallel(self, work: Callable[[slice], object], size: int) -> None:
        """Call `work` on each thread, with its share of `range(size)`."""
        self.kernels.rest()
        step = -(-size // self._threads)
        own, *others = (slice(start, start + step) for start in range(0, size, step))
        helpers = [self._helpers.submit(torch.inference_mode()(work), share) for share in others]
        work(own)
        for helper in helpers:
            helper.result()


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


class ParallelActivation(nn.Module):
    """An activation function whose rows are shared among the threads."""

    def __init__(self, context: TowerContext, function: nn.Module) -> None:
        super().__init__()
        self._context, self._function = context, function

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        y = torch.empty_like(rows)
        self._context.in_parallel(lambda share: y[share].copy_(self._function(rows[share])), len(rows))
        return y.view(x.shape)


def _tower_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Map `[batch, heads, tokens, head_dim]` to `[batch, tokens, heads, head_dim]`. It is not causal."""
    context: TowerContext = module.tower_context
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    output = query.new_empty(query.transpose(1, 2).shape)

    def attend(heads: slice) -> None:
        inputs = query[:, heads], key[:, heads], value[:, heads]
        attended = F.scaled_dot_product_attention(*inputs, attention_mask, scale=options.get("scaling"))
        output[:, :, heads] = attended.transpose(1, 2)

    context.in_parallel(attend, query.shape[1])
    return output, None


AttentionInterface.register(TOWER_ATTENTION, _tower_attention)
AttentionMaskInterface.register(TOWER_ATTENTION, sdpa_mask)
