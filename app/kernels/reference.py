"""The reference kernels, in plain torch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from app.kernels.interface import AttentionSpec, LayerStack, LoRALayers, Span, lora_segments
from app.kernels.torch_storage import TorchKVCache, TorchStorage, TorchWeight


class ReferenceMetadata(NamedTuple):
    """The batch metadata of the reference kernels."""

    spans: Sequence[Span]
    positions: Tensor  # [num_tokens], on the host
    slots: list[Tensor]  # for each span, the cache slot of every token of its sequence
    segments: list[tuple[LoRALayers, int, int]]


class ReferenceKernels(TorchStorage):
    """The backend that defines what each kernel computes. It runs on any device, and tests the others."""

    name = "torch"
    samples_on_device = False

    def pack_lora(self, layers: LoRALayers, num_linear_ids: int) -> LoRALayers:
        pack = self.pack_vector
        return {
            linear_id: [pair._replace(lora_a=pack(pair.lora_a), lora_b=pack(pair.lora_b)) for pair in group]
            for linear_id, group in layers.items()
        }

    def capture_graphs(self, layers: LayerStack, hidden_size: int, max_model_len: int) -> LayerStack:
        return layers

    def build_metadata(self, spans: Sequence[Span]) -> ReferenceMetadata:
        def slots(span: Span) -> Tensor:
            starts = torch.tensor(span.block_table)[:, None] * self.block_size
            return (
                (starts + torch.arange(self.block_size)).flatten()[: span.start + span.length].to(self.device)
            )

        positions = torch.cat([torch.arange(span.start, span.start + span.length) for span in spans])
        return ReferenceMetadata(
            spans, positions, [slots(span) for span in spans], list(lora_segments(spans))
        )

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return weight * F.rms_norm(x.float(), weight.shape, eps=eps).to(x.dtype)

    def linear(
        self, x: Tensor, weight: TorchWeight, metadata: ReferenceMetadata, residual: Tensor | None = None
    ) -> Tensor:
        y = F.linear(x, weight.data, weight.bias)
        for lora, start, end in metadata.segments:
            for pair in lora.get(weight.linear_id, ()):
                columns = slice(pair.output_offset, pair.output_offset + len(pair.lora_b))
                y[start:end, columns] += x[start:end] @ pair.lora_a.T @ pair.lora_b.T * pair.scaling
        return y if residual is None else residual.add_(y)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def attention(
        self, qkv: Tensor, cache: TorchKVCache, metadata: ReferenceMetadata, qk_norm: Tensor | None = None
    ) -> Tensor:
        spec = cache.spec
        heads = qkv.unflatten(-1, (-1, spec.head_dim))
        q, k, v = heads.tensor_split([spec.num_heads, spec.num_heads + spec.num_kv_heads], dim=1)
        if (norms := cache.qk_norm if qk_norm is None else qk_norm) is not None:
            q, k = self.rms_norm(q, norms[0], spec.eps), self.rms_norm(k, norms[1], spec.eps)
        if cache.cos_sin is not None:
            cos_sin = cache.cos_sin[metadata.positions, None].to(qkv)
            q, k = _apply_rope(q, cos_sin), _apply_rope(k, cos_sin)

        outputs, row = [], 0
        for span, slots in zip(metadata.spans, metadata.slots, strict=True):
            rows = slice(row, row := row + span.length)
            keys, values = (_store_and_read(cache, i, new[rows], slots) for i, new in enumerate((k, v)))
            mask = torch.ones(span.length, len(slots), dtype=torch.bool, device=self.device).tril(span.start)
            if spec.sliding_window is not None:
                mask = mask.triu(span.start - spec.sliding_window + 1)
            output = _sequence_attention(q[rows], keys, values, mask, spec)
            outputs.append(output.transpose(0, 1).flatten(1))
        return torch.cat(outputs)


def _store_and_read(cache: TorchKVCache, index: int, new: Tensor, slots: Tensor) -> Tensor:
    """Write keys (0) or values (1) to the last of a sequence's `slots`, and return all of the sequence's."""
    stored, last = (cache.keys, cache.values)[index], slots[len(slots) - len(new) :]
    if cache.scales is None:
        limit = torch.finfo(stored.dtype).max
        stored[last] = new if new.dtype == stored.dtype else new.float().clamp(-limit, limit).to(stored.dtype)
        return stored[slots].to(new.dtype)
    cache.scales[last, :, index] = scales = new.float().abs().amax(dim=-1) / 127
    stored[last] = (new / scales.clamp(min=1e-30)[..., None]).round().to(torch.int8)
    return (stored[slots] * cache.scales[slots, :, index, None]).to(new.dtype)


def _sequence_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
    """Return one sequence's attention. Inputs are `[tokens, heads, head_dim]`; the output has heads first."""
    q, k, v = (each.transpose(0, 1) for each in (q, k, v))
    if spec.softcap is None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=spec.softmax_scale, enable_gqa=True)
    scores = q.unflatten(0, (spec.num_kv_heads, -1)) @ k[:, None].mT * spec.softmax_scale
    capped = spec.softcap * torch.tanh(scores.float() / spec.softcap)
    weights = capped.masked_fill(~mask, -torch.inf).softmax(dim=-1)
    return (weights.to(v.dtype) @ v[:, None]).flatten(0, 1)


def _apply_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    (cos, sin), (low, high) = cos_sin.chunk(2, dim=-1), x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
