"""Paged attention.

A block holds PANEL tokens, laid out so that both of attention's products are products with panels: its keys
are one panel, `[head_dim, tokens]`, and its values are panels of `[tokens, PANEL features]`. The query heads
that share a KV head are rows of the same product, so each block is read once for the group.
"""

import numpy as np

from app.kernels.cpu.elementwise import exp, normalise
from app.kernels.cpu.jit import Floats, Ints, inner, kernel, scratch, use_widest_vectors
from app.kernels.cpu.panels import FLOAT32, multiply
from app.kernels.cpu.thread_pool import parallel
from app.kernels.cpu.tiles import PANEL

# Columns of `tokens`, which has a line for each row of the batch.
POSITION, TABLE, REMAINING = range(3)  # where its sequence's blocks begin in `blocks`; rows left in its span

_QUERIES = 48  # rows of scores in a task
_KEYS = 256  # scored at a time. The softmax is carried across these stretches, so scratch space is fixed.
_LOWEST, _HIDDEN = np.float32(-1e37), np.float32(-2e37)  # a hidden score has no weight even beside the lowest

_scores = scratch(_QUERIES * (_KEYS + 16))  # spare columns keep the rows out of each other's cache sets
_running = scratch(2 * _QUERIES)


@inner
def _rotate(x: Floats, rotary: Floats, position: int, scale: float, out: Floats) -> None:
    half, factor = len(x) // 2, np.float32(scale)
    if not len(rotary):
        for i in range(len(x)):
            out[i] = x[i] * factor
        return
    cos, sin = rotary[position, :half], rotary[position, half:]
    low, high, out_high = x[:half], x[half:], out[half:]
    for i in range(half):
        a, b = low[i], high[i]
        out[i], out_high[i] = (a * cos[i] - b * sin[i]) * factor, (b * cos[i] + a * sin[i]) * factor


