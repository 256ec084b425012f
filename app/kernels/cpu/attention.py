"""Paged attention on the CPU, over the blocks that `kv_blocks` describes.

The query heads that share a KV head are rows of the same matmul, so each block is read once for the group.
"""

import numpy as np

from app.kernels.cpu import kv_blocks
from app.kernels.cpu.elementwise import exp, rms_norm_in_place
from app.kernels.cpu.jit import Floats, Ints, kernel, stack_array, subroutine, use_widest_vectors
from app.kernels.cpu.kv_blocks import INT8, INT16, MAX_WEIGHT, Cache, address
from app.kernels.cpu.panels import matmul, panel_bytes
from app.kernels.cpu.softmax import LOWEST, pack_shorts, scaled_softmax
from app.kernels.cpu.thread_pool import parallel
from app.kernels.cpu.tiles import PANEL

# Columns of `token_info`, which has a row for each token: its position, where its sequence's block table
# starts in `block_tables`, how many tokens of its span are left, its row of `cos_sin`, and the last position
# that it attends to.
POSITION, TABLE_START, REMAINING, ROPE_ROW, LAST_KEY = range(5)

_QUERY_TILE = 48  # rows of scores in a task
_KEY_TILE = 256  # keys scored at a time. The online softmax spans these tiles, so scratch space is fixed.

# Spare columns keep the rows out of each other's cache sets.
_scores = stack_array(_QUERY_TILE * (_KEY_TILE + 16))
_scales = stack_array(3 * _KEY_TILE)  # of a tile's keys, of its values, and ones

# For each query: what `scaled_softmax` keeps, and the scale of the query if it is rounded.
_MAXIMUM, _SUM, _LARGEST_WEIGHT, _QUERY_SCALE = range(4)
_stats = stack_array(4 * _QUERY_TILE)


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
    kv_heads, rows, group, _ = queries.shape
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
        kv_blocks.store_key(key, keys, layout, block, head, slot)
        kv_blocks.store_value(value, values, layout, block, head, slot)


@subroutine
def _softcap(scores: Floats, key_scales: Floats, query_scale: np.float32, softcap: np.float32) -> None:
    """Scale scores, and compute `softcap * tanh(scores / softcap)` in place."""
    use_widest_vectors()
    one, slope = np.float32(1), np.float32(2) * query_scale / softcap
    for i in range(len(scores)):
        exp_2x = exp(scores[i] * key_scales[i] * slope)
        scores[i] = softcap * ((exp_2x - one) / (exp_2x + one))


@subroutine
def _add_values(
    weights: Floats, values: Cache, layout: int, blocks: Ints, head: int, following: int, output: Floats
) -> None:
    """Add some blocks' values to `output`, with a weight for each token. `following` is read next."""
    pair = 2 if layout == INT16 else 1  # the weights in a float's place
    for i in range(len(blocks)):
        own = weights[:, i * PANEL // pair : (i + 1) * PANEL // pair]
        panels = address(values, blocks[i], head)
        prefetch = address(values, blocks[i + 1], head) if i + 1 < len(blocks) else following
        for column in range(0, output.shape[1], PANEL):
            offset, features = panel_bytes(layout, column // pair), output[:, column : column + PANEL]
            matmul(own, panels + offset, layout, features, True, prefetch + offset)


@subroutine
def _add_scaled(partial: Floats, factor: np.float32, output: Floats) -> None:
    """Add a multiple of `partial` to `output`, and zero it."""
    use_widest_vectors()
    for i in range(len(output)):
        output[i] += partial[i] * factor
        partial[i] = 0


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
    q, output, partial = queries[head, low:high], sums[0, head, low:high], sums[1, head, low:high]
    block_table = block_tables[token_info[low // group, TABLE_START] :]
    first_key = max(0, token_info[low // group, POSITION] + 1 - window)
    length = token_info[(high - 1) // group, LAST_KEY] + 1

    scores, stats, scales = _scores(len(q), _KEY_TILE + 16), _stats(len(q), 4), _scales(3, _KEY_TILE)
    key_scales, value_scales, ones = scales[0], scales[1], scales[2]
    scales.fill(1)
    for row in range(len(q)):
        scale = kv_blocks.to_int16(q[row]) if layout == INT16 else np.float32(1)
        stats[row, _MAXIMUM], stats[row, _SUM], stats[row, _QUERY_SCALE] = LOWEST, 0, scale
        if len(sinks):
            sink = sinks[head * group + (low + row) % group]
            stats[row, _MAXIMUM], stats[row, _SUM] = sink if softcap else sink / scale, 1
        output[row].fill(0)
        partial[row].fill(0)
    depth, has_scales = (dim + 1) // 2 if layout == INT16 else dim, layout in (INT8, INT16)

    for start in range(first_key // _KEY_TILE * _KEY_TILE, length, _KEY_TILE):
        count = min(_KEY_TILE, length - start)
        blocks = block_table[start // PANEL : (start + count + PANEL - 1) // PANEL]
        # Blocks behind the window may belong to other sequences by now. Their scores are masked.
        first, last = max(0, first_key - start) // PANEL, len(blocks) - 1
        if has_scales:
            kv_blocks.prefetch_scales(keys, blocks[first:], head)
            kv_blocks.prefetch_scales(values, blocks[first:], head)
        for i in range(first, len(blocks)):
            prefetch = (
                address(keys, blocks[i + 1], head) if i < last else address(values, blocks[first], head)
            )
            block = scores[:, i * PANEL : (i + 1) * PANEL]
            matmul(q[:, :depth], address(keys, blocks[i], head), layout, block, False, prefetch)
        if has_scales:
            kv_blocks.gather_scales(keys, blocks, head, first, count, key_scales)
            kv_blocks.gather_scales(values, blocks, head, first, count, value_scales)

        for row in range(len(q)):
            begin = token_info[(low + row) // group, POSITION] + 1 - window - start
            end = token_info[(low + row) // group, LAST_KEY] + 1 - start
            padded, scale, unapplied = (
                scores[row, : len(blocks) * PANEL],
                stats[row, _QUERY_SCALE],
                key_scales,
            )
            if softcap:
                _softcap(padded, key_scales, scale, np.float32(softcap))
                scale, unapplied = np.float32(1), ones
            visible = max(0, begin), max(0, end)
            scaled_softmax(padded, visible, scale, unapplied, value_scales, stats[row], output[row])
            if layout == INT16:
                pack_shorts(padded, MAX_WEIGHT / stats[row, _LARGEST_WEIGHT])

        if start + count < length:
            following = address(keys, block_table[(start + count) // PANEL], head)
        else:  # this thread's next task is probably the next head
            following = address(keys, block_table[first_key // PANEL], head + 1)
        if layout == INT16:
            pairs = scores[:, first * PANEL // 2 : (count + 1) // 2]
            _add_values(pairs, values, layout, blocks[first:], head, following, partial)
            for row in range(len(q)):
                _add_scaled(partial[row], stats[row, _LARGEST_WEIGHT] / MAX_WEIGHT, output[row])
        else:  # slots past the sequence's end hold stale values, which may be NaN: never read them
            _add_values(
                scores[:, first * PANEL : count], values, layout, blocks[first:], head, following, output
            )

    for row in range(len(q)):
        result = out[(low + row) // group, head, (low + row) % group]
        inverse_sum = np.float32(1) / stats[row, _SUM]
        for i in range(dim):
            result[i] = output[row, i] * inverse_sum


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
    sums, grouped = np.empty((2, *flat.shape), np.float32), out.reshape(rows, kv_heads, group, dim)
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
