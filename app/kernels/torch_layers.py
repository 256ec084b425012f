"""Experts and recurrent layers in plain torch. They are a part of the reference kernels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from app.kernels.devices import upload
from app.kernels.interface import (
    NO_STATE,
    BatchMetadata,
    RoutingSpec,
    ScanSpec,
    Span,
    lora_segments,
)
from app.kernels.torch_storage import TorchGroupedWeight, TorchStorage

SCAN_CHUNK = 64  # tokens of a recurrent layer that are computed together


class TorchLayers(TorchStorage):
    """The part of the reference kernels that computes experts and recurrent layers."""

    def select_experts(
        self, logits: Tensor, spec: RoutingSpec, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        scores = logits.float().sigmoid() if spec.sigmoid else logits.float().softmax(dim=1)
        ranking = scores if bias is None else scores + bias
        if spec.top_groups < spec.num_groups:
            groups = ranking.unflatten(1, (spec.num_groups, -1))
            worst = (
                groups.topk(2).values.sum(2).topk(spec.num_groups - spec.top_groups, largest=False).indices
            )
            ranking = groups.scatter(1, worst[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(
                1
            )
        ids = ranking.topk(spec.top_k).indices
        weights = scores.gather(1, ids)
        if spec.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + spec.eps)
        return ids, weights * spec.scale

    def grouped_linear(
        self, x: Tensor, weight: TorchGroupedWeight, ids: Tensor, metadata: BatchMetadata
    ) -> Tensor:
        y = _grouped_product(x, weight.parts, ids)
        if weight.bias is not None:
            y += weight.bias[ids.flatten()]
        inputs, outputs = x.unflatten(0, (len(ids), -1)), y.unflatten(0, ids.shape)
        for adapter, start, end in lora_segments(metadata.spans):
            for pair in adapter.get(weight.linear_id, ()):
                low_rank = inputs[start:end].flatten(0, 1)
                for matrix in (pair.lora_a, pair.lora_b):
                    low_rank = _grouped_product(low_rank, [matrix], ids[start:end] % len(matrix))
                columns = slice(pair.output_offset, pair.output_offset + low_rank.shape[1])
                outputs[start:end, :, columns] += low_rank.unflatten(0, (end - start, -1)) * pair.scaling
        return y

    def weighted_sum(self, y: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
        total = (y.unflatten(0, weights.shape) * weights[..., None]).sum(1).to(y.dtype)
        return total if residual is None else residual.add_(total)

    def causal_conv(
        self, x: Tensor, weights: Tensor, state: Tensor, metadata: BatchMetadata, silu: bool
    ) -> Tensor:
        y = torch.empty_like(x, dtype=torch.float32)
        if single := _single_tokens(metadata.spans, state):
            inputs = torch.cat([single.before, x[single.rows, None].float()], dim=1)
            y[single.rows] = (inputs * weights[:-1]).sum(1) + weights[-1]
            state[single.slots] = inputs[:, 1:]
        for rows, history, slot in _runs(metadata.spans, state):
            inputs = torch.cat([history, x[rows].float()])
            y[rows] = (inputs.unfold(0, len(weights) - 1, 1) * weights[:-1].T).sum(2) + weights[-1]
            state[slot] = inputs[len(inputs) - len(history) :]
        return (F.silu(y) if silu else y).to(x.dtype)

    def recurrent_scan(
        self,
        qkv: Tensor,
        gates: Tensor,
        parameters: Tensor,
        state: Tensor,
        spec: ScanSpec,
        metadata: BatchMetadata,
    ) -> Tensor:
        (rate, dt_bias, skip), (_, heads, key_dim, value_dim) = parameters, state.shape
        keys = qkv[:, : -heads * value_dim].float().unflatten(1, (2, -1, key_dim))
        q, k = keys.repeat_interleave(heads // spec.num_key_heads, dim=2).unbind(1)
        v = qkv[:, -heads * value_dim :].float().unflatten(1, (heads, value_dim))
        dt = F.softplus(gates[:, :heads].float() + dt_bias).clamp(spec.dt_min, spec.dt_max)
        log_decay, strength = -rate * dt, gates[:, heads:].float().sigmoid() if spec.delta_rule else dt
        if spec.delta_rule:
            q, k = (each * torch.rsqrt(each.square().sum(2, keepdim=True) + 1e-6) for each in (q, k))
            q = q * key_dim**-0.5

        y: Tensor = v * skip[:, None]
        if single := _single_tokens(metadata.spans, state):
            own = (each[single.rows] for each in (q, k, v, log_decay, strength))
            output, state[single.slots] = _scan_token(single.before, spec.delta_rule, *own)
            y.index_add_(0, single.rows, output)
        for rows, matrices, slot in _runs(metadata.spans, state):
            for start in range(rows.start, rows.stop, SCAN_CHUNK):
                chunk = slice(start, min(start + SCAN_CHUNK, rows.stop))
                by_head = (each[chunk].transpose(0, 1) for each in (q, k, v, log_decay, strength))
                output, matrices = _scan_chunk(matrices, spec.delta_rule, *by_head)
                y[chunk] += output.transpose(0, 1)
            state[slot] = matrices
        return y.flatten(1).to(qkv.dtype)


def _scan_token(
    state: Tensor, delta_rule: bool, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """Return one token's output for each of some sequences, and `state`, which it updates in place."""
    state *= log_decay.exp()[..., None, None]
    q, k, v = q[..., None, :], k[..., None, :], v[..., None, :]  # [sequences, heads, 1, features]
    state.addcmul_(k.mT, strength[..., None, None] * (v - k @ state if delta_rule else v))
    return (q @ state)[..., 0, :], state


