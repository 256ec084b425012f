"""Batched LoRA: all of a step's adapters for one linear layer, whatever their ranks, in two launches.

As in Punica, `_shrink` multiplies each segment by its adapter's A, and `_expand` multiplies that by B.
"""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from app.kernels.cuda.metadata import SEGMENT_ROWS, CudaMetadata
from app.kernels.interface import LoRALayers

RANK_TILE = tl.constexpr(16)  # ranks are padded to it
PAIRS = tl.constexpr(3)  # the most pairs of A and B matrices in one fused weight
# The fields of a pair in `CudaLoRA.table`. A stride leads from one group's matrix to the next.
# `DORA` is the address of `LoRALayerWeights.dora` in float32, or 0.
A, B, A_STRIDE, B_STRIDE, TILES, COLUMN, COLUMNS, SCALE, DORA, FIELDS = map(tl.constexpr, range(10))


class LoRATiling(NamedTuple):
    """How the two kernels divide a step's work among programs."""

    splits: int  # of the inputs, as a few rows would leave most of the GPU idle
    inputs: int  # that `_shrink` takes at a time
    outputs: int  # of a program of `_expand`
    shrink_warps: int


FEW_SEGMENTS = 16
FEW, DECODE, PREFILL = (
    LoRATiling(8, 256, 256, 2),
    LoRATiling(4, 256, 512, 2),
    LoRATiling(1, 128, 256, 1),
)  # for an H200


@dataclass(frozen=True)
class CudaLoRA:
    """An adapter's LoRA matrices in one GPU buffer, with a table of their addresses."""

    weights: Tensor  # each A as [groups, rank, inputs], and each B as [groups, tiles, outputs, RANK_TILE]
    table: Tensor  # [num_linear_ids, PAIRS, FIELDS], which points into `weights`
    address: int  # of `table`
    rank: int
    has_groups: bool  # whether it changes a grouped weight
    doras: list[Tensor]  # which `table` points to as well

    @property
    def has_dora(self) -> bool:
        return bool(self.doras)


def pack(layers: LoRALayers, num_linear_ids: int, device: torch.device, dtype: torch.dtype) -> CudaLoRA:
    tile, table = RANK_TILE.value, torch.zeros(num_linear_ids, PAIRS.value, FIELDS.value, dtype=torch.long)
    parts, size, doras = [torch.empty(0, dtype=dtype)], 0, []
    for linear_id, pairs in layers.items():
        for index, pair in enumerate(pairs):
            columns, rank = pair.lora_b.shape[-2:]
            a, b = (each.to(dtype).reshape(-1, *each.shape[-2:]) for each in (pair.lora_a, pair.lora_b))
            a = F.pad(a, (0, 0, 0, -rank % tile))
            b = F.pad(b, (0, -rank % tile)).unflatten(2, (-1, tile)).transpose(1, 2)
            strides = (each[0].numel() * (len(each) > 1) for each in (a, b))
            [scale] = struct.unpack("i", struct.pack("f", pair.scaling))
            fields = [size, size + a.numel(), *strides, b.shape[1], pair.output_offset, columns, scale]
            if pair.dora is not None:
                doras.append(pair.dora.to(device, torch.float32).contiguous())
            table[linear_id, index] = torch.tensor(
                [*fields, 0 if pair.dora is None else doras[-1].data_ptr()]
            )
            parts += [a.flatten(), b.flatten()]
            size += a.numel() + b.numel()
    weights, rank = torch.cat(parts).to(device), tile * int(table[..., TILES.value].max())
    table[..., : TILES.value] *= dtype.itemsize
    table[..., : A_STRIDE.value] += weights.data_ptr()
    table = table.to(device)
    has_groups = any(pairs[0].lora_a.ndim == 3 for pairs in layers.values())
    return CudaLoRA(weights, table, table.data_ptr(), rank, has_groups, doras)


def shrink(x: Tensor, linear_id: int, metadata: CudaMetadata, ids: Tensor | None = None) -> Tensor:
    """Multiply each row by its adapter's A. Given `ids`, do so for each of the groups that it has chosen."""
    count, tiling, step = _launch(linear_id, metadata, ids)
    rows, tiles = len(x) if ids is None else count, metadata.rank // RANK_TILE.value
    shrunk = x.new_empty(rows, PAIRS.value, tiles, tiling.splits, RANK_TILE.value, dtype=torch.float32)
    _shrink[count, PAIRS.value, tiling.splits](
        x, shrunk, *step, rows // len(x), x.shape[1], tiling.inputs, num_warps=tiling.shrink_warps
    )
    return shrunk


def expand(
    shrunk: Tensor, y: Tensor, linear_id: int, metadata: CudaMetadata, ids: Tensor | None = None
) -> None:
    """Multiply by each row's B, and add to `y`. Splits are summed in a fixed order, so the result repeats."""
    count, tiling, step = _launch(linear_id, metadata, ids)
    _expand[count, triton.cdiv(y.shape[1], tiling.outputs)](
        y, shrunk, *step, y.shape[1], tiling.outputs, metadata.has_dora and ids is None
    )


def _launch(
    linear_id: int, metadata: CudaMetadata, ids: Tensor | None
) -> tuple[int, LoRATiling, tuple[Any, ...]]:
    """Return the number of segments, the tiling, and the arguments that both kernels take."""
    count = len(metadata.segments) if ids is None else ids.numel()
    tiling = FEW if count <= FEW_SEGMENTS else DECODE if metadata.bucket else PREFILL
    shared = linear_id, metadata.rank // RANK_TILE.value, tiling.splits, SEGMENT_ROWS
    if ids is None:
        return count, tiling, (metadata.segments, None, 1, *shared)
    return count, tiling, (metadata.rows, ids.contiguous(), ids.shape[1], *shared)


