"""DeepSeek-V4's kernels in Triton. They read a step from its batch metadata, so they fit CUDA graphs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from app.kernels.compressed import MAX_SCRATCH, CompressedKernels, EntryCache
from app.kernels.compressed_layout import entries_per_block
from app.kernels.cuda.attention import MIN_DOT_SIZE, TARGET_PROGRAMS
from app.kernels.cuda.metadata import CudaMetadata
from app.kernels.interface import Kernels, Span
from app.kernels.torch_storage import BLOCK_SIZE

TILE_VALUES = 4096  # of a ring, that one program pools or saves
INDEX_KEYS = 32
MAX_SPLITS = 32
SELECT_BLOCK = 1024
_BLOCK = tl.constexpr(BLOCK_SIZE)


class CudaLayout(NamedTuple):
    """The batch metadata, and what each row needs to know of its span."""

    metadata: CudaMetadata
    # [rows, 4]: the position, or -1 for padding; the span's first position, state slot and block table.
    rows: Tensor


class CudaCompressedKernels(CompressedKernels):
    """Those kernels on an NVIDIA GPU. What `select` returns is the numbers of each row's entries."""

    fits_cuda_graphs = True

    def layout(self, kernels: Kernels, spans: Sequence[Span], metadata: CudaMetadata) -> CudaLayout:
        first_rows, lengths, slots, _ = metadata.spans.unbind(1)
        starts, rows = metadata.rows[first_rows, 0], metadata.rows[: metadata.num_rows]
        blocks = (starts + lengths + BLOCK_SIZE - 1) // BLOCK_SIZE
        by_span = torch.stack([starts, slots, blocks.cumsum(0) - blocks], dim=1)
        owners = torch.searchsorted(
            lengths.cumsum(0), torch.arange(len(rows), device=rows.device), right=True
        )
        positions = rows[:, :1].masked_fill(rows[:, 1:2] < 0, -1)
        return CudaLayout(metadata, torch.cat([positions, by_span[owners.clamp(max=len(slots) - 1)]], dim=1))

    def compress(self, x: Tensor, ring: Tensor, bias: Tensor, layout: CudaLayout) -> Tensor:
        ratio, size = len(bias), ring.shape[1]
        dim, tokens = bias.shape[1] * ratio // size, triton.next_power_of_2(size)
        y, features = x.new_zeros(len(x), dim), min(_padded(dim), max(1, TILE_VALUES // tokens))
        _pool[len(x), triton.cdiv(dim, features)](
            x, ring, bias, layout.rows, y, ratio, size, dim, tokens, features
        )
        _remember(x, ring, layout.metadata)
        return y

    def store(self, x: Tensor, cache: EntryCache, layout: CudaLayout) -> None:
        dim = x.shape[1]
        _store_entry[(len(x),)](x, cache.entries, layout.metadata.rows, *_paging(cache), dim, _padded(dim))

    def select(self, q: Tensor, weights: Tensor, keys: EntryCache, top_k: int, layout: CudaLayout) -> Tensor:
        (ratio, per_block), tables, (_, heads, dim) = _paging(keys), layout.metadata.block_tables, q.shape
        width, chosen = min(keys.max_count, len(tables) * per_block), layout.rows.new_empty(len(q), top_k)
        parts = (each.split(max(1, MAX_SCRATCH // width)) for each in (q, weights, layout.rows, chosen))
        for own_q, own_weights, rows, out in zip(*parts, strict=True):
            scores = q.new_empty(len(rows), width, dtype=torch.float32)
            _score_entries[len(rows), min(MAX_SPLITS, triton.cdiv(TARGET_PROGRAMS, len(rows)))](
                *(own_q, own_weights, keys.entries, rows, tables, scores, width, ratio, per_block),
                *(heads, dim, _padded(heads), _padded(dim), INDEX_KEYS),
                num_stages=1,
            )
            _top_entries[(len(rows),)](scores, rows, out, width, ratio, top_k, SELECT_BLOCK)
        return chosen

    def attention(
        self,
        q: Tensor,
        kv: Tensor,
        ring: Tensor,
        cache: EntryCache,
        chosen: Tensor | None,
        sinks: Tensor,
        layout: CudaLayout,
    ) -> Tensor:
        (_, heads, dim), y = q.shape, torch.empty_like(q)
        _attend_compressed[len(q), triton.cdiv(heads, MIN_DOT_SIZE)](
            *(q, kv, ring, cache.entries, chosen, sinks, layout.rows, layout.metadata.block_tables, y),
            *(*_paging(cache), 0 if chosen is None else chosen.shape[1], ring.shape[1]),
            *(heads, dim, _padded(dim), MIN_DOT_SIZE),
            num_warps=8,
            num_stages=1,
        )
        _remember(kv, ring, layout.metadata)
        return y

    def _sinkhorn(self, logits: Tensor, steps: int, eps: float) -> Tensor:
        out, count = logits.new_empty(logits.shape), logits.shape[1]
        _balance[(len(out),)](
            logits.contiguous(), out, eps, steps, count, triton.next_power_of_2(count), num_warps=1
        )
        return out


def _padded(size: int) -> int:
    return int(max(MIN_DOT_SIZE, triton.next_power_of_2(size)))


def _paging(cache: EntryCache) -> tuple[int, int]:
    return cache.ratio, entries_per_block(BLOCK_SIZE, cache.ratio)


def _remember(x: Tensor, ring: Tensor, metadata: CudaMetadata) -> None:
    _, size, width = ring.shape
    _save_ring[len(metadata.spans), triton.cdiv(size * width, TILE_VALUES)](
        x, ring, metadata.spans, metadata.rows, size, width, TILE_VALUES
    )


@triton.jit
def _balance(
    logits: tl.tensor,
    out: tl.tensor,
    eps: float,
    STEPS: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    source, target = tl.arange(0, PADDED)[:, None], tl.arange(0, PADDED)[None, :]
    offsets, inside = (
        (tl.program_id(0) * COUNT + source) * COUNT + target,
        (source < COUNT) & (target < COUNT),
    )
    matrix = tl.load(logits + offsets, inside, -1e30)
    matrix = tl.exp(matrix - tl.max(matrix, 1, keep_dims=True))
    matrix = tl.where(inside, matrix / tl.sum(matrix, 1, keep_dims=True) + eps, 0.0)
    for step in range(STEPS):
        if step > 0:
            matrix = tl.where(inside, matrix / (tl.sum(matrix, 1, keep_dims=True) + eps), 0.0)
        matrix = tl.where(inside, matrix / (tl.sum(matrix, 0, keep_dims=True) + eps), 0.0)
    tl.store(out + offsets, matrix, inside)


@triton.jit
def _recent(
    x: tl.tensor,
    ring: tl.tensor,
    rows: tl.tensor,
    age: tl.tensor,
    feature: tl.tensor,
    inside: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load features of the tokens so many before this program's row: from the step, or else from the ring."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(rows + 4 * row) - age
    is_new, slot = position >= tl.load(rows + 4 * row + 1), tl.load(rows + 4 * row + 2)
    new = tl.load(x + (row - age) * WIDTH + feature, inside & is_new, 0.0)
    return new + tl.load(ring + (slot * SIZE + position % SIZE) * WIDTH + feature, inside & ~is_new, 0.0)


@triton.jit
def _pool(
    x: tl.tensor,
    ring: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    y: tl.tensor,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(rows + 4 * row)
    if position % RATIO != RATIO - 1:
        return
    WIDTH: tl.constexpr = SIZE // RATIO * DIM  # of the values, which the gates follow
    age, feature = (
        tl.arange(0, TOKENS)[:, None],
        (tl.program_id(1) * FEATURES + tl.arange(0, FEATURES))[None, :],
    )
    exists, column = (age < SIZE) & (age <= position), (SIZE - 1 - age) // RATIO * DIM + feature
    inside = exists & (feature < DIM)
    gates = _recent(x, ring, rows, age, WIDTH + column, inside, SIZE, 2 * WIDTH)
    gates += tl.load(bias + (RATIO - 1 - age % RATIO) * WIDTH + column, inside, 0.0)
    gates = tl.where(exists, gates, -float("inf"))
    weights = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
    total = tl.sum(weights * _recent(x, ring, rows, age, column, inside, SIZE, 2 * WIDTH), 0, keep_dims=True)
    tl.store(y + row * DIM + feature, total / tl.sum(weights, 0, keep_dims=True), feature < DIM)


@triton.jit
def _save_ring(
    x: tl.tensor,
    ring: tl.tensor,
    spans: tl.tensor,
    rows: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Write a part of one span's ring to each slot that it is to be left in."""
    span = spans + 4 * tl.program_id(0)
    first_row, count, source = tl.load(span), tl.load(span + 1).to(tl.int32), tl.load(span + 2)
    offset = tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    inside = offset < SIZE * WIDTH
    for index in range(count):
        row = first_row + index
        slot = tl.load(rows + 4 * row + 2)
        if slot >= 0:
            age = (tl.load(rows + 4 * row).to(tl.int32) + SIZE - offset // WIDTH) % SIZE
            is_new = inside & (age <= index)
            is_copied = inside & (age > index) & (source >= 0) & (source != slot)
            values = tl.load(x + (row - age) * WIDTH + offset % WIDTH, is_new, 0.0).to(tl.float32)
            values += tl.load(ring + source * (SIZE * WIDTH) + offset, is_copied, 0.0)
            tl.store(ring + slot * (SIZE * WIDTH) + offset, values, is_new | is_copied)


@triton.jit
def _store_entry(
    x: tl.tensor,
    entries: tl.tensor,
    rows: tl.tensor,
    RATIO: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, dim = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    position, slot = tl.load(rows + 4 * row), tl.load(rows + 4 * row + 1)
    inside = (dim < DIM) & (slot >= 0) & (position % RATIO == RATIO - 1)
    entry = entries + (slot // _BLOCK * PER_BLOCK + slot % _BLOCK // RATIO) * DIM
    tl.store(entry + dim, tl.load(x + row * DIM + dim, inside, 0.0), inside)


@triton.jit
def _load_entries(
    entries: tl.tensor,
    table: tl.tensor,
    number: tl.tensor,
    exists: tl.tensor,
    RATIO: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    position, dim = (number + 1) * RATIO - 1, tl.arange(0, PADDED)[None, :]
    slot = tl.load(table + position // _BLOCK, exists, 0) * PER_BLOCK + position % _BLOCK // RATIO
    return tl.load(entries + slot[:, None] * DIM + dim, exists[:, None] & (dim < DIM), 0.0)


@triton.jit(do_not_specialize=["width"])
def _score_entries(
    q: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    block_tables: tl.tensor,
    scores: tl.tensor,
    width: int,
    RATIO: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    row, head, dim = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED)
    count, table = (tl.load(rows + 4 * row).to(tl.int32) + 1) // RATIO, tl.load(rows + 4 * row + 3)
    query = tl.load(q + (row * HEADS + head) * DIM + dim[None, :], (head < HEADS) & (dim < DIM)[None, :], 0.0)
    weight = tl.load(weights + row * HEADS + head, head < HEADS, 0.0).to(tl.float32)
    for first in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
        number = first + tl.arange(0, KEYS)
        key = _load_entries(keys, block_tables + table, number, number < count, RATIO, PER_BLOCK, DIM, PADDED)
        products = tl.dot(query, tl.trans(key.to(query.dtype)), input_precision="ieee")
        tl.store(scores + row * width + number, tl.sum(tl.maximum(products, 0.0) * weight, 0), number < count)


@triton.jit
def _ranks(scores: tl.tensor, number: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Load scores as integers of 32 bits that are in the same order, and -1 past `count`."""
    bits = tl.load(scores + number, number < count, 0.0).to(tl.int32, bitcast=True).to(tl.int64)
    return tl.where(number < count, tl.where(bits < 0, -1 - bits, bits + 2**31), -1)


@triton.jit
def _count_from(scores: tl.tensor, least: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    found = tl.zeros([BLOCK], tl.int32)
    for first in range(0, count, BLOCK):
        found += (_ranks(scores, first + tl.arange(0, BLOCK), count) >= least).to(tl.int32)
    return tl.sum(found)


@triton.jit(do_not_specialize=["width"])
def _top_entries(
    scores: tl.tensor,
    rows: tl.tensor,
    chosen: tl.tensor,
    width: int,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """List one row's best entries in order, after finding the least of their scores bit by bit."""
    row = tl.program_id(0).to(tl.int64)
    count, own = (tl.load(rows + 4 * row).to(tl.int32) + 1) // RATIO, scores + row * width
    least, bit = tl.zeros([], tl.int64), tl.full([], 2**31, tl.int64)
    for _ in range(tl.where(count > TOP_K, 32, 0)):
        least += tl.where(_count_from(own, least + bit, count, BLOCK) >= TOP_K, bit, 0)
        bit >>= 1
    ties_left, listed = TOP_K - _count_from(own, least + 1, count, BLOCK), tl.zeros([], tl.int32)
    for first in range(0, count, BLOCK):
        number = first + tl.arange(0, BLOCK)
        ranks = _ranks(own, number, count)
        ties = (ranks == least).to(tl.int32)
        is_taken = (ranks > least) | ((ranks == least) & (tl.cumsum(ties, 0) <= ties_left))
        tl.store(chosen + row * TOP_K + listed + tl.cumsum(is_taken.to(tl.int32), 0) - 1, number, is_taken)
        ties_left, listed = ties_left - tl.sum(ties), listed + tl.sum(is_taken.to(tl.int32))


@triton.jit
def _attend_compressed(
    q: tl.tensor,
    kv: tl.tensor,
    ring: tl.tensor,
    entries: tl.tensor,
    chosen: tl.tensor,
    sinks: tl.tensor,
    rows: tl.tensor,
    block_tables: tl.tensor,
    y: tl.tensor,
    RATIO: tl.constexpr,
    PER_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Compute a tile of one row's heads with an online softmax, over the window and then over the entries."""
    row, lane, dim = tl.program_id(0).to(tl.int64), tl.arange(0, TILE), tl.arange(0, PADDED)[None, :]
    length, table = tl.load(rows + 4 * row).to(tl.int32) + 1, block_tables + tl.load(rows + 4 * row + 3)
    head = tl.program_id(1) * TILE + lane[:, None]
    offsets, inside = (row * HEADS + head) * DIM + dim, (head < HEADS) & (dim < DIM)
    query, largest = tl.load(q + offsets, inside, 0.0), tl.load(sinks + head, head < HEADS, 0.0)
    total, acc = tl.full([TILE, 1], 1.0, tl.float32), tl.zeros([TILE, PADDED], tl.float32)

    count = tl.minimum(length, WINDOW)
    for first in range(0, count, TILE):
        age = first + lane
        keys = _recent(kv, ring, rows, age[:, None], dim, (age < count)[:, None] & (dim < DIM), WINDOW, DIM)
        acc, largest, total = _accumulate(query, keys.to(query.dtype), age < count, acc, largest, total, DIM)
    count = length // RATIO
    if chosen is not None:
        count = tl.minimum(count, TOP_K)
    for first in range(0, count, TILE):
        number, exists = first + lane, first + lane < count
        if chosen is not None:
            number = tl.load(chosen + row * TOP_K + number, exists, 0)
        keys = _load_entries(entries, table, number, exists, RATIO, PER_BLOCK, DIM, PADDED)
        acc, largest, total = _accumulate(query, keys.to(query.dtype), exists, acc, largest, total, DIM)
    tl.store(y + offsets, acc / total, inside)


@triton.jit
def _accumulate(
    query: tl.tensor,
    keys: tl.tensor,
    exists: tl.tensor,
    acc: tl.tensor,
    largest: tl.tensor,
    total: tl.tensor,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * DIM**-0.5
    scores = tl.where(exists[None, :], scores, -float("inf"))
    new_largest = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
    decay, weights = tl.exp(largest - new_largest), tl.exp(scores - new_largest)
    acc = tl.dot(weights.to(keys.dtype), keys, acc * decay, input_precision="ieee")
    return acc, new_largest, total * decay + tl.sum(weights, 1, keep_dims=True)
