"""The CPU backend for encoders, with its layer norm and GELU."""

import copy
import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from app.kernels.cpu import encoder_attention
from app.kernels.cpu.backend import CpuKernels, CpuMetadata
from app.kernels.cpu.elementwise import exp
from app.kernels.cpu.jit import Floats, Ints, kernel, subroutine, use_widest_vectors
from app.kernels.cpu.thread_pool import ThreadPool, parallel
from app.kernels.encoder import EncoderAttentionSpec
from app.kernels.interface import NO_OVERRIDES, TokenOverrides

_TASK_ROWS = 8
_UNLIMITED = 2**31
# Abramowitz and Stegun's formula 7.1.26 for `erfc`, halved. Its error is below float32's rounding.
_ERFC_SLOPE = np.float32(0.3275911 / math.sqrt(2))
_ERFC_SERIES = tuple(
    np.float32(c / 2) for c in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
)


class CpuAttention(NamedTuple):
    """The arguments of one layer's attention kernel."""

    q_size: int
    cos_sin: Floats
    no_qk_norm: Floats
    settings: tuple[Floats, float, float, tuple[int, int]]  # the bias, eps, scale and reach


class CpuEncoderKernels(CpuKernels):
    """The `EncoderKernels` for CPUs."""

    def prepare_attention(self, layer: EncoderAttentionSpec) -> CpuAttention:
        spec, scale = layer.spec, float(layer.spec.softmax_scale)
        empty = torch.empty(0, spec.head_dim, dtype=torch.float32)
        back = (spec.sliding_window or _UNLIMITED) - 1
        bias = self.pack_vector(empty if layer.relative_bias is None else layer.relative_bias / scale)
        settings = np.ascontiguousarray(bias), float(spec.eps), scale, (back, 0 if layer.is_causal else back)
        cos_sin = empty if spec.cos_sin is None else spec.cos_sin
        return CpuAttention(spec.q_size, cos_sin.numpy(), empty.numpy(), settings)

    def attention(
        self,
        qkv: Floats,
        cache: Any,
        metadata: CpuMetadata,
        qk_norm: Floats | None = None,
        overrides: TokenOverrides = NO_OVERRIDES,
    ) -> Floats:
        layer: CpuAttention = cache
        out = np.empty((len(qkv), layer.q_size), np.float32)
        norms = layer.no_qk_norm if qk_norm is None else qk_norm
        positions = np.ascontiguousarray(metadata.positions)
        encoder_attention.attention(
            self._pool_state, qkv, positions, layer.cos_sin, norms, *layer.settings, out
        )
        return out

    def layer_norm(self, x: Floats, weight: Floats, bias: Floats, eps: float) -> Floats:
        out = np.empty_like(x)
        _layer_norm(self._pool_state, x, weight, bias, eps, out)
        return out

    def gelu(self, x: Floats, gated: bool = False) -> Floats:
        out = np.empty((len(x), x.shape[1] // 2), np.float32) if gated else x
        _gelu(self._pool_state, x, out)
        return out

    def single_threaded(self) -> Self:
        kernels = copy.copy(self)
        kernels._pool = ThreadPool(1)
        kernels._pool_state = kernels._pool.state
        return kernels


@parallel
def _layer_norm_rows(task: int, x: Floats, weight: Floats, bias: Floats, eps: float, out: Floats) -> None:
    use_widest_vectors()
    for row in range(task * _TASK_ROWS, min(len(x), (task + 1) * _TASK_ROWS)):
        source, target = x[row], out[row]
        mean = squares = np.float32(0)
        for index in range(len(source)):
            mean += source[index]
        mean /= np.float32(len(source))
        for index in range(len(source)):
            squares += (source[index] - mean) * (source[index] - mean)
        scale = np.float32(1 / math.sqrt(squares / len(source) + eps))
        for index in range(len(source)):
            target[index] = (source[index] - mean) * scale * weight[index] + bias[index]


@kernel
def _layer_norm(state: Ints, x: Floats, weight: Floats, bias: Floats, eps: float, out: Floats) -> None:
    _layer_norm_rows(state, -(-len(x) // _TASK_ROWS), (x, weight, bias, eps, out))


def _gelu_value(x: np.float32) -> np.float32:
    size, series = abs(x), np.float32(0)
    t = np.float32(1) / (np.float32(1) + _ERFC_SLOPE * size)
    for coefficient in _ERFC_SERIES:
        series = (series + coefficient) * t
    return np.float32((x + size) * np.float32(0.5) - size * series * exp(x * x * np.float32(-0.5)))


gelu_value = subroutine(_gelu_value, fastmath={"contract"}, forceinline=True)


@parallel
def _gelu_rows(task: int, x: Floats, out: Floats) -> None:
    use_widest_vectors()
    for row in range(task * _TASK_ROWS, min(len(x), (task + 1) * _TASK_ROWS)):
        gates, ups, target = x[row], x[row, out.shape[1] :], out[row]
        if len(ups):
            for index in range(len(target)):
                target[index] = gelu_value(gates[index]) * ups[index]
        else:
            for index in range(len(target)):
                target[index] = gelu_value(target[index])


@kernel
def _gelu(state: Ints, x: Floats, out: Floats) -> None:
    """Apply GELU in place if `out` is `x`, and gated if `out` is half as wide."""
    _gelu_rows(state, -(-len(x) // _TASK_ROWS), (x, out))
