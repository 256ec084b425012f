"""Paged attention with an online softmax.

A program takes one tile of the plan and some query heads that share a KV head, so it reads their keys once.
Single rows alone would leave most of the card idle: their keys are split among programs, and then merged.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import knobs

from app.kernels.cuda.plan import CHUNK_ROWS, Plan
from app.kernels.tensors import BLOCK_SIZE, KvCache

LEAST_DOT = 16  # of each side of a product on tensor cores
TILE_BYTES = 2**15  # of queries, and of keys with values: a few must fit the 99 KB of a small card's SM
BUSY_PROGRAMS = 512  # enough to fill a large card
MOST_SPLITS = 16
NO_WINDOW = 2**30


def attend(queries: Tensor, cache: KvCache, plan: Plan) -> Tensor:
    shape, output = cache.attention, torch.empty_like(queries)
    padded = max(LEAST_DOT, triton.next_power_of_2(shape.head_dim))
    group, fit = shape.heads // shape.kv_heads, _tile_bytes() // (padded * queries.element_size())

    def launch(tiles: Tensor, rows: int, heads: int, splits: int, out: Tensor, stats: Tensor | None) -> None:
        _attend[len(tiles), shape.kv_heads * triton.cdiv(group, heads), splits](
            *(queries, cache.keys, cache.values, tiles, plan.blocks, out, stats),
            scale=shape.score_scale,
            window=min(shape.window or NO_WINDOW, NO_WINDOW),
            SOFTCAP=shape.softcap,
            KV_HEADS=shape.kv_heads,
            GROUP=group,
            DIM=shape.head_dim,
            PADDED=padded,
            ROWS=rows,
            HEADS=heads,
            KEYS=max(LEAST_DOT, min(64, fit // 2)),
            BLOCK=BLOCK_SIZE,
            num_warps=8 if rows * heads * padded > 2**13 else 4,
            num_stages=2,
        )

    if len(plan.chunks):
        heads = max(1, min(triton.next_power_of_2(group), min(128, fit) // CHUNK_ROWS))
        launch(plan.chunks, CHUNK_ROWS, heads, 1, output, None)
    if singles := len(plan.singles):
        splits = max(1, min(MOST_SPLITS, BUSY_PROGRAMS // (singles * shape.kv_heads)))
        sums = queries.new_empty(singles, shape.heads, splits, shape.head_dim, dtype=torch.float32)
        stats = sums.new_empty(singles, shape.heads, splits, 2)
        launch(plan.singles, 1, LEAST_DOT, splits, sums, stats)
        _merge[singles, shape.heads](
            sums, stats, plan.singles, output, splits, shape.head_dim, padded, MOST_SPLITS
        )
    return output.flatten(1)


@functools.cache
def _tile_bytes() -> int:
    """Cards before Ampere, such as the T4, may have only 64 KB."""
    is_old = not knobs.runtime.interpret and triton.runtime.driver.active.get_current_target().arch in (
        70,
        75,
    )
    return TILE_BYTES // 2 if is_old else TILE_BYTES


@triton.jit(do_not_specialize=["window"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    stats: tl.tensor,
    scale: float,
    window: int,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With `stats`, `out` gets each split's weighted sum, and `stats` its top score and total weight."""
    tile = tiles + 4 * tl.program_id(0)
    first_row, count = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    if count == 0:
        return
    start, own_blocks = tl.load(tile + 2).to(tl.int32), blocks + tl.load(tile + 3)

    kv_head, lane, dim = tl.program_id(1) % KV_HEADS, tl.arange(0, ROWS * HEADS), tl.arange(0, PADDED)
    token, member = lane // HEADS, tl.program_id(1) // KV_HEADS * HEADS + lane % HEADS
    head, position = kv_head * GROUP + member, start + token
    real = (token < count) & (member < GROUP)
    inside = real[:, None] & (dim < DIM)[None, :]
    place = ((first_row + token) * (KV_HEADS * GROUP) + head)[:, None] * DIM + dim[None, :]
    query = tl.load(queries + place, inside, 0.0)

    split, splits = tl.program_id(2), tl.num_programs(2)
    oldest, end = tl.maximum(start + 1 - window, 0), start + count
    share = tl.cdiv(end - oldest, splits * KEYS) * KEYS
    oldest += split * share
    end = tl.minimum(end, oldest + share)

    top = tl.full([ROWS * HEADS], -1e30, tl.float32)  # finite, so that a row which sees nothing yet stays so
    total = tl.zeros([ROWS * HEADS], tl.float32)
    weighted = tl.zeros([ROWS * HEADS, PADDED], tl.float32)
    for first_key in range(oldest, end, KEYS):
        key = first_key + tl.arange(0, KEYS)
        slot = tl.load(own_blocks + key // BLOCK, key < end, 0) * BLOCK + key % BLOCK
        cached = (slot * KV_HEADS + kv_head)[:, None] * DIM + dim[None, :]
        written = (key < end)[:, None] & (dim < DIM)[None, :]  # the rest of a block may hold anything

        scores = tl.dot(query, tl.trans(tl.load(keys + cached, written, 0.0)), input_precision="ieee") * scale
        if SOFTCAP is not None:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        behind = position[:, None] - key[None, :]
        scores = tl.where((behind >= 0) & (behind < window) & (key < end)[None, :], scores, -float("inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        fade, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        value = tl.load(values + cached, written, 0.0)
        weighted = tl.dot(weights.to(value.dtype), value, weighted * fade[:, None], input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(weights, 1)

    if stats is None:
        tl.store(out + place, weighted / tl.where(real, total, 1.0)[:, None], inside)
    else:
        part = (tl.program_id(0) * (KV_HEADS * GROUP) + head) * splits + split
        tl.store(out + part[:, None] * DIM + dim[None, :], weighted, inside)
        tl.store(stats + 2 * part, top, real)
        tl.store(stats + 2 * part + 1, total, real)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    sums: tl.tensor,
    stats: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    splits: int,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    tile, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if tl.load(tiles + 4 * tile + 1) == 0:
        return
    split, dim = tl.arange(0, SPLITS), tl.arange(0, PADDED)
    part, used = (tile * heads + head) * splits + split, split < splits
    top = tl.load(stats + 2 * part, used, -1e30)
    fade = tl.exp(top - tl.max(top))
    total = tl.sum(fade * tl.load(stats + 2 * part + 1, used, 0.0))
    weighted = tl.load(sums + part[:, None] * DIM + dim[None, :], used[:, None] & (dim < DIM)[None, :], 0.0)
    row = tl.load(tiles + 4 * tile)
    tl.store(out + (row * heads + head) * DIM + dim, tl.sum(fade[:, None] * weighted, 0) / total, dim < DIM)
