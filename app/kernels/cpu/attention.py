"""Paged attention on the CPU.

A KV block holds PANEL tokens, laid out so that both of attention's matmuls are matmuls with panels: its keys
are one panel, `[head_dim, tokens]`, and its values are panels of `[tokens, PANEL features]`. The query heads
that share a KV head are rows of the same matmul, so each block is read once for the group.

In int8, each token's key and value in each head have a float32 scale. A block's scales follow its panels.
"""

from typing import Any, TypeAlias

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from app.kernels.cpu.elementwise import exp, rms_norm_in_place
from app.kernels.cpu.jit import (
    Floats,
    Ints,
    kernel,
    llvm_intrinsic,
    row_at,
    stack_array,
    subroutine,
    use_widest_vectors,
)
from app.kernels.cpu.panels import matmul, panel_bytes
from app.kernels.cpu.softmax import LOWEST, online_softmax
from app.kernels.cpu.thread_pool import parallel
from app.kernels.cpu.tiles import LAYOUTS, PANEL, PanelLayout

Cache: TypeAlias = NDArray[np.uint8]  # [blocks, KV heads, bytes]
_FLOAT32, _FLOAT16, _INT8 = (
    LAYOUTS.index(PanelLayout(t, PANEL)) for t in (torch.float32, torch.float16, torch.int8)
)
_MAX_HALF = np.float32(np.finfo(np.float16).max)

# Columns of `token_info`, which has a row for each token: its position, where its sequence's block table
# starts in `block_tables`, how many tokens of its span are left, its row of `cos_sin`, and the last position
# that it attends to.
POSITION, TABLE_START, REMAINING, ROPE_ROW, LAST_KEY = range(5)

_QUERY_TILE = 48  # rows of scores in a task
_KEY_TILE = 256  # keys scored at a time. The online softmax spans these tiles, so scratch space is fixed.

# Spare columns keep the rows out of each other's cache sets.
_scores = stack_array(_QUERY_TILE * (_KEY_TILE + 16))
_stats = stack_array(2 * _QUERY_TILE)


@subroutine
def apply_rope(x: Floats, cos_sin: Floats, position: int, scale: float, out: Floats) -> None:
    half, factor = cos_sin.shape[1] // 2, np.float32(scale)
    unrotated, out_unrotated = x[2 * half :], out[2 * half :]
    for i in range(len(unrotated)):
        out_unrotated[i] = unrotated[i] * factor
    if not half:
        return
    cos, sin = cos_sin[position, :half], cos_sin[position, half:]
    low, high, out_high = x[:half], x[half:], out[half:]
    for i in range(half):
        a, b = low[i], high[i]
        out[i], out_high[i] = (a * cos[i] - b * sin[i]) * factor, (b * cos[i] + a * sin[i]) * factor


@subroutine
def _to_int8(x: Floats) -> np.float32:
    """Round a vector to whole numbers that fit in int8, in place, and return their scale."""
    largest = total = np.float32(0)
    for i in range(len(x)):
        largest, total = max(largest, abs(x[i])), total + x[i]
    inverse = np.float32(127) / max(largest, np.float32(1e-30))
    for i in range(len(x)):
        x[i] = np.rint(x[i] * inverse)
    return np.float32(largest / np.float32(127) if total == total else total)  # a NaN is kept in the scale


