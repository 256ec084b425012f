"""From the fused projection to what attention reads: normed and rotated queries, and KV in the cache."""

import triton
import triton.language as tl
from torch import Tensor

from app.kernels.cuda.plan import Plan
from app.kernels.tensors import KvCache

HEADS_AT_ONCE = 16


def rotate_and_store(qkv: Tensor, cache: KvCache, plan: Plan, qk_norm: Tensor | None) -> Tensor:
    """Returns the queries, `[rows, heads, head_dim]`."""
    shape = cache.attention
    queries = qkv.new_empty(len(qkv), shape.heads, shape.head_dim)
    _rotate_and_store[len(qkv), triton.cdiv(shape.heads + 2 * shape.kv_heads, HEADS_AT_ONCE)](
        *(qkv, queries, cache.keys, cache.values, plan.rows, cache.rotary, qk_norm, shape.eps),
        HEADS=shape.heads,
        KV_HEADS=shape.kv_heads,
        DIM=shape.head_dim,
        PADDED=triton.next_power_of_2(shape.head_dim),
        AT_ONCE=HEADS_AT_ONCE,
    )
    return queries


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    rotary: tl.tensor,
    qk_norm: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    position, slot = tl.load(rows + 2 * row), tl.load(rows + 2 * row + 1)
    if slot < 0:
        return
    # The heads of a row: its queries, then its keys, then its values.
    head = (tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
    dim = tl.arange(0, PADDED)[None, :]
    partner = (dim + DIM // 2) % DIM  # which it rotates with
    inside = (head < HEADS + 2 * KV_HEADS) & (dim < DIM)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    given = tl.load(source + dim, inside, 0.0)
    x, other = given.to(tl.float32), tl.load(source + partner, inside, 0.0).to(tl.float32)
    if qk_norm is not None:
        gain = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        weights = qk_norm + tl.where(is_query, 0, DIM)
        x *= gain * tl.load(weights + dim, inside, 0.0).to(tl.float32)
        other *= gain * tl.load(weights + partner, inside, 0.0).to(tl.float32)
    if rotary is not None:
        angle = rotary + position * DIM + dim % (DIM // 2)
        cos, sin = tl.load(angle), tl.load(angle + DIM // 2)
        x = x * cos + other * tl.where(dim < DIM // 2, -sin, sin)

    tl.store(queries + (row * HEADS + head) * DIM + dim, x, inside & is_query)
    cached = (slot * KV_HEADS + head - HEADS) * DIM + dim
    tl.store(keys + cached, x, inside & ~is_query & ~is_value)
    tl.store(values + cached - KV_HEADS * DIM, given, inside & is_value)
