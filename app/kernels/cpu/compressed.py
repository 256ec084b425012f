"""The arithmetic of DeepSeek-V4's kernels on the CPU. What only moves or pools values stays in torch."""

import math
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numpy.typing import NDArray
from torch import Tensor

from app.kernels.compressed import MAX_HEAD_DIM, CompressedKernels, StreamGates
from app.kernels.compressed_layout import POSITION, SPAN_START, STATE_SLOT, CompressedLayout, EntryLists
from app.kernels.cpu.backend import CpuKernels
from app.kernels.cpu.elementwise import exp
from app.kernels.cpu.jit import (
    F32,
    Floats,
    Ints,
    kernel,
    llvm_intrinsic,
    stack_array,
    subroutine,
    use_widest_vectors,
)
from app.kernels.cpu.panels import matmul
from app.kernels.cpu.thread_pool import parallel
from app.kernels.cpu.tiles import LAYOUTS, PANEL, PanelLayout

Entries = NDArray[np.uint8]  # [slots, bytes] of float32 or float16

_FLOAT32 = LAYOUTS.index(PanelLayout(torch.float32, PANEL))
_HEAD_TILE = 32
_INDEX_TILE = 8 * PANEL  # entries that one task scores

_vector = stack_array(MAX_HEAD_DIM)
_panel = stack_array(MAX_HEAD_DIM * PANEL)
_scores = stack_array(_HEAD_TILE * PANEL)