@parallel
def _prepare(
    task: int,
    qkv: Floats,
    queries: Floats,
    keys: Floats,
    values: Floats,
    rotary: Floats,
    qk_norm: Floats,
    eps: float,
    scale: float,
    tokens: Ints,
    blocks: Ints,
) -> None:
    """For one KV head and one row: rotate its queries into place, and store its key and value."""
    kv_heads, rows, group, dim = queries.shape
    head, row = task // rows, task % rows
    position = tokens[row, POSITION]
    for member in range(group):
        query = qkv[row, head * group + member]
        if len(qk_norm):
            normalise(query, qk_norm[0], eps)
        _rotate(query, rotary, position, scale, queries[head, row, member])

    key, value = qkv[row, kv_heads * group + head], qkv[row, kv_heads * (group + 1) + head]
    if len(qk_norm):
        normalise(key, qk_norm[1], eps)
    _rotate(key, rotary, position, 1.0, key)
    block, slot = blocks[tokens[row, TABLE] + position // PANEL], position % PANEL
    for i in range(dim):
        keys[block, head, i, slot] = key[i]
        values[block, head, i // PANEL, slot, i % PANEL] = value[i]


def _largest(x: Floats, largest: np.float32) -> np.float32:
    for i in range(len(x)):
        largest = x[i] if x[i] > largest else largest
    return largest


largest = inner(_largest, fastmath=True)  # a NaN may be passed over here; `exp` will not


@inner
def _cap(scores: Floats, softcap: np.float32) -> None:
    """`softcap * tanh(scores / softcap)`, in place."""
    use_widest_vectors()
    one, slope = np.float32(1), np.float32(2) / softcap
    for i in range(len(scores)):
        grown = exp(scores[i] * slope)
        scores[i] = softcap * ((grown - one) / (grown + one))


@inner
def _soften(scores: Floats, first: int, end: int, running: Floats, output: Floats) -> None:
    """Turn whole blocks of one query's scores into weights, of which only `first:end` may be seen.

    `running` is its largest score and its sum of weights so far; `output` is rescaled to match.
    """
    use_widest_vectors()
    scores[:first].fill(_HIDDEN)
    scores[end:].fill(_HIDDEN)
    seen = scores[: (end + PANEL - 1) // PANEL * PANEL]  # the same for this query in any batch, as is its sum
    peak, total = largest(seen, running[0]), np.float32(0)
    for i in range(len(seen)):
        seen[i] = exp(seen[i] - peak)
        total += seen[i]
    scores[len(seen) :].fill(0)
    shrink = exp(running[0] - peak)
    running[0], running[1] = peak, running[1] * shrink + total
    for i in range(len(output)):
        output[i] *= shrink


@parallel
def _attend(
    task: int,
    queries: Floats,
    sums: Floats,
    keys: Floats,
    values: Floats,
    softcap: float,
    window: int,
    tokens: Ints,
    blocks: Ints,
    pieces: Ints,
    out: Floats,
) -> None:
    """One KV head's attention for a few queries of one sequence."""
    head, piece = task % len(queries), task // len(queries)
    group, dim = out.shape[2], out.shape[3]
    low, high = pieces[piece, 0], pieces[piece, 1]
    q, output = queries[head, low:high], sums[head, low:high]
    table = blocks[tokens[low // group, TABLE] :]
    oldest = max(0, tokens[low // group, POSITION] + 1 - window)
    length = tokens[(high - 1) // group, POSITION] + 1

    scores = _scores(len(q), _KEYS + 16)
    running = _running(len(q), 2)
    for row in range(len(q)):
        running[row, 0], running[row, 1] = _LOWEST, 0
        output[row].fill(0)

    for start in range(oldest // _KEYS * _KEYS, length, _KEYS):
        count = min(_KEYS, length - start)
        stretch = table[start // PANEL : (start + count + PANEL - 1) // PANEL]
        last = len(stretch) - 1
        for i in range(len(stretch)):
            then = _address(keys, stretch[i + 1], head) if i < last else _address(values, stretch[0], head)
            block = scores[:, i * PANEL : (i + 1) * PANEL]
            multiply(q, _address(keys, stretch[i], head), FLOAT32, block, False, then)
        for row in range(len(q)):
            end = tokens[(low + row) // group, POSITION] + 1 - start
            padded = scores[row, : len(stretch) * PANEL]
            if softcap:
                _cap(padded, np.float32(softcap))
            _soften(padded, max(0, end - window), max(0, end), running[row], output[row])
        for i in range(len(stretch)):
            # Slots past the sequence's end hold leftovers, which may be NaN: never read them.
            weights = scores[:, i * PANEL : min(count, (i + 1) * PANEL)]
            here = _address(values, stretch[i], head)
            then = _address(values, stretch[min(i + 1, last)], head)
            for column in range(0, dim, PANEL):
                offset, features = 4 * column * PANEL, output[:, column : column + PANEL]
                multiply(weights, here + offset, FLOAT32, features, True, then + offset)

    for row in range(len(q)):
        result, share = out[(low + row) // group, head, (low + row) % group], np.float32(1) / running[row, 1]
        for i in range(dim):
            result[i] = output[row, i] * share


@inner
def _address(cache: Floats, block: int, head: int) -> int:
    return int(np.int64(cache.ctypes.data) + block * cache.strides[0] + head * cache.strides[1])


@kernel
def attend(
    board: Ints,
    qkv: Floats,
    keys: Floats,
    values: Floats,
    rotary: Floats,
    qk_norm: Floats,
    eps: float,
    scale: float,
    softcap: float,
    window: int,
    tokens: Ints,
    blocks: Ints,
    out: Floats,
) -> None:
    rows, kv_heads, dim = len(qkv), keys.shape[1], keys.shape[2]
    group = out.shape[1] // (kv_heads * dim)
    queries = np.empty((kv_heads, rows, group, dim), np.float32)
    heads = qkv.reshape(rows, kv_heads * (group + 2), dim)
    operands = heads, queries, keys, values, rotary, qk_norm, eps, scale, tokens, blocks
    _prepare(board, kv_heads * rows, operands)

    # From here on, a KV head's queries are a list of `rows * group`, cut into pieces within each span.
    pieces, count, low = np.empty((rows * group, 2), np.int64), 0, 0
    while low < rows * group:
        high = min(low + _QUERIES, (low // group + tokens[low // group, REMAINING]) * group)
        pieces[count, 0], pieces[count, 1] = low, high
        count, low = count + 1, high
    listed = queries.reshape(kv_heads, rows * group, dim)
    sums, grouped = np.empty(listed.shape, np.float32), out.reshape(rows, kv_heads, group, dim)
    arguments = listed, sums, keys, values, softcap, window, tokens, blocks, pieces, grouped
    _attend(board, count * kv_heads, arguments)
