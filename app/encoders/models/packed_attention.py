"""Attention over texts that lie end to end in one row, kept within each text."""

from itertools import groupby
from typing import Any, NamedTuple, cast

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

VARLEN_DEVICES = {"cuda"}  # where torch has FlashAttention for variable lengths


class Pack(NamedTuple):
    """Where the texts lie. The host and the device each have it, so that neither waits for the other."""

    lengths: list[int]
    bounds: torch.Tensor  # [texts + 1] of int32: each text's start, then the last one's end


def attend_within_texts(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, head_dim], as are key and value
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    pack: Pack,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """For the attention interface of transformers. Gives [1, tokens, heads, head_dim]."""
    attend = _in_one_call if query.device.type in VARLEN_DEVICES else _by_length
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    return attend(q, k, v, pack, scaling)[None], None


def _in_one_call(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Pack, scale: float | None
) -> torch.Tensor:
    """It raises unless it has half precision, a card of sm_80 or later, and heads of a multiple of 8."""
    longest = max(pack.lengths)
    outputs = varlen_attn(query, key, value, pack.bounds, pack.bounds, longest, longest, scale=scale)
    return cast(torch.Tensor, outputs)


def _by_length(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, pack: Pack, scale: float | None
) -> torch.Tensor:
    """Neighbours of one length attend as one batch."""
    runs = [(len(list(run)), length) for length, run in groupby(pack.lengths)]
    sizes = [texts * length for texts, length in runs]
    outputs = []
    for run, *parts in zip(runs, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
        q, k, v = (part.unflatten(0, run).transpose(1, 2) for part in parts)  # [texts, heads, length, dim]
        outputs.append(scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)