class CpuCompressedKernels(CompressedKernels):
    """Those kernels on the thread pool. A row's result does not depend on its batch."""

    def __init__(self, kernels: CpuKernels) -> None:
        self._pool = kernels._pool_state

    def read_streams(self, x: Tensor, parameters: StreamGates) -> tuple[Tensor, Tensor]:
        weight, scale, bias, count, *settings = parameters
        total, gates = x.new_zeros(len(x), x.shape[1] // count), x.new_empty(len(x), len(weight))
        _read_streams(self._pool, (*_arrays(x, weight, scale, bias, total, gates), *settings))
        return total, gates

    def write_streams(self, x: Tensor, y: Tensor, gates: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        _write_streams(self._pool, _arrays(x, y, gates, out))
        return out

    def _index_scores(self, q: Tensor, weights: Tensor, keys: Tensor, visible: EntryLists) -> Tensor:
        out = q.new_full((len(q), visible.slots.shape[1]), -torch.inf)
        count = len(q) * -(-out.shape[1] // _INDEX_TILE)
        _index_scores(self._pool, count, _arrays(q, weights, keys.view(torch.uint8), *visible, out))
        return out

    def _attend(
        self,
        q: Tensor,
        kv: Tensor,
        ring: Tensor,
        entries: Tensor,
        chosen: EntryLists,
        sinks: Tensor,
        layout: CompressedLayout,
    ) -> Tensor:
        out, count = q.new_zeros(q.shape), len(q) * -(-q.shape[1] // _HEAD_TILE)
        caches = ring, entries.view(torch.uint8)
        _attend(self._pool, count, _arrays(q, kv, *caches, *chosen, sinks, layout.rows, out))
        return out


def _arrays(*tensors: Tensor) -> tuple[NDArray[Any], ...]:
    return tuple(tensor.contiguous().numpy() for tensor in tensors)


@subroutine
def _dot(a: Floats, b: Floats) -> np.float32:
    use_widest_vectors()
    total = np.float32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@subroutine
def _add_scaled(x: Floats, factor: np.float32, out: Floats) -> None:
    use_widest_vectors()
    for i in range(len(out)):
        out[i] += x[i] * factor


@subroutine
def _scale(x: Floats, factor: np.float32) -> None:
    use_widest_vectors()
    for i in range(len(x)):
        x[i] *= factor


@subroutine
def _normalize(matrix: Floats, count: int, between: int, along: int, eps: float) -> None:
    """Divide each row or each column of a flat square matrix by its sum, given their two strides."""
    for line in range(count):
        total = eps
        for i in range(count):
            total += matrix[line * between + i * along]
        for i in range(count):
            matrix[line * between + i * along] /= total


@subroutine
def _sinkhorn(matrix: Floats, count: int, steps: int, eps: float) -> None:
    for line in range(count):
        logits, largest = matrix[line * count : (line + 1) * count], matrix[line * count]
        for i in range(count):
            largest = max(largest, logits[i])
        for i in range(count):
            logits[i] = math.exp(logits[i] - largest)
    _normalize(matrix, count, count, 1, 0.0)
    for i in range(len(matrix)):
        matrix[i] += eps
    for step in range(steps):
        if step:
            _normalize(matrix, count, count, 1, eps)
        _normalize(matrix, count, 1, count, eps)


@parallel
def _read_row(
    row: int,
    x: Floats,
    weight: Floats,
    scale: Floats,
    bias: Floats,
    total: Floats,
    gates: Floats,
    steps: int,
    eps: float,
    norm_eps: float,
) -> None:
    streams, own, width = x[row], gates[row], total.shape[1]
    count, norm = len(streams) // width, math.sqrt(_dot(streams, streams) / len(streams) + norm_eps)
    for i in range(len(own)):
        logit = _dot(weight[i], streams) / norm * scale[i] + bias[i]
        sigmoid = 1 / (1 + math.exp(-logit))
        own[i] = sigmoid + eps if i < count else 2 * sigmoid if i < 2 * count else logit
    if len(own) > count:
        _sinkhorn(own[2 * count :], count, steps, eps)
    for i in range(count):
        _add_scaled(streams[i * width :], own[i], total[row])


@kernel
def _read_streams(thread_pool: Ints, arguments: tuple[Any, ...]) -> None:
    _read_row(thread_pool, len(arguments[0]), arguments)


@parallel
def _write_row(row: int, x: Floats, y: Floats, gates: Floats, out: Floats) -> None:
    width = y.shape[1]
    count = x.shape[1] // width
    for target in range(count):
        stream = out[row][target * width : (target + 1) * width]
        _add_scaled(y[row], gates[row, count + target], stream)
        for source in range(count):
            _add_scaled(x[row][source * width :], gates[row, (2 + source) * count + target], stream)


@kernel
def _write_streams(thread_pool: Ints, arguments: tuple[Any, ...]) -> None:
    _write_row(thread_pool, len(arguments[0]), arguments)


@llvm_intrinsic(types.float32(types.uint16))
def _from_half(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
    return builder.fpext(builder.bitcast(values[0], ir.HalfType()), F32)


@subroutine
def _read_entry(entries: Entries, slot: int, out: Floats) -> None:
    if entries.shape[1] == 4 * len(out):
        floats = entries[slot].view(np.float32)
        for i in range(len(out)):
            out[i] = floats[i]
    else:
        halves = entries[slot].view(np.uint16)
        for i in range(len(out)):
            out[i] = _from_half(halves[i])


@subroutine
def _set_column(panel: Floats, column: int, key: Floats) -> None:
    for i in range(len(key)):
        panel[i, column] = key[i]


@subroutine
def _multiply(x: Floats, panel: Floats, y: Floats, add: bool) -> None:
    address = int(np.int64(panel.ctypes.data))
    matmul(x, address, _FLOAT32, y, add, address)


@parallel
def _score_tile(
    task: int, q: Floats, weights: Floats, keys: Entries, slots: Ints, lists: Ints, counts: Ints, out: Floats
) -> None:
    """Score `_INDEX_TILE` entries for one row."""
    row, first, heads, dim = task % len(q), task // len(q) * _INDEX_TILE, q.shape[1], q.shape[2]
    scratch, panel, products = _vector(1, dim)[0], _panel(dim, PANEL), _scores(_HEAD_TILE, PANEL)
    for start in range(first, min(counts[row], first + _INDEX_TILE), PANEL):
        scores = out[row][start : min(counts[row], start + PANEL)]
        for i in range(len(scores)):
            _read_entry(keys, slots[lists[row], start + i], scratch)
            _set_column(panel, i, scratch)
            scores[i] = 0
        for head in range(0, heads, _HEAD_TILE):
            queries = q[row, head : head + _HEAD_TILE]
            _multiply(queries, panel, products[: len(queries), : len(scores)], False)
            for index in range(len(queries)):
                for i in range(len(scores)):
                    scores[i] += weights[row, head + index] * max(products[index, i], np.float32(0))


@kernel
def _index_scores(thread_pool: Ints, count: int, arguments: tuple[Any, ...]) -> None:
    _score_tile(thread_pool, count, arguments)


@subroutine
def _online_softmax(scores: Floats, scale: np.float32, stats: Floats, output: Floats) -> None:
    """Turn scores into weights. `stats` has the largest score and the sum of the weights so far."""
    largest, total = stats[0], np.float32(0)
    for i in range(len(scores)):
        largest = max(largest, scores[i] * scale)
    for i in range(len(scores)):
        scores[i] = exp(scores[i] * scale - largest)
        total += scores[i]
    if largest > stats[0]:
        decay = exp(stats[0] - largest)
        _scale(output, decay)
        stats[0], stats[1] = largest, stats[1] * decay
    stats[1] += total


@parallel
def _attend_tile(
    task: int,
    q: Floats,
    kv: Floats,
    ring: Floats,
    entries: Entries,
    slots: Ints,
    lists: Ints,
    counts: Ints,
    sinks: Floats,
    rows: Ints,
    out: Floats,
) -> None:
    """Compute `_HEAD_TILE` heads of one row, from a panel of keys at a time."""
    row, head, dim, size = task % len(q), task // len(q) * _HEAD_TILE, q.shape[2], ring.shape[1]
    queries, output = q[row, head : head + _HEAD_TILE], out[row, head : head + _HEAD_TILE]
    scratch, keys, values = _vector(1, dim)[0], _panel(dim, PANEL), _panel(MAX_HEAD_DIM, PANEL)
    scores, stats = _scores(len(queries), PANEL), _scores(len(queries), 2)
    for index in range(len(queries)):
        stats[index, 0], stats[index, 1] = sinks[head + index], 1
    position, scale = rows[row, POSITION], np.float32(1 / math.sqrt(dim))
    num_recent = min(size, position + 1)

    for start in range(0, num_recent + counts[row], PANEL):
        count = min(PANEL, num_recent + counts[row] - start)
        for i in range(count):
            age = start + i
            if age >= num_recent:
                key = scratch
                _read_entry(entries, slots[lists[row], age - num_recent], key)
            elif position - age >= rows[row, SPAN_START]:
                key = kv[row - age]
            else:
                key = ring[rows[row, STATE_SLOT], (position - age) % size]
            _set_column(keys, i, key)
            for column in range(0, dim, PANEL):  # each PANEL features have a panel of `[keys, features]`
                source, target = key[column : column + PANEL], values[column + i]
                for feature in range(len(source)):
                    target[feature] = source[feature]
        _multiply(queries, keys, scores[:, :count], False)
        for index in range(len(queries)):
            _online_softmax(scores[index][:count], scale, stats[index], output[index])
        for column in range(0, dim, PANEL):
            _multiply(scores[:, :count], values[column:], output[:, column : column + PANEL], True)
    for index in range(len(queries)):
        _scale(output[index], np.float32(1) / stats[index, 1])


@kernel
def _attend(thread_pool: Ints, count: int, arguments: tuple[Any, ...]) -> None:
    _attend_tile(thread_pool, count, arguments)