@llvm_intrinsic(types.uint16(types.float32))
def _half_bits(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
    return builder.bitcast(builder.fptrunc(values[0], ir.HalfType()), ir.IntType(16))


def _store_vector(x: Floats, block: NDArray[np.uint8], layout: int, first: int, step: int) -> None:
    """Write a vector to every `step`th element of a block. Float16 saturates, and keeps a NaN."""
    if layout == _FLOAT32:
        floats = block[4 * first :].view(np.float32)
        for i in range(len(x)):
            floats[i * step] = x[i]
    elif layout == _FLOAT16:
        halves = block[2 * first :].view(np.uint16)
        for i in range(len(x)):
            value = _MAX_HALF if x[i] > _MAX_HALF else x[i]
            halves[i * step] = _half_bits(-_MAX_HALF if value < -_MAX_HALF else value)
    else:
        for i in range(len(x)):
            block[first + i * step] = np.int8(x[i])


_store = subroutine(_store_vector, forceinline=True)


@subroutine
def _scales_address(cache: Cache, block: int, head: int) -> int:
    return _address(cache, block, head) + int(cache.shape[2]) - 4 * PANEL


@subroutine
def _apply_scales(scores: Floats, address: int) -> None:
    scales = row_at(address, PANEL)[0]
    for row in range(len(scores)):
        for i in range(scores.shape[1]):
            scores[row, i] *= scales[i]


@parallel
def _rope_and_store(
    task: int,
    qkv: Floats,
    queries: Floats,
    keys: Cache,
    values: Cache,
    layout: int,
    cos_sin: Floats,
    qk_norm: Floats,
    eps: float,
    scale: float,
    token_info: Ints,
    block_tables: Ints,
) -> None:
    """For a KV head and some tokens: apply RoPE, write the queries to `queries`, and cache the rest."""
    kv_heads, rows, group, dim = queries.shape
    head, first_row = task % kv_heads, task // kv_heads * PANEL
    for row in range(first_row, min(rows, first_row + PANEL)):
        position, rope_row = token_info[row, POSITION], token_info[row, ROPE_ROW]
        for index in range(group):
            query = qkv[row, head * group + index]
            if len(qk_norm):
                rms_norm_in_place(query, qk_norm[0], eps)
            apply_rope(query, cos_sin, rope_row, scale, queries[head, row, index])

        key, value = qkv[row, kv_heads * group + head], qkv[row, kv_heads * (group + 1) + head]
        if len(qk_norm):
            rms_norm_in_place(key, qk_norm[1], eps)
        apply_rope(key, cos_sin, rope_row, 1.0, key)
        block, slot = block_tables[token_info[row, TABLE_START] + position // PANEL], position % PANEL
        if layout == _INT8:
            row_at(_scales_address(keys, block, head), PANEL)[0, slot] = _to_int8(key)
            row_at(_scales_address(values, block, head), PANEL)[0, slot] = _to_int8(value)
        _store(key, keys[block, head], layout, slot, PANEL)
        for first in range(0, dim, PANEL):
            _store(value[first : first + PANEL], values[block, head], layout, (first + slot) * PANEL, 1)


@subroutine
def _softcap(scores: Floats, softcap: np.float32) -> None:
    """Compute `softcap * tanh(scores / softcap)` in place."""
    use_widest_vectors()
    one, slope = np.float32(1), np.float32(2) / softcap
    for i in range(len(scores)):
        exp_2x = exp(scores[i] * slope)
        scores[i] = softcap * ((exp_2x - one) / (exp_2x + one))


@parallel
def _attend_tile(
    task: int,
    queries: Floats,
    sums: Floats,
    keys: Cache,
    values: Cache,
    layout: int,
    sinks: Floats,
    softcap: float,
    window: int,
    token_info: Ints,
    block_tables: Ints,
    tiles: Ints,
    out: Floats,
) -> None:
    """Compute one KV head's attention for one tile of a sequence's queries."""
    head, tile = task % len(queries), task // len(queries)
    group, dim = out.shape[2], out.shape[3]
    low, high = tiles[tile, 0], tiles[tile, 1]
    q, output = queries[head, low:high], sums[head, low:high]
    block_table = block_tables[token_info[low // group, TABLE_START] :]
    first_key = max(0, token_info[low // group, POSITION] + 1 - window)
    length = token_info[(high - 1) // group, LAST_KEY] + 1

    scores = _scores(len(q), _KEY_TILE + 16)
    stats = _stats(len(q), 2)
    for row in range(len(q)):
        stats[row, 0], stats[row, 1] = LOWEST, 0
        if len(sinks):
            stats[row, 0], stats[row, 1] = sinks[head * group + (low + row) % group], 1
        output[row].fill(0)

    for start in range(first_key // _KEY_TILE * _KEY_TILE, length, _KEY_TILE):
        count = min(_KEY_TILE, length - start)
        blocks = block_table[start // PANEL : (start + count + PANEL - 1) // PANEL]
        # Blocks behind the window may belong to other sequences by now. Their scores are masked.
        first, last = max(0, first_key - start) // PANEL, len(blocks) - 1
        if start + count < length:
            following = _address(keys, block_table[(start + count) // PANEL], head)
        else:  # this thread's next task is probably the next head
            following = _address(keys, block_table[first_key // PANEL], head + 1)
        for i in range(first, len(blocks)):
            prefetch = (
                _address(keys, blocks[i + 1], head) if i < last else _address(values, blocks[first], head)
            )
            block = scores[:, i * PANEL : (i + 1) * PANEL]
            matmul(q, _address(keys, blocks[i], head), layout, block, False, prefetch)
            if layout == _INT8:
                _apply_scales(block, _scales_address(keys, blocks[i], head))
        for row in range(len(q)):
            begin = token_info[(low + row) // group, POSITION] + 1 - window - start
            end = token_info[(low + row) // group, LAST_KEY] + 1 - start
            padded = scores[row, : len(blocks) * PANEL]
            if softcap:
                _softcap(padded, np.float32(softcap))
            online_softmax(padded, max(0, begin), max(0, end), 1.0, stats[row], output[row])
        for i in range(first, len(blocks)):
            # Slots past the sequence's end hold stale values, which may be NaN: never read them.
            weights = scores[:, i * PANEL : min(count, (i + 1) * PANEL)]
            if layout == _INT8:
                _apply_scales(weights, _scales_address(values, blocks[i], head))
            panels = _address(values, blocks[i], head)
            prefetch = _address(values, blocks[i + 1], head) if i < last else following
            for column in range(0, dim, PANEL):
                offset, features = panel_bytes(layout, column), output[:, column : column + PANEL]
                matmul(weights, panels + offset, layout, features, True, prefetch + offset)

    for row in range(len(q)):
        result = out[(low + row) // group, head, (low + row) % group]
        inverse_sum = np.float32(1) / stats[row, 1]
        for i in range(dim):
            result[i] = output[row, i] * inverse_sum


@subroutine
def _address(cache: Cache, block: int, head: int) -> int:
    return int(np.int64(cache.ctypes.data) + block * cache.strides[0] + head * cache.strides[1])


@kernel
def paged_attention(
    state: Ints,
    qkv: Floats,
    keys: Cache,
    values: Cache,
    layout: int,
    cos_sin: Floats,
    sinks: Floats,
    qk_norm: Floats,
    eps: float,
    scale: float,
    softcap: float,
    window: int,
    token_info: Ints,
    block_tables: Ints,
    out: Floats,
) -> None:
    rows, kv_heads, dim = len(qkv), keys.shape[1], qk_norm.shape[1]
    group = out.shape[1] // (kv_heads * dim)
    queries = np.empty((kv_heads, rows, group, dim), np.float32)
    heads = qkv.reshape(rows, kv_heads * (group + 2), dim)
    operands = heads, queries, keys, values, layout, cos_sin, qk_norm, eps, scale, token_info, block_tables
    _rope_and_store(state, kv_heads * -(-rows // PANEL), operands)

    # From here on, a KV head's queries are a list of `rows * group`, cut into tiles within each span.
    tiles, count, low = np.empty((rows * group, 2), np.int64), 0, 0
    while low < rows * group:
        high = min(low + _QUERY_TILE, (low // group + token_info[low // group, REMAINING]) * group)
        tiles[count, 0], tiles[count, 1] = low, high
        count, low = count + 1, high
    flat = queries.reshape(kv_heads, rows * group, dim)
    sums, grouped = np.empty(flat.shape, np.float32), out.reshape(rows, kv_heads, group, dim)
    arguments = (
        flat,
        sums,
        keys,
        values,
        layout,
        sinks,
        softcap,
        window,
        token_info,
        block_tables,
        tiles,
        grouped,
    )
    _attend_tile(state, count * kv_heads, arguments)
