"""The kernels in plain torch: the definition that the fast ones are tested against. Runs on any device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from app.kernels.interface import Attention, Layers, LowRank, Span, lora_runs
from app.kernels.tensors import KvCache, Matrix, TensorStorage

Lora = dict[int, list[LowRank]]


@dataclass(frozen=True)
class Plan:
    spans: Sequence[Span]
    positions: Tensor  # [rows], on the host
    slots: list[Tensor]  # for each span, where every token of its sequence lies in the cache
    runs: list[tuple[Lora, int, int]]


class ReferenceKernels(TensorStorage):
    name = "torch"
    keeps_logits = False

    def lora(self, pairs: Mapping[int, Sequence[LowRank]], sites: int) -> Lora:
        return {
            site: [replace(pair, a=self.vector(pair.a), b=self.vector(pair.b)) for pair in group]
            for site, group in pairs.items()
        }

    def record(self, layers: Layers, width: int, positions: int) -> Layers:
        return layers

    def plan(self, spans: Sequence[Span]) -> Plan:
        def slots(span: Span) -> Tensor:
            every = torch.tensor(span.blocks)[:, None] * self.block_size + torch.arange(self.block_size)
            return every.flatten()[: span.start + span.length].to(self.device)

        positions = torch.cat([torch.arange(span.start, span.start + span.length) for span in spans])
        return Plan(spans, positions, [slots(span) for span in spans], list(lora_runs(spans)))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return weight * F.rms_norm(x.float(), weight.shape, eps=eps).to(x.dtype)

    def linear(self, x: Tensor, matrix: Matrix, plan: Plan, add_to: Tensor | None = None) -> Tensor:
        y = F.linear(x, matrix.weight, matrix.bias)
        for lora, first, end in plan.runs:
            for pair in lora.get(matrix.site, ()):
                columns = slice(pair.column, pair.column + len(pair.b))
                y[first:end, columns] += x[first:end] @ pair.a.T @ pair.b.T * pair.scale
        return y if add_to is None else add_to.add_(y)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def attend(self, qkv: Tensor, cache: KvCache, plan: Plan, qk_norm: Tensor | None = None) -> Tensor:
        shape = cache.attention
        heads = qkv.unflatten(-1, (-1, shape.head_dim))
        q, k, v = heads.tensor_split([shape.heads, shape.heads + shape.kv_heads], dim=1)
        if (norms := cache.qk_norm if qk_norm is None else qk_norm) is not None:
            q, k = self.rms_norm(q, norms[0], shape.eps), self.rms_norm(k, norms[1], shape.eps)
        if cache.rotary is not None:
            rotary = cache.rotary[plan.positions, None].to(qkv)
            q, k = _rotate(q, rotary), _rotate(k, rotary)

        outputs, row = [], 0
        for span, slots in zip(plan.spans, plan.slots, strict=True):
            rows = slice(row, row := row + span.length)
            cache.keys[slots[span.start :]] = k[rows]
            cache.values[slots[span.start :]] = v[rows]
            visible = torch.ones(span.length, len(slots), dtype=torch.bool, device=self.device).tril(
                span.start
            )
            if shape.window is not None:
                visible = visible.triu(span.start - shape.window + 1)
            query, keys, values = (
                t.transpose(0, 1) for t in (q[rows], cache.keys[slots], cache.values[slots])
            )
            outputs.append(_weigh(query, keys, values, visible, shape).transpose(0, 1).flatten(1))
        return torch.cat(outputs)


def _weigh(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, shape: Attention) -> Tensor:
    """One sequence's attention, on `[heads, tokens, head_dim]`."""
    if shape.softcap is None:
        return F.scaled_dot_product_attention(
            query, keys, values, visible, scale=shape.score_scale, enable_gqa=True
        )
    scores = query.unflatten(0, (shape.kv_heads, -1)) @ keys[:, None].mT * shape.score_scale
    capped = shape.softcap * torch.tanh(scores.float() / shape.softcap)
    weights = capped.masked_fill(~visible, -torch.inf).softmax(dim=-1)
    return (weights.to(values.dtype) @ values[:, None]).flatten(0, 1)


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    (cos, sin), (low, high) = rotary.chunk(2, dim=-1), x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
