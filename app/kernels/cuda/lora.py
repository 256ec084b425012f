"""The products of all a step's adapters at one site, whatever their ranks, in two launches.

`_shrink` takes each run of rows down to its adapter's rank, and `_expand` takes that up to the outputs.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from app.kernels.cuda.plan import RUN_ROWS, Plan
from app.kernels.interface import LowRank

RANK_TILE = tl.constexpr(16)  # ranks are padded to it
PAIRS = tl.constexpr(3)  # at a site, at most
A, B, TILES, COLUMN, COLUMNS, SCALE, FIELDS = map(tl.constexpr, range(7))  # of a pair in `Lora.table`
DECODE_SPLITS = 8  # few rows would leave most of the card idle, so programs share out the inputs
INPUTS_AT_ONCE = 128
OUTPUTS_AT_ONCE = 256


@dataclass(frozen=True)
class Lora:
    weights: Tensor  # each A as [rank, inputs], and each B as [rank / RANK_TILE, outputs, RANK_TILE]
    table: Tensor  # [sites, PAIRS, FIELDS], which points into `weights`
    rank: int


def pack(
    pairs: Mapping[int, Sequence[LowRank]], sites: int, device: torch.device, dtype: torch.dtype
) -> Lora:
    tile, table = RANK_TILE.value, torch.zeros(sites, PAIRS.value, FIELDS.value, dtype=torch.long)
    parts, size = [], 0
    for site, group in pairs.items():
        for index, pair in enumerate(group):
            padding = -len(pair.a) % tile
            a = F.pad(pair.a.to(dtype), (0, 0, 0, padding))
            b = F.pad(pair.b.to(dtype), (0, padding)).unflatten(1, (-1, tile)).transpose(0, 1)
            [scale] = struct.unpack("i", struct.pack("f", pair.scale))
            table[site, index] = torch.tensor(
                [size, size + a.numel(), len(b), pair.column, len(pair.b), scale]
            )
            parts += [a.flatten(), b.flatten()]
            size += a.numel() + b.numel()
    weights = torch.cat(parts).to(device)
    for field in (A.value, B.value):
        table[..., field] = weights.data_ptr() + table[..., field] * dtype.itemsize
    return Lora(weights, table.to(device), tile * int(table[..., TILES.value].max()))


def add_products(x: Tensor, y: Tensor, site: int, plan: Plan) -> None:
    """The splits are summed in a fixed order, not by atomics, so that a step always gives the same."""
    runs, tiles, splits = len(plan.runs), plan.rank // RANK_TILE.value, DECODE_SPLITS if plan.bucket else 1
    low = x.new_empty(len(x), PAIRS.value, tiles, splits, RANK_TILE.value, dtype=torch.float32)
    step = (low, plan.runs, site, tiles, splits, RUN_ROWS)
    _shrink[runs, PAIRS.value, splits](x, *step, x.shape[1], INPUTS_AT_ONCE)
    _expand[runs, triton.cdiv(y.shape[1], OUTPUTS_AT_ONCE)](y, *step, y.shape[1], OUTPUTS_AT_ONCE)


@triton.jit
def _pair(run: tl.tensor, site: int, index: int) -> tl.tensor:
    return tl.load(run + 2).to(run.dtype) + (site * PAIRS + index) * FIELDS


@triton.jit(do_not_specialize=["site", "tiles"])
def _shrink(
    x: tl.tensor,
    low: tl.tensor,
    runs: tl.tensor,
    site: int,
    tiles: int,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    run, index, split = runs + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count = tl.load(run + 1)
    if count == 0:
        return
    row, real = (tl.load(run) + tl.arange(0, ROWS))[:, None], (tl.arange(0, ROWS) < count)[:, None]
    pair, rank = _pair(run, site, index), tl.arange(0, RANK_TILE)
    a = tl.multiple_of(tl.load(pair + A).to(x.dtype), 16)
    scale = tl.load(pair + SCALE).to(tl.int32).to(tl.float32, bitcast=True)

    for tile in range(tl.load(pair + TILES).to(tl.int32)):
        product = tl.zeros([ROWS, RANK_TILE], tl.float32)
        for turn in range(tl.cdiv(INPUTS, SPLITS * AT_ONCE)):
            column = ((turn * SPLITS + split) * AT_ONCE + tl.arange(0, AT_ONCE))[None, :]
            inputs = tl.load(x + row * INPUTS + column, real & (column < INPUTS), 0.0)
            weights = tl.load(a + (rank + tile * RANK_TILE)[:, None] * INPUTS + column, column < INPUTS, 0.0)
            product = tl.dot(inputs, tl.trans(weights), product, input_precision="ieee")
        place = ((row * PAIRS + index) * tiles + tile) * SPLITS + split
        tl.store(low + place * RANK_TILE + rank[None, :], product * scale, real)


@triton.jit(do_not_specialize=["site", "tiles"])
def _expand(
    y: tl.tensor,
    low: tl.tensor,
    runs: tl.tensor,
    site: int,
    tiles: int,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    run, first = runs + 4 * tl.program_id(0), tl.program_id(1) * AT_ONCE
    count = tl.load(run + 1)
    if count == 0:
        return
    row, real = (tl.load(run) + tl.arange(0, ROWS))[:, None], (tl.arange(0, ROWS) < count)[:, None]
    output, rank = first + tl.arange(0, AT_ONCE), tl.arange(0, RANK_TILE)[None, :]

    product = tl.zeros([ROWS, AT_ONCE], tl.float32)
    for index in range(PAIRS):
        pair = _pair(run, site, index)
        start, columns = tl.load(pair + COLUMN).to(tl.int32), tl.load(pair + COLUMNS).to(tl.int32)
        if (start < first + AT_ONCE) & (first < start + columns):
            b, own = tl.multiple_of(tl.load(pair + B).to(y.dtype), 16), (output - start)[:, None]
            for tile in range(tl.load(pair + TILES).to(tl.int32)):
                place = ((row * PAIRS + index) * tiles + tile) * SPLITS
                shrunk = tl.zeros([ROWS, RANK_TILE], tl.float32)
                for split in tl.static_range(SPLITS):
                    shrunk += tl.load(low + (place + split) * RANK_TILE + rank, real, 0.0)
                weights = tl.load(
                    b + (tile * columns + own) * RANK_TILE + rank, (own >= 0) & (own < columns), 0.0
                )
                product = tl.dot(shrunk.to(weights.dtype), tl.trans(weights), product, input_precision="ieee")

    target, inside = y + row * OUTPUTS + output[None, :], real & (output < OUTPUTS)[None, :]
    tl.store(target, tl.load(target, inside, 0.0).to(tl.float32) + product, inside)
