"""The kernels that choose each row's experts, sort rows by expert, and sum the experts' outputs."""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from app.kernels.interface import RoutingSpec

SORT_BLOCK = 1024
SUM_COLUMNS = 512


class GroupTiles(NamedTuple):
    """The rows of a grouped product, cut into tiles whose rows all have one group."""

    table: Tensor  # [tiles, 3]: the group, and the start and end in `order`. Spare tiles are empty.
    order: Tensor | None  # the rows. Without it, each row is a tile, and `table` holds only its group.
    height: int

    @classmethod
    def from_ids(cls, ids: Tensor, num_groups: int) -> Self:
        """Sort on the device. The host does not wait, so it launches as many tiles as there may be."""
        ids = ids.flatten().contiguous()
        if len(ids) <= num_groups // 2:  # few of these rows share a group
            return cls(ids, None, 16)
        height = 16 if len(ids) <= 16 * num_groups else 64 if len(ids) <= 128 * num_groups else 128
        table = ids.new_empty(len(ids) // height + num_groups, 3, dtype=torch.int32)
        order = torch.empty_like(ids, dtype=torch.int32)
        _sort[(num_groups,)](ids, table, order, len(ids), height, SORT_BLOCK)
        return cls(table, order, height)


def select_experts(logits: Tensor, spec: RoutingSpec, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    rows, count = logits.shape
    ids, weights = (logits.new_empty(rows, spec.top_k, dtype=dtype) for dtype in (torch.long, torch.float32))
    padded = map(triton.next_power_of_2, (count, spec.num_groups, spec.top_k))
    _select[(rows,)](logits.contiguous(), bias, ids, weights, *spec, count, *padded, num_warps=1)
    return ids, weights


def weighted_sum(y: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
    (rows, count), width = weights.shape, y.shape[1]
    out = y.new_empty(rows, width) if residual is None else residual
    _weighted_sum[rows, triton.cdiv(width, SUM_COLUMNS)](
        y, weights.contiguous(), out, out is residual, count, width, SUM_COLUMNS
    )
    return out


@triton.jit(do_not_specialize=["count", "height"])
def _sort(
    ids: tl.tensor, table: tl.tensor, order: tl.tensor, count: int, height: int, BLOCK: tl.constexpr
) -> None:
    """List one group's rows and tiles. Each earlier group is allowed one tile more than its rows fill."""
    group, lane = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, count, BLOCK):
        earlier += (tl.load(ids + first + lane, first + lane < count, group) < group).to(tl.int32)
    begin = tl.sum(earlier)
    end = begin
    for first in range(0, count, BLOCK):
        is_own = tl.load(ids + first + lane, first + lane < count, -1) == group
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, first + lane, is_own)
        end += tl.sum(is_own.to(tl.int32))
    num_tiles = end // height - begin // height + 1
    for first in range(0, num_tiles, BLOCK):
        entry, inside = table + 3 * (begin // height + group + first + lane), first + lane < num_tiles
        tl.store(entry, group, inside)
        tl.store(entry + 1, begin + (first + lane) * height, inside)
        tl.store(entry + 2, end, inside)


@triton.jit
def _select(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    eps: float,
    scale: float,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_K: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0), tl.arange(0, PADDED)
    logit = tl.load(logits + row * EXPERTS + expert, expert < EXPERTS, -float("inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(logit)
    else:
        scores = tl.exp(logit - tl.max(logit))
        scores /= tl.sum(scores)
    ranking = scores
    if bias is not None:
        ranking += tl.load(bias + expert, expert < EXPERTS, 0.0)
    ranking = tl.where(ranking == ranking, ranking, float("inf"))  # a NaN is chosen, so that it shows
    ranking = tl.where(expert < EXPERTS, ranking, -float("inf"))

    if TOP_GROUPS < GROUPS:
        group, group_of = tl.arange(0, PADDED_GROUPS), expert // (EXPERTS // GROUPS)
        members = tl.where(group[:, None] == group_of[None, :], ranking[None, :], -float("inf"))
        others = tl.where(expert[None, :] == tl.argmax(members, 1)[:, None], -float("inf"), members)
        merit, is_allowed = tl.max(members, 1) + tl.max(others, 1), expert < 0
        for _ in range(TOP_GROUPS):
            best = tl.argmax(merit, 0)
            merit, is_allowed = tl.where(group == best, -float("inf"), merit), is_allowed | (group_of == best)
        ranking = tl.where(is_allowed, ranking, -float("inf"))

    place = tl.arange(0, PADDED_K)
    chosen, weight = tl.zeros([PADDED_K], tl.int32), tl.zeros([PADDED_K], tl.float32)
    for index in range(TOP_K):
        best = tl.argmax(ranking, 0)
        chosen = tl.where(place == index, best, chosen)
        weight = tl.where(place == index, tl.sum(tl.where(expert == best, scores, 0.0)), weight)
        ranking = tl.where(expert == best, -float("inf"), ranking)
    if NORMALIZE:
        weight /= tl.sum(weight) + eps
    tl.store(ids + row * TOP_K + place, chosen, place < TOP_K)
    tl.store(weights + row * TOP_K + place, weight * scale, place < TOP_K)


@triton.jit
def _weighted_sum(
    y: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    ADD: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    target, inside = out + row * WIDTH + column, column < WIDTH
    total = tl.load(target, inside & ADD, 0.0).to(tl.float32)
    for index in tl.static_range(COUNT):
        weight = tl.load(weights + row * COUNT + index).to(tl.float32)
        total += weight * tl.load(y + (row * COUNT + index) * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(target, total, inside)
