"""The kernels of recurrent layers: a causal convolution and a linear recurrence.

Both go token by token, even in a prefill, so a sequence gets the same numbers however it is cut into chunks.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from app.kernels.cpu.elementwise import sigmoid
from app.kernels.cpu.jit import Floats, Ints, kernel, subroutine, use_widest_vectors
from app.kernels.cpu.thread_pool import parallel
from app.kernels.interface import NO_STATE, Span

_CONV_FEATURES = 512  # in a task
_TINY = np.float32(1e-30)  # a decaying state is cut off here, as products with denormals are very slow


def build_metadata(spans: Sequence[Span]) -> tuple[Ints, Ints]:
    """Return the bounds of the spans' rows, and for each row the slots of the state before and after it."""
    bounds = [0, *accumulate(span.length for span in spans)]
    return np.array(bounds), np.array([slots for span in spans for slots in pairwise(span.state_slots)])


@subroutine
def _carry_over(source: Floats, target: Floats, slots: Ints, first: int, end: int) -> None:
    """Bring some columns of a state from one of a row's `slots` to the other, to be updated in place."""
    is_empty = slots[0] == NO_STATE
    for line in range(len(target) if slots[0] != slots[1] else 0):
        old, new = source[line, first:end], target[line, first:end]
        for i in range(len(new)):
            new[i] = np.float32(0) if is_empty else old[i]


@parallel
def _convolve(
    task: int, x: Floats, weights: Floats, state: Floats, bounds: Ints, slots: Ints, silu: bool, y: Floats
) -> None:
    use_widest_vectors()
    span, first = task % (len(bounds) - 1), task // (len(bounds) - 1) * _CONV_FEATURES
    end, taps = first + _CONV_FEATURES, len(weights) - 1
    for row in range(bounds[span], bounds[span + 1]):
        history, newest, out = state[slots[row, 1]], x[row, first:end], y[row, first:end]
        _carry_over(state[slots[row, 0]], history, slots[row], first, end)
        weight, bias = weights[taps - 1, first:end], weights[taps, first:end]
        for i in range(len(out)):
            out[i] = bias[i] + weight[i] * newest[i]
        for tap in range(taps - 1):
            weight, older = weights[tap, first:end], history[tap, first:end]
            newer = history[tap + 1, first:end] if tap + 2 < taps else newest
            for i in range(len(out)):
                out[i] += weight[i] * older[i]
                older[i] = newer[i]
        for i in range(len(out) if silu else 0):
            out[i] *= sigmoid(out[i])


@kernel
def causal_conv(
    thread_pool: Ints, x: Floats, weights: Floats, state: Floats, bounds: Ints, slots: Ints, silu: bool
) -> Floats:
    y, tasks = np.empty_like(x), (len(bounds) - 1) * -(-x.shape[1] // _CONV_FEATURES)
    _convolve(thread_pool, tasks, (x, weights, state, bounds, slots, silu, y))
    return y


@subroutine
def _inverse_norm(x: Floats) -> np.float32:
    squares = np.float32(0)
    for i in range(len(x)):
        squares += x[i] * x[i]
    return np.float32(1 / math.sqrt(squares + 1e-6))


@subroutine
def _add_scaled(x: Floats, scale: np.float32, total: Floats) -> None:
    for i in range(len(total)):
        total[i] += scale * x[i]


@subroutine
def _advance(matrix: Floats, decay: np.float32, q: Floats, k: Floats, update: Floats, out: Floats) -> None:
    """Compute `matrix = decay * matrix + outer(k, update)` and `out = q @ matrix`, in one pass."""
    use_widest_vectors()
    out.fill(0)
    for feature in range(len(matrix)):
        line, query, key = matrix[feature], q[feature], k[feature]
        for i in range(len(out)):
            value = decay * line[i] + key * update[i]
            line[i] = np.float32(0) if abs(value) < _TINY else value
            out[i] += query * value


@parallel
def _scan_head(
    task: int,
    qkv: Floats,
    gates: Floats,
    parameters: Floats,
    state: Floats,
    bounds: Ints,
    slots: Ints,
    settings: tuple[int, bool, float, float],
    updates: Floats,
    y: Floats,
) -> None:
    """Run one span through one value head."""
    num_key_heads, delta_rule, dt_min, dt_max = settings
    _, heads, key_dim, value_dim = state.shape
    span, head = task // heads, task % heads
    q_start = head // (heads // num_key_heads) * key_dim
    k_start, v_start = q_start + num_key_heads * key_dim, 2 * num_key_heads * key_dim + head * value_dim
    rate, dt_bias, skip = parameters[0, head], parameters[1, head], parameters[2, head]
    for row in range(bounds[span], bounds[span + 1]):
        matrix, update, out = state[slots[row, 1], head], updates[task], y[row, head]
        _carry_over(state[slots[row, 0], head], matrix, slots[row], 0, value_dim)
        q, k = qkv[row, q_start : q_start + key_dim], qkv[row, k_start : k_start + key_dim]
        v, gate = qkv[row, v_start : v_start + value_dim], gates[row, head] + dt_bias
        dt = max(gate, 0) + math.log1p(math.exp(-abs(gate)))
        dt = dt_min if dt < dt_min else dt_max if dt > dt_max else dt
        decay, strength, q_scale = np.float32(math.exp(-rate * dt)), np.float32(dt), np.float32(1)
        for i in range(value_dim):
            update[i] = v[i]
        if delta_rule:
            k_scale, q_scale = _inverse_norm(k), np.float32(_inverse_norm(q) / math.sqrt(key_dim))
            for feature in range(key_dim):
                _add_scaled(matrix[feature], -decay * k_scale * k[feature], update)
            strength = sigmoid(gates[row, heads + head]) * k_scale
        for i in range(value_dim):
            update[i] *= strength
        _advance(matrix, decay, q, k, update, out)
        for i in range(value_dim):
            out[i] = out[i] * q_scale + skip * v[i]


@kernel
def scan(
    thread_pool: Ints,
    qkv: Floats,
    gates: Floats,
    parameters: Floats,
    state: Floats,
    bounds: Ints,
    slots: Ints,
    num_key_heads: int,
    delta_rule: bool,
    dt_min: float,
    dt_max: float,
) -> Floats:
    """See `Kernels.recurrent_scan`. The arguments after `slots` are the fields of a `ScanSpec`."""
    _, heads, _, value_dim = state.shape
    tasks, settings = (len(bounds) - 1) * heads, (num_key_heads, delta_rule, dt_min, dt_max)
    updates, y = np.empty((tasks, value_dim), np.float32), np.empty((len(qkv), heads, value_dim), np.float32)
    _scan_head(thread_pool, tasks, (qkv, gates, parameters, state, bounds, slots, settings, updates, y))
    return y.reshape(len(qkv), heads * value_dim)
