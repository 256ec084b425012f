"""Runs a BERT-family encoder without padding, on sequences that are concatenated into one row.

Attention is the only layer that looks across tokens, so it alone needs to know where each sequence ends.
"""

from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from app.encoders.micro_batches import IntArray
from app.encoders.models.encoder import Encoder
from app.encoders.models.files import describe_error

PACKABLE_MODEL_TYPES = {"bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"}
ATTN_IMPLEMENTATION = "roundhouse_packed"
VARLEN_DEVICES = {"cuda"}  # where torch has FlashAttention for variable lengths


class Packing(NamedTuple):
    """The sequence boundaries of a packed batch, on both host and device so that neither has to sync."""

    seq_lens: list[int]
    cu_seqlens: torch.Tensor  # [sequences + 1] of int32


def try_packing(encoder: Encoder, matches_padded: Callable[[], bool]) -> bool:
    """Switch the encoder's attention to take `packed_inputs`, and return whether that worked.

    Unless `matches_padded` then holds, it switches back and adds a warning to the encoder.
    """
    transformer = encoder.transformer
    if transformer.config.model_type not in PACKABLE_MODEL_TYPES:
        return False
    original = transformer.config._attn_implementation
    AttentionInterface.register(ATTN_IMPLEMENTATION, _packed_attention)
    transformer.set_attn_implementation(ATTN_IMPLEMENTATION)
    try:
        if matches_padded():
            return True
        reason = "its results differ from the padded model's"
    except Exception as error:  # such as a GPU with no FlashAttention, or a module that needs a mask
        reason = describe_error(error)
    transformer.set_attn_implementation(original)
    encoder.warnings += (f"Running with padding, because the model failed without it: {reason}",)
    return False


def packed_inputs(encoder: Encoder, sequences: list[list[int]]) -> dict[str, Any]:
    """Return the transformer's keyword arguments for a packed batch."""
    seq_lens = list(map(len, sequences))
    positions = [_position_ids(ids, encoder.position_offset) for ids in sequences]
    return {
        "input_ids": encoder.to_tensor(np.concatenate(sequences))[None],
        "position_ids": encoder.to_tensor(np.concatenate(positions))[None],
        "packing": Packing(seq_lens, encoder.to_tensor(np.cumsum([0, *seq_lens])).int()),
    }


def select_cls_tokens(layers: torch.nn.Module, args: object, inputs: dict[str, Any], output: Any) -> None:
    """A forward hook that hands a classifier the first token of each sequence, as [sequences, 1, dim]."""
    if "packing" in inputs:
        output.last_hidden_state = output.last_hidden_state[0, inputs["packing"].cu_seqlens[:-1]].unsqueeze(1)


def _position_ids(ids: list[int], offset: int) -> IntArray:
    if offset == 0:
        return np.arange(len(ids))
    padding_idx = offset - 1
    counted = np.array(ids) != padding_idx  # RoBERTa skips a padding token even inside a text
    return np.where(counted, counted.cumsum() + padding_idx, padding_idx)


def _packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, head_dim], as are key and value
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    packing: Packing,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Attend within each sequence, for transformers' `AttentionInterface`."""
    attend = _flash_attention if query.device.type in VARLEN_DEVICES else _grouped_sdpa
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    return attend(q, k, v, packing, scaling)[None], None  # [1, tokens, heads, head_dim]


def _flash_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, packing: Packing, scale: float | None
) -> torch.Tensor:
    """Make one kernel call. It needs half precision, sm_80 or later, and a head size that 8 divides."""
    cu_seqlens, max_seqlen = packing.cu_seqlens, max(packing.seq_lens)
    outputs = varlen_attn(query, key, value, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, scale=scale)
    return cast(torch.Tensor, outputs)


def _grouped_sdpa(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, packing: Packing, scale: float | None
) -> torch.Tensor:
    """Make one batched call for each run of adjacent sequences that have the same length."""
    shapes = [(len(list(run)), length) for length, run in groupby(packing.seq_lens)]
    sizes = [count * length for count, length in shapes]
    outputs = []
    for shape, *parts in zip(shapes, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
        q, k, v = (part.unflatten(0, shape).transpose(1, 2) for part in parts)  # [count, heads, length, dim]
        outputs.append(scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)
