"""The kernels of recurrent layers. A program takes one span, and keeps a part of its state in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from app.kernels.cuda.metadata import CudaMetadata
from app.kernels.interface import ScanSpec

CONV_FEATURES = 128
MANY_SPANS = 16  # fewer need narrower programs to fill the GPU


def causal_conv(x: Tensor, weights: Tensor, state: Tensor, metadata: CudaMetadata, silu: bool) -> Tensor:
    x, taps, width = x.contiguous(), len(weights) - 1, x.shape[1]
    y = torch.empty_like(x)
    _convolve[len(metadata.spans), triton.cdiv(width, CONV_FEATURES)](
        *(x, y, weights, state, metadata.spans, metadata.rows),
        *(silu, taps, triton.next_power_of_2(taps), width, CONV_FEATURES),
        num_warps=1,
    )
    return y


def scan(
    qkv: Tensor, gates: Tensor, parameters: Tensor, state: Tensor, spec: ScanSpec, metadata: CudaMetadata
) -> Tensor:
    _, heads, key_dim, value_dim = state.shape
    y, values = qkv.new_empty(len(qkv), heads * value_dim), 32 if len(metadata.spans) >= MANY_SPANS else 8
    _scan[len(metadata.spans), heads, triton.cdiv(value_dim, values)](
        *(qkv.contiguous(), gates.contiguous(), y, parameters, state, metadata.spans, metadata.rows),
        *(*spec, heads, key_dim, value_dim, triton.next_power_of_2(key_dim), values),
        num_warps=1,
    )
    return y


@triton.jit
def _convolve(
    x: tl.tensor,
    y: tl.tensor,
    weights: tl.tensor,
    state: tl.tensor,
    spans: tl.tensor,
    rows: tl.tensor,
    SILU: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
    WIDTH: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Convolve some features of one span. The latest inputs are in a ring, where each replaces the oldest."""
    span = spans + 4 * tl.program_id(0)
    first_row, count, slot = tl.load(span), tl.load(span + 1).to(tl.int32), tl.load(span + 2)
    place, feature = (
        tl.arange(0, RING)[:, None],
        (tl.program_id(1) * FEATURES + tl.arange(0, FEATURES))[None, :],
    )
    inside, age = feature < WIDTH, RING - 1 - place
    ring = tl.load(
        state + (slot * (TAPS - 1) + TAPS - 2 - age) * WIDTH + feature,
        inside & (age < TAPS - 1) & (slot >= 0) & (count > 0),
        0.0,
    )
    bias = tl.load(weights + TAPS * WIDTH + feature, inside, 0.0)
    for index in tl.range(count, num_stages=4):
        row, age = first_row + index, (index - place) & (RING - 1)
        ring = tl.where(age == 0, tl.load(x + row * WIDTH + feature, inside, 0.0).to(tl.float32), ring)
        weight = tl.load(weights + (TAPS - 1 - age) * WIDTH + feature, inside & (age < TAPS), 0.0)
        out = tl.sum(ring * weight, 0, keep_dims=True) + bias
        tl.store(y + row * WIDTH + feature, out * tl.sigmoid(out) if SILU else out, inside)
        slot = tl.load(rows + 4 * row + 2)
        if slot >= 0:
            tl.store(
                state + (slot * (TAPS - 1) + TAPS - 2 - age) * WIDTH + feature,
                ring,
                inside & (age < TAPS - 1),
            )


@triton.jit
def _scan(
    qkv: tl.tensor,
    gates: tl.tensor,
    y: tl.tensor,
    parameters: tl.tensor,
    state: tl.tensor,
    spans: tl.tensor,
    rows: tl.tensor,
    KEY_HEADS: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    dt_min: float,
    dt_max: float,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Run the recurrence over one span, for some value features of one head."""
    span, head = spans + 4 * tl.program_id(0), tl.program_id(1)
    first_row, count, slot = tl.load(span), tl.load(span + 1).to(tl.int32), tl.load(span + 2)
    key, value = tl.arange(0, PADDED), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    is_key, is_value = key < KEY_DIM, value < VALUE_DIM
    own = state + (head * KEY_DIM + key[:, None]) * VALUE_DIM + value[None, :]
    inside = is_key[:, None] & is_value[None, :]
    matrix = tl.load(own + slot * (HEADS * KEY_DIM * VALUE_DIM), inside & (slot >= 0) & (count > 0), 0.0)
    rate, dt_bias = tl.load(parameters + head), tl.load(parameters + HEADS + head)
    skip = tl.load(parameters + 2 * HEADS + head)

    for index in tl.range(count, num_stages=4):
        row = first_row + index
        inputs = qkv + row * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
        queries = inputs + head // (HEADS // KEY_HEADS) * KEY_DIM + key
        q = tl.load(queries, is_key, 0.0).to(tl.float32)
        k = tl.load(queries + KEY_HEADS * KEY_DIM, is_key, 0.0).to(tl.float32)
        v = tl.load(inputs + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + value, is_value, 0.0).to(tl.float32)
        gate = gates + row * (2 * HEADS if DELTA_RULE else HEADS) + head
        dt = _softplus(tl.load(gate).to(tl.float32) + dt_bias)
        dt = tl.where(dt < dt_min, dt_min, tl.where(dt > dt_max, dt_max, dt))  # this keeps a NaN
        matrix *= tl.exp(-rate * dt)
        if DELTA_RULE:
            q *= tl.rsqrt(tl.sum(q * q) + 1e-6) * KEY_DIM**-0.5
            k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
            update = tl.sigmoid(tl.load(gate + HEADS).to(tl.float32)) * (v - tl.sum(k[:, None] * matrix, 0))
        else:
            update = dt * v
        matrix += k[:, None] * update[None, :]
        tl.store(
            y + (row * HEADS + head) * VALUE_DIM + value, tl.sum(q[:, None] * matrix, 0) + skip * v, is_value
        )
        slot = tl.load(rows + 4 * row + 2)
        if slot >= 0:
            tl.store(own + slot * (HEADS * KEY_DIM * VALUE_DIM), matrix, inside)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Return `log(1 + exp(x))`. Small results use its series, as adding 1 would round them away."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.where(x > 0, x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))
