"""The reference kernels, in plain torch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from app.kernels.devices import upload
from app.kernels.interface import (
    NO_OVERRIDES,
    SILU,
    Activation,
    AttentionSpec,
    LayerStack,
    LoRALayers,
    LoRALayerWeights,
    Span,
    TokenOverrides,
    lora_segments,
    steering_scales,
    window_spans,
)
from app.kernels.torch_layers import TorchLayers
from app.kernels.torch_storage import BLOCK_SIZE, TorchKVCache, TorchWeight


class ReferenceMetadata(NamedTuple):
    """The batch metadata of the reference kernels."""

    spans: Sequence[Span]
    segments: list[tuple[LoRALayers, int, int]]
    positions: Tensor
    rope_positions: Tensor
    steering: Tensor | None  # see `steering_scales`


class ReferenceKernels(TorchLayers):
    """The backend that defines what each kernel computes. It runs on any device, and tests the others."""

    name = "torch"
    samples_on_device = False

    def pack_lora(self, layers: LoRALayers, num_linear_ids: int) -> LoRALayers:
        def pack(pair: LoRALayerWeights) -> LoRALayerWeights:
            a, b = self.pack_vector(pair.lora_a), self.pack_vector(pair.lora_b)
            dora = None if pair.dora is None else pair.dora.to(self.device, torch.float32)
            return pair._replace(lora_a=a, lora_b=b, dora=dora)

        return {linear_id: list(map(pack, pairs)) for linear_id, pairs in layers.items()}

    def capture_graphs(
        self, layers: LayerStack, hidden_size: int, max_model_len: int, num_directions: int = 0
    ) -> LayerStack:
        return layers

    def build_metadata(self, spans: Sequence[Span]) -> ReferenceMetadata:
        scales = steering_scales(spans)
        steering = None if scales is None else upload(scales, torch.float32, self.device)
        rows = np.concatenate([np.arange(span.start, span.start + span.length) for span in spans])
        offsets = np.repeat([span.rope_offset for span in spans], [span.length for span in spans])
        positions, rope_positions = upload(np.stack([rows, rows + offsets]), torch.long, self.device)
        return ReferenceMetadata(spans, list(lora_segments(spans)), positions, rope_positions, steering)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _rms_norm(x, weight, eps)

    def linear(
        self, x: Tensor, weight: TorchWeight, metadata: ReferenceMetadata, residual: Tensor | None = None
    ) -> Tensor:
        y = F.linear(x, weight.data, weight.bias)
        for lora, start, end in metadata.segments:
            for pair in lora.get(weight.linear_id, ()):
                columns = slice(pair.output_offset, pair.output_offset + len(pair.lora_b))
                y[start:end, columns] += x[start:end] @ pair.lora_a.T @ pair.lora_b.T * pair.scaling
                if pair.dora is not None:
                    y[start:end, columns].mul_(pair.dora[0]).add_(pair.dora[1])
        return y if residual is None else residual.add_(y)

    def glu(self, gate_up: Tensor, activation: Activation = SILU) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        if activation == SILU:
            return F.silu(gate) * up
        slope, cubic, shift, limit, sigmoid_only = activation
        gate, up = gate.float().clamp(max=limit), up.float().clamp(-limit, limit)
        gated = torch.sigmoid(gate * (slope + cubic * gate * gate)) * (up + shift)
        return (gated if sigmoid_only else gate * gated).to(gate_up.dtype)

    def steer(self, y: Tensor, directions: Tensor, metadata: ReferenceMetadata, project: bool) -> None:
        assert metadata.steering is not None
        if not project:
            y += metadata.steering @ directions
            return
        rows = y.float()
        for direction, scales in zip(directions, metadata.steering.T, strict=True):
            rows = rows.addr(scales * (rows @ direction), direction, alpha=-1)
        y.copy_(rows)

    def attention(
        self,
        qkv: Tensor,
        cache: TorchKVCache,
        metadata: ReferenceMetadata,
        qk_norm: Tensor | None = None,
        overrides: TokenOverrides = NO_OVERRIDES,
    ) -> Tensor:
        return _attention(qkv, cache, metadata, qk_norm, overrides)


def _attention(
    qkv: Tensor,
    cache: TorchKVCache,
    metadata: ReferenceMetadata,
    qk_norm: Tensor | None,
    overrides: TokenOverrides,
) -> Tensor:
    """Compute `Kernels.attention`, one sequence at a time."""
    spec, window, spans = cache.spec, cache.spec.sliding_window, metadata.spans
    heads = qkv.unflatten(-1, (-1, spec.head_dim))
    q, k, v = heads.tensor_split([spec.num_heads, spec.num_heads + spec.num_kv_heads], dim=1)
    if (norms := cache.qk_norm if qk_norm is None else qk_norm) is not None:
        q, k = _rms_norm(q, norms[0], spec.eps), _rms_norm(k, norms[1], spec.eps)
    if cache.cos_sin is not None:
        cos_sin = cache.cos_sin[metadata.rope_positions] if overrides.cos_sin is None else overrides.cos_sin
        cos_sin = cos_sin[:, None].to(qkv)
        q, k = apply_rope(q, cos_sin), apply_rope(k, cos_sin)

    last_keys = metadata.positions if overrides.last_keys is None else overrides.last_keys
    outputs, row = [], 0
    for span in (window and window_spans(spans)) or spans:
        rows, first_key = (
            slice(row, row := row + span.length),
            max(0, span.start + 1 - window) if window else 0,
        )
        blocks = torch.tensor(span.block_table)[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)
        slots = blocks.flatten()[first_key : span.start + span.length].to(qkv.device)
        keys = _store_and_read(cache, 0, k[rows], slots)
        values = keys if spec.values_are_keys else _store_and_read(cache, 1, v[rows], slots)
        mask = torch.arange(first_key, first_key + len(slots), device=qkv.device) <= last_keys[rows, None]
        if window:
            mask = mask.triu(span.start - first_key - window + 1)
        output = _sequence_attention(q[rows], keys, values, mask, spec, cache.sinks)
        outputs.append(output.transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * F.rms_norm(x.float(), weight.shape, eps=eps).to(x.dtype)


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


def _sequence_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, spec: AttentionSpec, sinks: Tensor | None
) -> Tensor:
    """Return one sequence's attention. Inputs are `[tokens, heads, head_dim]`; the output has heads first."""
    q, k, v = (each.transpose(0, 1) for each in (q, k, v))
    if spec.softcap is None and sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=spec.softmax_scale, enable_gqa=True)
    scores: Tensor = (q.unflatten(0, (spec.num_kv_heads, -1)) @ k[:, None].mT * spec.softmax_scale).float()
    if spec.softcap:
        scores = spec.softcap * torch.tanh(scores / spec.softcap)
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(spec.num_kv_heads, -1, 1, 1).expand_as(scores[..., :1])], -1)
    weights = scores.softmax(dim=-1)[..., : v.shape[1]]
    return (weights.to(v.dtype) @ v[:, None]).flatten(0, 1)


def apply_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin.chunk(2, dim=-1)
    low, high, unrotated = x.tensor_split([cos.shape[-1], cos_sin.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, unrotated], dim=-1)
