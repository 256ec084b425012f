"""RMS norm, the gated linear unit and steering, written as loops that LLVM vectorises."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from app.kernels.cpu.jit import F32, I32, Floats, Ints, kernel, llvm_intrinsic, subroutine, use_widest_vectors
from app.kernels.cpu.thread_pool import parallel

_LOG2_E = np.float32(math.log2(math.e))
_TAYLOR = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(7, -1, -1))  # of 2 ** x


@llvm_intrinsic(types.float32(types.float32))
def _power_of_two(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
    """Return `2 ** n` for a whole `n`. Adding 2 ** 23 leaves the biased exponent in the lowest bits."""
    biased = builder.bitcast(builder.fadd(values[0], F32(2.0**23 + 127)), I32)
    return builder.bitcast(builder.shl(biased, I32(23)), F32)


def _exp(x: np.float32) -> np.float32:
    """Return `e ** x` without calling libm. Tiny results become 0, to avoid slow denormal products."""
    power = (np.float32(80) if x > np.float32(80) else x) * _LOG2_E
    whole = np.rint(power)
    series = np.float32(0)
    for coefficient in _TAYLOR:
        series = series * (power - whole) + coefficient
    return np.float32(0) if x < np.float32(-60) else np.float32(series * _power_of_two(whole))


exp = subroutine(_exp, fastmath={"contract"}, forceinline=True)


@subroutine
def rms_norm_in_place(x: Floats, weight: Floats, eps: float) -> None:
    """Apply an RMS norm to one vector, in place."""
    squares = np.float32(0)
    for index in range(len(x)):
        squares += x[index] * x[index]
    scale = np.float32(1 / math.sqrt(squares / len(x) + eps))
    for index in range(len(x)):
        x[index] *= scale * weight[index]


@parallel
def _rms_norm(row: int, x: Floats, weight: Floats, eps: float, out: Floats) -> None:
    for index in range(x.shape[1]):
        out[row, index] = x[row, index]
    rms_norm_in_place(out[row], weight, eps)


@kernel
def rms_norm(state: Ints, x: Floats, weight: Floats, eps: float, out: Floats) -> None:
    _rms_norm(state, len(x), (x, weight, eps, out))


def _sigmoid(x: np.float32) -> np.float32:
    return np.float32(1) / (np.float32(1) + exp(-x))


sigmoid = subroutine(_sigmoid, fastmath={"contract"}, forceinline=True)


@parallel
def _glu(row: int, gate_up: Floats, settings: tuple[float, ...], sigmoid_only: bool, out: Floats) -> None:
    use_widest_vectors()
    slope, cubic = np.float32(settings[0]), np.float32(settings[1])
    shift, limit = np.float32(settings[2]), np.float32(settings[3])
    gates, ups, product = gate_up[row], gate_up[row, out.shape[1] :], out[row]
    for index in range(len(product)):
        gate, up = gates[index], ups[index]
        gate = limit if gate > limit else gate  # these comparisons keep a NaN
        up = limit if up > limit else -limit if up < -limit else up
        factor = np.float32(1) if sigmoid_only else gate
        product[index] = factor / (np.float32(1) + exp(-gate * (slope + cubic * gate * gate))) * (up + shift)


@kernel
def glu(
    state: Ints,
    gate_up: Floats,
    slope: float,
    cubic: float,
    shift: float,
    limit: float,
    sigmoid_only: bool,
    out: Floats,
) -> None:
    _glu(state, len(out), (gate_up, (slope, cubic, shift, limit), sigmoid_only, out))


@kernel
def steer(y: Floats, directions: Floats, scales: Floats, project: bool) -> None:
    """Compute `Kernels.steer`. It is too little work to share among threads."""
    for row in range(len(y)):
        for direction in range(len(directions)):
            step = scales[row, direction]
            if step == 0:
                continue
            if project:
                dot = np.float32(0)
                for index in range(y.shape[1]):
                    dot += y[row, index] * directions[direction, index]
                step *= -dot
            for index in range(y.shape[1]):
                y[row, index] += step * directions[direction, index]
