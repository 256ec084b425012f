"""Attention over whole sequences that are concatenated without padding.

Keys and values are first packed into panels, so that both of attention's products are the usual matmul.
Each sequence starts a new panel of keys, and so its result does not depend on the rest of the batch.
"""

import numpy as np
import torch

from app.kernels.cpu.attention import apply_rope
from app.kernels.cpu.elementwise import rms_norm_in_place
from app.kernels.cpu.jit import Floats, Ints, kernel, stack_array
from app.kernels.cpu.panels import matmul
from app.kernels.cpu.softmax import LOWEST, address_of, online_softmax, rescale
from app.kernels.cpu.thread_pool import parallel
from app.kernels.cpu.tiles import LAYOUTS, PANEL, TILE_ROWS, PanelLayout

_FLOAT32 = LAYOUTS.index(PanelLayout(torch.float32, PANEL))
_QUERY_TILE = 8 * TILE_ROWS
_KEY_TILE = 256  # keys scored at a time. The softmax is carried from one such tile to the next.

# The columns of a tile of queries: its sequence's first row, length and first panel, and its own position.
_FIRST_ROW, _LENGTH, _FIRST_PANEL, _POSITION = range(4)

_scores = stack_array(_QUERY_TILE * (_KEY_TILE + 16))  # the spare columns keep rows in separate cache sets
_running = stack_array(2 * _QUERY_TILE)


@parallel
def _pack(
    task: int,
    qkv: Floats,
    keys: Floats,
    values: Floats,
    cos_sin: Floats,
    qk_norm: Floats,
    eps: float,
    tiles: Ints,
) -> None:
    """For one tile's tokens: apply the norms and RoPE in place, and copy the keys and values to panels."""
    tile, kv_heads, dim = tiles[task], len(keys), qkv.shape[2]
    num_heads = qkv.shape[1] - 2 * kv_heads
    first, end = tile[_POSITION], min(tile[_LENGTH], tile[_POSITION] + _QUERY_TILE)
    for position in range(first, end if len(qk_norm) or len(cos_sin) else first):
        for head in range(num_heads + kv_heads):
            vector = qkv[tile[_FIRST_ROW] + position, head]
            if len(qk_norm):
                rms_norm_in_place(vector, qk_norm[int(head >= num_heads)], eps)
            if len(cos_sin):
                apply_rope(vector, cos_sin, position, 1.0, vector)
    for head in range(kv_heads):
        for position in range(first, end):
            row, slot = tile[_FIRST_ROW] + position, tile[_FIRST_PANEL] * PANEL + position
            key, column = qkv[row, num_heads + head], keys[head, slot // PANEL, :, slot % PANEL]
            for i in range(dim):
                column[i] = key[i]
            for panel in range(values.shape[1]):
                source, target = (
                    qkv[row, num_heads + kv_heads + head, panel * PANEL :],
                    values[head, panel, slot],
                )
                for i in range(min(PANEL, len(source))):
                    target[i] = source[i]


@parallel
def _attend(
    task: int,
    qkv: Floats,
    keys: Floats,
    values: Floats,
    bias: Floats,
    scale: float,
    reach: tuple[int, int],
    tiles: Ints,
    out: Floats,
) -> None:
    """Compute one head's attention for one tile of queries. `reach` is how far they see back and ahead."""
    dim = keys.shape[2]
    num_heads = out.shape[1] // dim
    tile, head = tiles[task // num_heads], task % num_heads
    kv_head, length, first = head * len(keys) // num_heads, tile[_LENGTH], tile[_POSITION]
    count, row = min(_QUERY_TILE, length - first), tile[_FIRST_ROW] + first
    queries = qkv[row : row + count, head * dim : (head + 1) * dim]
    output = out[row : row + count, head * dim : (head + 1) * dim]
    scores, running = _scores(count, _KEY_TILE + 16), _running(count, 2)
    for query in range(count):
        running[query, 0], running[query, 1] = LOWEST, 0

    first_key, end_key = max(0, first - reach[0]) // PANEL * PANEL, min(length, first + count + reach[1])
    for start in range(first_key, end_key, _KEY_TILE):
        width, slot = min(_KEY_TILE, end_key - start), tile[_FIRST_PANEL] * PANEL + start
        panels = address_of(keys[kv_head, slot // PANEL])
        padded = scores[:, : -(-width // PANEL) * PANEL]
        matmul(queries, panels, _FLOAT32, padded, False, panels)
        for query in range(count):
            offset = start - first - query  # from the query to the first of these keys
            if len(bias):
                own, shifted = scores[query], bias[head, bias.shape[1] // 2 + offset :]
                for i in range(width):
                    own[i] += shifted[i]
            begin, end = max(0, -reach[0] - offset), max(0, min(width, reach[1] + 1 - offset))
            earlier = output[query, : dim if start > first_key else 0]
            online_softmax(padded[query], begin, end, scale, running[query], earlier)
        for panel in range(values.shape[1]):
            address = address_of(values[kv_head, panel, slot])
            features = output[:, panel * PANEL : (panel + 1) * PANEL]
            matmul(scores[:, :width], address, _FLOAT32, features, start > first_key, address)
    for query in range(count):
        rescale(output[query], np.float32(1) / running[query, 1])


@kernel
def attention(
    state: Ints,
    qkv: Floats,
    positions: Ints,
    cos_sin: Floats,
    qk_norm: Floats,
    bias: Floats,
    eps: float,
    scale: float,
    reach: tuple[int, int],
    out: Floats,
) -> None:
    """Attend within each sequence. One begins at each position 0. `bias` is in units of unscaled scores."""
    rows, dim = len(qkv), qk_norm.shape[1]
    kv_heads = (qkv.shape[1] - out.shape[1]) // (2 * dim)
    tiles, count, panels, start = np.empty((rows, 4), np.int64), 0, 0, 0
    for end in range(1, rows + 1):
        if end == rows or positions[end] == 0:
            for position in range(0, end - start, _QUERY_TILE):
                tile = tiles[count]
                tile[_FIRST_ROW], tile[_LENGTH] = start, end - start
                tile[_FIRST_PANEL], tile[_POSITION] = panels, position
                count += 1
            panels, start = panels - (start - end) // PANEL, end
    # Slots that no token fills are multiplied too. Stale bits there could be slow denormals.
    keys = np.zeros((kv_heads, panels, dim, PANEL), np.float32)
    values = np.zeros((kv_heads, -(-dim // PANEL), panels * PANEL, PANEL), np.float32)
    heads = qkv.reshape(rows, qkv.shape[1] // dim, dim)
    _pack(state, count, (heads, keys, values, cos_sin, qk_norm, eps, tiles))
    _attend(state, count * (out.shape[1] // dim), (qkv, keys, values, bias, scale, reach, tiles, out))