@triton.jit
def _segment(
    entries: tl.tensor, ids: tl.tensor, CHOICES: tl.constexpr, linear_id: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the program's first row, its row count, its adapter's pairs for the layer, and its group.

    With `ids`, the `entries` are the batch's rows, and each of a row's choices is a segment of its own.
    """
    index = tl.program_id(0).to(tl.int64)
    if ids is None:
        entry, group = entries + 4 * index, 0
        first, count, address = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    else:
        address, group = tl.load(entries + 4 * (index // CHOICES) + 3), tl.load(ids + index)
        first, count = index, (address != 0).to(tl.int64)
    return first, count, address.to(entries.dtype) + linear_id * PAIRS * FIELDS, group


@triton.jit(do_not_specialize=["linear_id", "tiles"])
def _shrink(
    x: tl.tensor,
    buffer: tl.tensor,
    entries: tl.tensor,
    ids: tl.tensor,
    CHOICES: tl.constexpr,
    linear_id: int,
    tiles: int,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    REPEATS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first_row, count, pairs, group = _segment(entries, ids, CHOICES, linear_id)
    if count == 0:
        return
    row, is_valid = (first_row + tl.arange(0, ROWS))[:, None], (tl.arange(0, ROWS) < count)[:, None]
    index, split, rank = tl.program_id(1), tl.program_id(2), tl.arange(0, RANK_TILE)
    pair = pairs + index * FIELDS
    a = tl.multiple_of((tl.load(pair + A) + group * tl.load(pair + A_STRIDE)).to(x.dtype), 16)
    scale = tl.load(pair + SCALE).to(tl.int32).to(tl.float32, bitcast=True)

    for tile in range(tl.load(pair + TILES).to(tl.int32)):
        acc = tl.zeros([ROWS, RANK_TILE], tl.float32)
        for k in range(tl.cdiv(INPUTS, SPLITS * BLOCK)):
            column = ((k * SPLITS + split) * BLOCK + tl.arange(0, BLOCK))[None, :]
            inputs = tl.load(x + row // REPEATS * INPUTS + column, is_valid & (column < INPUTS), 0.0)
            weights = tl.load(a + (rank + tile * RANK_TILE)[:, None] * INPUTS + column, column < INPUTS, 0.0)
            acc = tl.dot(inputs, tl.trans(weights), acc, input_precision="ieee")
        offset = ((row * PAIRS + index) * tiles + tile) * SPLITS + split
        tl.store(buffer + offset * RANK_TILE + rank[None, :], acc * scale, is_valid)


@triton.jit(do_not_specialize=["linear_id", "tiles"])
def _expand(
    y: tl.tensor,
    buffer: tl.tensor,
    entries: tl.tensor,
    ids: tl.tensor,
    CHOICES: tl.constexpr,
    linear_id: int,
    tiles: int,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    HAS_DORA: tl.constexpr,
) -> None:
    first_row, count, pairs, group = _segment(entries, ids, CHOICES, linear_id)
    if count == 0:
        return
    row, is_valid = (first_row + tl.arange(0, ROWS))[:, None], (tl.arange(0, ROWS) < count)[:, None]
    first, rank = tl.program_id(1) * BLOCK, tl.arange(0, RANK_TILE)[None, :]
    output = first + tl.arange(0, BLOCK)
    target, mask = y + row * OUTPUTS + output[None, :], is_valid & (output < OUTPUTS)[None, :]
    base = tl.load(target, mask, 0.0)

    acc = tl.zeros([ROWS, BLOCK], tl.float32)
    factor, term = tl.full([BLOCK], 1.0, tl.float32), tl.zeros([BLOCK], tl.float32)
    for index in range(PAIRS):
        pair = pairs + index * FIELDS
        start, columns = tl.load(pair + COLUMN).to(tl.int32), tl.load(pair + COLUMNS).to(tl.int32)
        if (start < first + BLOCK) & (first < start + columns):
            b = tl.multiple_of((tl.load(pair + B) + group * tl.load(pair + B_STRIDE)).to(y.dtype), 16)
            column = (output - start)[:, None]
            for tile in range(tl.load(pair + TILES).to(tl.int32)):
                offset = ((row * PAIRS + index) * tiles + tile) * SPLITS
                shrunk = tl.zeros([ROWS, RANK_TILE], tl.float32)
                for split in tl.static_range(SPLITS):
                    shrunk += tl.load(buffer + (offset + split) * RANK_TILE + rank, is_valid, 0.0)
                weights = tl.load(
                    b + (tile * columns + column) * RANK_TILE + rank, (column >= 0) & (column < columns), 0.0
                )
                acc = tl.dot(shrunk.to(weights.dtype), tl.trans(weights), acc, input_precision="ieee")
            if HAS_DORA:
                address = tl.load(pair + DORA)
                dora = address.to(buffer.dtype) + (output - start)
                is_own = (address != 0) & (output >= start) & (output < start + columns)
                factor *= tl.load(dora, is_own, 1.0)
                term += tl.load(dora + columns, is_own, 0.0)
    total = base.to(tl.float32) + acc
    if HAS_DORA:
        total = total * factor[None, :] + term[None, :]
    tl.store(target, total, mask)
