"""RMS norm, the gated linear unit and steering, each in one pass over its rows."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from app.kernels.interface import Activation

GLU_COLUMNS = 1024


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    y, width = torch.empty_like(x), x.shape[1]
    padded = triton.next_power_of_2(width)
    _rms_norm[(len(x),)](x, weight, y, eps, width, padded, num_warps=8 if padded > 2048 else 4)
    return y


def glu(gate_up: Tensor, activation: Activation) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    y = gate_up.new_empty(rows, width)
    limit = activation.limit if math.isfinite(activation.limit) else None
    settings = activation.slope, activation.cubic, activation.shift, limit, activation.sigmoid_only
    _glu[rows, triton.cdiv(width, GLU_COLUMNS)](gate_up, y, *settings, width, GLU_COLUMNS)
    return y


def steer(y: Tensor, directions: Tensor, scales: Tensor, project: bool) -> None:
    count, width = directions.shape
    padded = triton.next_power_of_2(width)
    warps = 8 if padded > 2048 else 4
    _steer[(len(y),)](y, y.stride(0), directions, scales, project, count, width, padded, num_warps=warps)


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, y: tl.tensor, eps: float, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, PADDED)
    mask = columns < WIDTH
    values = tl.load(x + row + columns, mask, 0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(y + row + columns, normed * tl.load(weight + columns, mask, 0.0).to(tl.float32), mask)


@triton.jit
def _glu(
    gate_up: tl.tensor,
    y: tl.tensor,
    slope: float,
    cubic: float,
    shift: float,
    LIMIT: tl.constexpr,
    SIGMOID_ONLY: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = columns < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, mask, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, mask, 0.0).to(tl.float32)
    if LIMIT is not None:  # these comparisons keep a NaN
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    gated = tl.sigmoid(gate * (slope + cubic * gate * gate)) * (up + shift)
    tl.store(y + row * WIDTH + columns, gated if SIGMOID_ONLY else gate * gated, mask)


@triton.jit
def _steer(
    y: tl.tensor,
    stride: int,
    directions: tl.tensor,
    scales: tl.tensor,
    PROJECT: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    mask = columns < WIDTH
    values = tl.load(y + row * stride + columns, mask, 0.0).to(tl.float32)
    for index in range(COUNT):
        scale = tl.load(scales + row * COUNT + index)
        if scale != 0:
            direction = tl.load(directions + index * WIDTH + columns, mask, 0.0)
            if PROJECT:
                values -= scale * tl.sum(values * direction) * direction
            else:
                values += scale * direction
    tl.store(y + row * stride + columns, values, mask)