def _scan_chunk(
    state: Tensor, delta_rule: bool, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the outputs of some tokens and the state after them. The inputs are `[heads, tokens, ...]`.

    Each token decays the state and adds the outer product of its key and an update. So an output is what is
    left of the first state, plus attention over the updates so far. Under the delta rule an update depends on
    the earlier ones, which makes a triangular system.
    """
    tokens = log_decay.shape[1]
    from_start = log_decay.cumsum(1).exp()[..., None]
    # The decay from token j to token i. A difference of two running sums would lose small values.
    between = log_decay[..., None].expand(-1, -1, tokens).tril(-1).cumsum(1).exp().tril()
    updates = strength[..., None] * (v - from_start * (k @ state) if delta_rule else v)
    if delta_rule:
        overlaps = (strength[..., None] * between * (k @ k.mT)).tril(-1) + torch.eye(tokens, device=k.device)
        updates = torch.linalg.solve_triangular(overlaps, updates, upper=False)
    output = from_start * (q @ state) + (between * (q @ k.mT)) @ updates
    return output, from_start[:, -1:] * state + (between[:, -1, :, None] * k).mT @ updates


def _grouped_product(x: Tensor, parts: list[Tensor], ids: Tensor) -> Tensor:
    """Compute `grouped_linear` without the bias and LoRA."""
    groups, order = ids.flatten().sort(stable=True)
    counts = Counter(groups.tolist())
    by_group = zip(counts, x[order // (len(order) // len(x))].split(list(counts.values())), strict=True)
    products = [torch.cat([F.linear(rows, part[group]) for part in parts], dim=1) for group, rows in by_group]
    return torch.cat(products)[order.argsort()]


class _SingleTokens(NamedTuple):
    """The spans of one token, which are computed together."""

    rows: Tensor
    before: Tensor  # a copy of their states
    slots: Tensor  # to leave their states in


def _single_tokens(spans: Sequence[Span], state: Tensor) -> _SingleTokens | None:
    ends = accumulate(span.length for span in spans)
    found = [(end - 1, *span.state_slots) for span, end in zip(spans, ends, strict=True) if span.length == 1]
    if not found:
        return None
    rows, sources, slots = upload(found, torch.long, state.device).unbind(1)
    before = state[sources]
    if any(source == NO_STATE for _, source, _ in found):
        before[sources == NO_STATE] = 0
    return _SingleTokens(rows, before, slots)


def _runs(spans: Sequence[Span], state: Tensor) -> Iterator[tuple[slice, Tensor, int]]:
    """Yield each run of a longer span's rows that end in one slot: the rows, the state before, the slot."""
    first_row = 0
    for span in spans:
        slots = span.state_slots
        ends = [end for end in range(1, span.length) if slots[end] != slots[end + 1]]
        for start, end in pairwise([0, *ends, span.length]) if span.length > 1 else ():
            before = torch.zeros_like(state[0]) if slots[start] == NO_STATE else state[slots[start]]
            yield slice(first_row + start, first_row + end), before, slots[end]
        first_row += span.length
