"""Finds each layer's attention settings by running the model once with an attention that records them.

Configs name sliding windows and scales in many ways, but all models pass them to transformers' attention
interface in the same way.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from app.kernels.interface import AttentionSpec, Span
from app.models.transformers.layers import ForwardContext, UnsupportedModel

_TRACING_ATTENTION = "roundhouse_trace"


@dataclass(frozen=True)
class _LazyMask:
    """An attention mask that is kept as its function from (batch, head, query, key) to visibility."""

    mask_function: Callable[..., Tensor]

    def sliding_window(self, max_model_len: int) -> int | None:
        """Return the window, tested at the start, middle and end of the context: no short text gets there."""
        keys, zero = torch.arange(max_model_len), torch.tensor(0)
        queries = keys[[0, max_model_len // 2, -2, -1], None]
        visible = self.mask_function(zero, zero, queries, keys)
        window = int(visible[-1].sum())
        if (visible != ((keys <= queries) & (keys > queries - window))).any():
            raise UnsupportedModel("its attention is neither causal nor a causal sliding window")
        return window if window < max_model_len else None


def trace_attention(model: Any, context: ForwardContext, max_model_len: int) -> list[AttentionSpec]:
    """Return a spec for each call of attention in a forward pass, in order."""
    specs: list[AttentionSpec] = []
    token_ids = torch.tensor([[0, 1]], device=context.kernels.device)
    model.set_attn_implementation(_TRACING_ATTENTION)
    with torch.inference_mode(), context.set_batch([Span(0, 2, [0])]):
        model(token_ids, use_cache=False, traced_specs=specs, max_model_len=max_model_len)
    if not specs:
        raise UnsupportedModel("its attention bypasses transformers' attention interface")
    return specs


def _tracing_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    if options.get("s_aux") is not None:
        raise UnsupportedModel("it has attention sinks")
    if not isinstance(attention_mask, _LazyMask):
        raise UnsupportedModel("it makes its own attention mask")
    if value.shape != key.shape:
        raise UnsupportedModel("its keys and values differ in size")
    spec = AttentionSpec(
        num_heads=query.shape[1],
        num_kv_heads=key.shape[1],
        head_dim=query.shape[3],
        sliding_window=attention_mask.sliding_window(options["max_model_len"]),
        scale=options.get("scaling"),
        softcap=options.get("softcap"),
    )
    options["traced_specs"].append(spec)
    return torch.zeros_like(query).transpose(1, 2).contiguous(), None


AttentionInterface.register(_TRACING_ATTENTION, _tracing_attention)
AttentionMaskInterface.register(_TRACING_ATTENTION, lambda mask_function, **_: _LazyMask(mask_function))
