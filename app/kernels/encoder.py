"""The kernels that an encoder needs beyond a decoder's, and their definition in torch."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol, Self, TypeAlias, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from app.kernels.devices import upload
from app.kernels.interface import (
    NO_OVERRIDES,
    Activations,
    AttentionSpec,
    Kernels,
    PackedVector,
    TokenOverrides,
)
from app.kernels.reference import ReferenceKernels, ReferenceMetadata, apply_rope

PreparedAttention: TypeAlias = Any
VARLEN_DEVICES = {"cuda"}  # where torch has FlashAttention for variable lengths


@dataclass(frozen=True)
class EncoderAttentionSpec:
    """One layer's attention over whole sequences. Its window counts to both sides unless it is causal."""

    spec: AttentionSpec
    is_causal: bool = False
    # [num_heads, 2 * max_length - 1]: is added to a score. Its middle column is for a token and itself.
    relative_bias: Tensor | None = None


class EncoderKernels(Kernels, Protocol):
    """A backend whose spans are whole sequences of text. Its `attention` keeps no keys or values."""

    def prepare_attention(self, layer: EncoderAttentionSpec) -> PreparedAttention:
        """Return what `attention` takes in place of a KV cache."""

    def layer_norm(self, x: Activations, weight: PackedVector, bias: PackedVector, eps: float) -> Activations:
        """Return the layer norm of each row."""

    def gelu(self, x: Activations, gated: bool = False) -> Activations:
        """Return the exact GELU of `x`, or if `gated` that of each row's first half times its second.

        It may overwrite `x`.
        """

    def single_threaded(self) -> Self:
        """Return kernels that take the same weights, for a thread that runs a pass beside others."""


class TorchEncoderKernels(ReferenceKernels):
    """The encoder's kernels on any device. In half precision, a GPU attends with one call a layer."""

    def prepare_attention(self, layer: EncoderAttentionSpec) -> EncoderAttentionSpec:
        bias = layer.relative_bias
        return EncoderAttentionSpec(
            layer.spec, layer.is_causal, None if bias is None else self.pack_vector(bias)
        )

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def gelu(self, x: Tensor, gated: bool = False) -> Tensor:
        if not gated:
            return F.gelu(x)
        gate, up = x.chunk(2, dim=-1)
        return F.gelu(gate) * up

    def single_threaded(self) -> Self:
        return self

    def attention(
        self,
        qkv: Tensor,
        cache: Any,
        metadata: ReferenceMetadata,
        qk_norm: Tensor | None = None,
        overrides: TokenOverrides = NO_OVERRIDES,
    ) -> Tensor:
        layer: EncoderAttentionSpec = cache
        spec, lengths = layer.spec, [span.length for span in metadata.spans]
        heads = qkv.unflatten(-1, (-1, spec.head_dim))
        q, k, v = heads.tensor_split([spec.num_heads, spec.num_heads + spec.num_kv_heads], dim=1)
        if qk_norm is not None:
            q, k = self.rms_norm(q, qk_norm[0], spec.eps), self.rms_norm(k, qk_norm[1], spec.eps)
        if spec.cos_sin is not None:
            cos_sin = spec.cos_sin[metadata.positions, None].to(qkv)
            q, k = apply_rope(q, cos_sin), apply_rope(k, cos_sin)
        if (group := spec.num_heads // spec.num_kv_heads) > 1:
            k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
        attend = _flash_attention if self._has_flash_attention(layer, max(lengths)) else _grouped_sdpa
        return attend(q, k, v, lengths, layer).flatten(1)

    def _has_flash_attention(self, layer: EncoderAttentionSpec, longest: int) -> bool:
        spec, device = layer.spec, self.device
        is_plain = not layer.is_causal and layer.relative_bias is None
        fits = spec.head_dim % 8 == 0 and spec.head_dim <= 256 and (spec.sliding_window or longest) >= longest
        if not (is_plain and fits and self.activation_dtype.itemsize == 2 and device.type in VARLEN_DEVICES):
            return False
        return device.type != "cuda" or (
            torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability()[0] >= 8
        )


def _flash_attention(
    q: Tensor, k: Tensor, v: Tensor, lengths: list[int], layer: EncoderAttentionSpec
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # importing it takes 150 MB

    bounds, longest = upload([0, *lengths], torch.int32, q.device).cumsum(0, dtype=torch.int32), max(lengths)
    return cast(
        Tensor, varlen_attn(q, k, v, bounds, bounds, longest, longest, scale=layer.spec.softmax_scale)
    )


def _grouped_sdpa(q: Tensor, k: Tensor, v: Tensor, lengths: list[int], layer: EncoderAttentionSpec) -> Tensor:
    """Make one batched call for each run of adjacent sequences that have the same length."""
    shapes = [(len(list(run)), length) for length, run in groupby(lengths)]
    sizes = [count * length for count, length in shapes]
    outputs = []
    for shape, *parts in zip(shapes, q.split(sizes), k.split(sizes), v.split(sizes), strict=True):
        q, k, v = (part.unflatten(0, shape).transpose(1, 2) for part in parts)  # [count, heads, length, dim]
        mask = _mask(layer, shape[1], q.device)
        is_causal = layer.is_causal and mask is None
        output = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_causal, scale=layer.spec.softmax_scale
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def _mask(layer: EncoderAttentionSpec, length: int, device: torch.device) -> Tensor | None:
    """Return a sequence's mask or bias, unless it has neither a relative bias nor a window that matters."""
    bias, window = layer.relative_bias, layer.spec.sliding_window or length
    if bias is None and window >= length:
        return None
    positions = torch.arange(length, device=device)
    offsets = positions - positions[:, None]  # from each query to each key
    visible = (offsets > -window) & (offsets < (1 if layer.is_causal else window))
    return (
        visible if bias is None else bias[:, offsets + bias.shape[1] // 2].masked_fill(~visible, -torch.inf)
    )
