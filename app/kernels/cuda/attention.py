"""RoPE, the write to the KV cache, and paged attention with an online softmax.

A program takes one tile of the batch and some query heads that share a KV head, so it reads their keys once.
Decode rows alone would leave most of the GPU idle, so, as in flash-decoding, their keys are split among
programs and the partial results are merged. A head that is too wide for one tile, as in latent attention, is
cut into slices: each program computes the whole scores, and one slice of the output.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import knobs

from app.kernels.cuda.metadata import CHUNK_ROWS, CudaMetadata
from app.kernels.torch_storage import BLOCK_SIZE, TorchKVCache

MIN_DOT_SIZE = 16  # of each side of a matmul on tensor cores
TILE_BYTES = 2**15  # of queries, and of keys with values: a few must fit the 99 KB of a small GPU's SM
TARGET_PROGRAMS = 512  # enough to fill a large GPU
MAX_SPLITS = 16
NO_WINDOW = 2**30
LOG2_E = tl.constexpr(1.4426950408889634)  # scores are in base 2, whose exponential is one instruction
ROTATED_VALUES = 2048  # that one program rotates and stores
MAX_SLICE = 256  # a tile of more features would not fit in shared memory


def paged_attention(
    queries: Tensor, cache: TorchKVCache, metadata: CudaMetadata, last_keys: Tensor | None = None
) -> Tensor:
    spec, output = cache.spec, torch.empty_like(queries)
    whole = max(MIN_DOT_SIZE, triton.next_power_of_2(spec.head_dim))
    padded = min(whole, MAX_SLICE)
    slices = triton.cdiv(spec.head_dim, padded)
    group, max_rows = spec.num_heads // spec.num_kv_heads, _tile_bytes() // (padded * queries.element_size())

    def launch(tiles: Tensor, rows: int, heads: int, splits: int, out: Tensor, stats: Tensor | None) -> None:
        _attend[len(tiles), spec.num_kv_heads * triton.cdiv(group, heads) * slices, splits](
            *(
                queries,
                cache.keys,
                cache.values,
                cache.scales,
                cache.sinks,
                tiles,
                metadata.block_tables,
                last_keys,
                out,
                stats,
            ),
            scale=spec.softmax_scale,
            window=min(spec.sliding_window or NO_WINDOW, NO_WINDOW),
            SOFTCAP=spec.softcap,
            KV_HEADS=spec.num_kv_heads,
            KV_PARTS=spec.kv_parts,
            GROUP=group,
            DIM=spec.head_dim,
            PADDED=padded,
            ROWS=rows,
            HEADS=heads,
            BLOCK=BLOCK_SIZE,
            KEYS=max(MIN_DOT_SIZE, min(64, max_rows // 2)),
            num_warps=8 if rows * heads * padded > 2**13 else 4,
            num_stages=2,
        )

    if len(metadata.prefill_tiles):
        heads = max(1, min(triton.next_power_of_2(group), min(128, max_rows) // CHUNK_ROWS))
        launch(metadata.prefill_tiles, CHUNK_ROWS, heads, 1, output, None)
    if count := len(metadata.decode_tiles):
        splits = max(1, min(MAX_SPLITS, TARGET_PROGRAMS // (count * spec.num_kv_heads)))
        sums = queries.new_empty(count, spec.num_heads, splits, spec.head_dim, dtype=torch.float32)
        stats = sums.new_empty(count, spec.num_heads, splits, 2)
        launch(metadata.decode_tiles, 1, MIN_DOT_SIZE, splits, sums, stats)
        _merge[count, spec.num_heads](
            sums, stats, metadata.decode_tiles, output, splits, spec.head_dim, whole, MAX_SPLITS
        )
    return output.flatten(1)


@functools.cache
def _tile_bytes() -> int:
    """Return the shared memory for one tile. GPUs before Ampere, such as the T4, may have only 64 KB."""
    arch = None if knobs.runtime.interpret else triton.runtime.driver.active.get_current_target().arch
    return TILE_BYTES // 2 if arch in (70, 75) else TILE_BYTES


@triton.jit(do_not_specialize=["window"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    kv_scales: tl.tensor,
    sinks: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    last_keys: tl.tensor,
    out: tl.tensor,
    stats: tl.tensor,
    scale: float,
    window: int,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KV_PARTS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Attend for one tile. Given `stats`, write each split's weighted sum, maximum score and weight sum."""
    index = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's last tiles take longest, so they go first
    tile = tiles + 4 * index
    first_row, count = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    if count == 0:
        return
    start, block_table = tl.load(tile + 2).to(tl.int32), block_tables + tl.load(tile + 3)

    SLICES: tl.constexpr = (DIM + PADDED - 1) // PADDED
    own_heads, dim = tl.program_id(1) // SLICES, tl.program_id(1) % SLICES * PADDED + tl.arange(0, PADDED)
    kv_head, lane = own_heads % KV_HEADS, tl.arange(0, ROWS * HEADS)
    token, in_group = lane // HEADS, own_heads // KV_HEADS * HEADS + lane % HEADS
    head, position = kv_head * GROUP + in_group, start + token
    is_valid = (token < count) & (in_group < GROUP)
    mask = is_valid[:, None] & (dim < DIM)[None, :]
    offsets = ((first_row + token) * (KV_HEADS * GROUP) + head)[:, None] * DIM
    query = tl.load(queries + offsets + dim[None, :], mask, 0.0)

    split, splits = tl.program_id(2), tl.num_programs(2)
    begin, end = tl.maximum(start + 1 - window, 0), start + count
    last_key = position
    if last_keys is not None:
        last_key = tl.load(last_keys + first_row + token, token < count, 0).to(tl.int32)
        end = tl.max(last_key) + 1
    split_size = tl.cdiv(end - begin, splits * KEYS) * KEYS
    begin += split * split_size
    end = tl.minimum(end, begin + split_size)

    row_max = tl.full([ROWS * HEADS], -1e30, tl.float32)  # finite, or a fully masked tile would give NaN
    row_sum = tl.zeros([ROWS * HEADS], tl.float32)
    if sinks is not None:  # the first split starts from it
        row_max = tl.load(sinks + head, is_valid & (split == 0), -1e30) * LOG2_E
        row_sum = (is_valid & (split == 0)).to(tl.float32)
    acc = tl.zeros([ROWS * HEADS, PADDED], tl.float32)
    for first_key in range(begin, end, KEYS):
        key = first_key + tl.arange(0, KEYS)
        slot = tl.load(block_table + key // BLOCK, key < end, 0) * BLOCK + key % BLOCK
        cached = (slot * KV_HEADS + kv_head)[:, None] * DIM
        written = (key < end)[:, None] & (dim < DIM)[None, :]  # the rest of a block may hold anything

        if SLICES == 1:
            cached_keys = tl.load(keys + cached + dim[None, :], written, 0).to(query.dtype)
            scores = tl.dot(query, tl.trans(cached_keys), input_precision="ieee")
        else:
            scores = tl.zeros([ROWS * HEADS, KEYS], tl.float32)
            for first in range(0, DIM, PADDED // 4):
                some = (first + tl.arange(0, PADDED // 4))[None, :]
                of_queries = tl.load(queries + offsets + some, is_valid[:, None] & (some < DIM), 0.0)
                of_keys = tl.load(keys + cached + some, (key < end)[:, None] & (some < DIM), 0).to(
                    query.dtype
                )
                scores = tl.dot(of_queries, tl.trans(of_keys), scores, input_precision="ieee")
        scores *= scale * LOG2_E
        if kv_scales is not None:
            own_scales = kv_scales + KV_PARTS * (slot * KV_HEADS + kv_head)
            scores *= tl.load(own_scales, key < end, 0.0)[None, :]
        if SOFTCAP is not None:
            scores = SOFTCAP * LOG2_E * (2 * tl.sigmoid(scores * (2 / (SOFTCAP * LOG2_E))) - 1)
        if (first_key + KEYS > tl.minimum(start, end)) | (start + count - first_key > window):  # at an edge
            distance = position[:, None] - key[None, :]
            is_seen = (key[None, :] <= last_key[:, None]) & (distance < window) & (key < end)[None, :]
            scores = tl.where(is_seen, scores, -float("inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale, weights = tl.exp2(row_max - new_max), tl.exp2(scores - new_max[:, None])
        value = tl.load(values + cached + dim[None, :], written, 0).to(query.dtype)
        if kv_scales is not None:
            value = (value * tl.load(own_scales + KV_PARTS - 1, key < end, 0.0)[:, None]).to(query.dtype)
        acc = tl.dot(weights.to(value.dtype), value, acc * rescale[:, None], input_precision="ieee")
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)

    if stats is None:
        tl.store(out + offsets + dim[None, :], acc / tl.where(is_valid, row_sum, 1.0)[:, None], mask)
    else:
        part = (index * (KV_HEADS * GROUP) + head) * splits + split
        tl.store(out + part[:, None] * DIM + dim[None, :], acc, mask)
        tl.store(stats + 2 * part, row_max, is_valid)
        tl.store(stats + 2 * part + 1, row_sum, is_valid)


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
    """Combine the splits of one decode row and head."""
    tile, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if tl.load(tiles + 4 * tile + 1) == 0:
        return
    split, dim = tl.arange(0, SPLITS), tl.arange(0, PADDED)
    part, used = (tile * heads + head) * splits + split, split < splits
    row_max = tl.load(stats + 2 * part, used, -1e30)
    rescale = tl.exp2(row_max - tl.max(row_max))
    row_sum = tl.sum(rescale * tl.load(stats + 2 * part + 1, used, 0.0))
    acc = tl.load(sums + part[:, None] * DIM + dim[None, :], used[:, None] & (dim < DIM)[None, :], 0.0)
    row = tl.load(tiles + 4 * tile)
    tl.store(out + (row * heads + head) * DIM + dim, tl.sum(rescale[:, None] * acc, 0) / row_sum, dim < DIM)


def rotate_and_store(
    qkv: Tensor,
    cache: TorchKVCache,
    metadata: CudaMetadata,
    qk_norm: Tensor | None,
    cos_sin: Tensor | None = None,
) -> Tensor:
    """Apply the QK norm and RoPE, cache keys and values, and return `[rows, num_heads, head_dim]` queries.

    A `cos_sin` has a row for each token, and replaces the cache's table.
    """
    spec, padded = cache.spec, triton.next_power_of_2(cache.spec.head_dim)
    heads = min(16, max(1, ROTATED_VALUES // padded))
    queries = qkv.new_empty(len(qkv), spec.num_heads, spec.head_dim)
    _rotate_and_store[len(qkv), triton.cdiv(spec.num_heads + spec.kv_parts * spec.num_kv_heads, heads)](
        *(
            qkv,
            queries,
            cache.keys,
            cache.values,
            cache.scales,
            metadata.rows,
            cache.cos_sin if cos_sin is None else cos_sin.contiguous(),
            qk_norm,
            spec.eps,
        ),
        HEADS=spec.num_heads,
        KV_HEADS=spec.num_kv_heads,
        KV_PARTS=spec.kv_parts,
        DIM=spec.head_dim,
        ROTARY=spec.head_dim if cache.cos_sin is None else cache.cos_sin.shape[1],
        ROPE_BY_ROW=cos_sin is not None,
        PADDED=padded,
        BLOCK_H=heads,
    )
    return queries


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    kv_scales: tl.tensor,
    rows: tl.tensor,
    cos_sin: tl.tensor,
    qk_norm: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KV_PARTS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    ROPE_BY_ROW: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    position, slot = tl.load(rows + 4 * row), tl.load(rows + 4 * row + 1)
    if slot < 0:
        return
    # The heads of a row: its queries, then its keys, then its values if it has any.
    ALL_HEADS: tl.constexpr = HEADS + KV_PARTS * KV_HEADS
    head = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    dim = tl.arange(0, PADDED)[None, :]
    partner = (dim + ROTARY // 2) % ROTARY  # the feature that RoPE pairs it with
    inside = (head < ALL_HEADS) & (dim < DIM)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    source = qkv + (row * ALL_HEADS + head) * DIM
    raw = tl.load(source + dim, inside, 0.0)
    x, other = raw.to(tl.float32), tl.load(source + partner, inside, 0.0).to(tl.float32)
    if qk_norm is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        weights = qk_norm + tl.where(is_query, 0, DIM)
        x *= inverse_rms * tl.load(weights + dim, inside, 0.0).to(tl.float32)
        other *= inverse_rms * tl.load(weights + partner, inside, 0.0).to(tl.float32)
    if cos_sin is not None:
        angle = cos_sin + (row if ROPE_BY_ROW else position) * ROTARY + dim % (ROTARY // 2)
        cos, sin = tl.load(angle), tl.load(angle + ROTARY // 2)
        x = tl.where(dim < ROTARY, x * cos + other * tl.where(dim < ROTARY // 2, -sin, sin), x)

    tl.store(queries + (row * HEADS + head) * DIM + dim, x, inside & is_query)
    cached = (slot * KV_HEADS + head - HEADS) * DIM + dim
    x = tl.where(is_value, raw.to(tl.float32), x)
    if kv_scales is not None:
        kv_scale = tl.max(tl.abs(x), 1, keep_dims=True) / 127 + 0 * tl.sum(
            x, 1, keep_dims=True
        )  # keeps a NaN
        own_scales = kv_scales + KV_PARTS * (slot * KV_HEADS + (head - HEADS) % KV_HEADS)
        tl.store(own_scales + is_value.to(tl.int32), kv_scale, ~is_query & (head < ALL_HEADS))
        x = tl.floor(x / tl.maximum(kv_scale, 1e-30) + 0.5)
    elif keys.dtype.element_ty == tl.float16:
        x = tl.where(x > 65504, 65504, tl.where(x < -65504, -65504, x))
    tl.store(keys + cached, x, inside & ~is_query & ~is_value)
    tl.store(values + cached - KV_HEADS * DIM, x, inside & is_value)
