"""RMS norm and SwiGLU, each in one pass over its rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

SWIGLU_COLUMNS = 1024


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    y, width = torch.empty_like(x), x.shape[1]
    padded = triton.next_power_of_2(width)
    _rms_norm[(len(x),)](x, weight, y, eps, width, padded, num_warps=8 if padded > 2048 else 4)
    return y


def swiglu(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    y = gate_up.new_empty(rows, width)
    _swiglu[rows, triton.cdiv(width, SWIGLU_COLUMNS)](gate_up, y, width, SWIGLU_COLUMNS)
    return y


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
def _swiglu(gate_up: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = columns < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, mask, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, mask, 0.0).to(tl.float32)
    tl.store(y + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask)
