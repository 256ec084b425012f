"""Batched LoRA: all of a step's adapters for one linear layer, whatever their ranks, in two launches.

As in Punica, `_shrink` multiplies each segment by its adapter's A, and `_expand` multiplies that by B.
"""

import struct
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from app.kernels.cuda.metadata import SEGMENT_ROWS, CudaMetadata
from app.kernels.interface import LoRALayers

RANK_TILE = tl.constexpr(16)  # ranks are padded to it
PAIRS = tl.constexpr(3)  # the most pairs of A and B matrices in one fused weight
A, B, TILES, COLUMN, COLUMNS, SCALE, FIELDS = map(tl.constexpr, range(7))  # of a pair in `CudaLoRA.table`
DECODE_SPLITS = 8  # a few rows would leave most of the GPU idle, so programs split the input features
BLOCK_K = 128
BLOCK_N = 256


@dataclass(frozen=True)
class CudaLoRA:
    """An adapter's LoRA matrices in one GPU buffer, with a table of their addresses."""

    weights: Tensor  # each A as [rank, inputs], and each B as [rank / RANK_TILE, outputs, RANK_TILE]
    table: Tensor  # [num_linear_ids, PAIRS, FIELDS], which points into `weights`
    rank: int
    grouped: LoRALayers  # the matrices for grouped weights, which are not in the buffer


def pack(
    layers: LoRALayers, grouped: LoRALayers, num_linear_ids: int, device: torch.device, dtype: torch.dtype
) -> CudaLoRA:
    tile, table = RANK_TILE.value, torch.zeros(num_linear_ids, PAIRS.value, FIELDS.value, dtype=torch.long)
    parts, size = [torch.empty(0, dtype=dtype)], 0
    for linear_id, group in layers.items():
        for index, pair in enumerate(group):
            padding = -len(pair.lora_a) % tile
            a = F.pad(pair.lora_a.to(dtype), (0, 0, 0, padding))
            b = F.pad(pair.lora_b.to(dtype), (0, padding)).unflatten(1, (-1, tile)).transpose(0, 1)
            [scale] = struct.unpack("i", struct.pack("f", pair.scaling))
            fields = [size, size + a.numel(), len(b), pair.output_offset, len(pair.lora_b), scale]
            table[linear_id, index] = torch.tensor(fields)
            parts += [a.flatten(), b.flatten()]
            size += a.numel() + b.numel()
    weights = torch.cat(parts).to(device)
    for field in (A.value, B.value):
        table[..., field] = weights.data_ptr() + table[..., field] * dtype.itemsize
    return CudaLoRA(weights, table.to(device), tile * int(table[..., TILES.value].max()), grouped)


def add_lora(x: Tensor, y: Tensor, linear_id: int, metadata: CudaMetadata) -> None:
    """Add each segment's LoRA to `y`. Splits are summed in a fixed order, so the result is deterministic."""
    segments, tiles = len(metadata.segments), metadata.rank // RANK_TILE.value
    splits = DECODE_SPLITS if metadata.bucket else 1
    buffer = x.new_empty(len(x), PAIRS.value, tiles, splits, RANK_TILE.value, dtype=torch.float32)
    step = (buffer, metadata.segments, linear_id, tiles, splits, SEGMENT_ROWS)
    _shrink[segments, PAIRS.value, splits](x, *step, x.shape[1], BLOCK_K)
    _expand[segments, triton.cdiv(y.shape[1], BLOCK_N)](y, *step, y.shape[1], BLOCK_N)


@triton.jit
def _pair(segment: tl.tensor, linear_id: int, index: int) -> tl.tensor:
    return tl.load(segment + 2).to(segment.dtype) + (linear_id * PAIRS + index) * FIELDS


@triton.jit(do_not_specialize=["linear_id", "tiles"])
def _shrink(
    x: tl.tensor,
    buffer: tl.tensor,
    segments: tl.tensor,
    linear_id: int,
    tiles: int,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    segment, index, split = segments + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count = tl.load(segment + 1)
    if count == 0:
        return
    row, is_valid = (tl.load(segment) + tl.arange(0, ROWS))[:, None], (tl.arange(0, ROWS) < count)[:, None]
    pair, rank = _pair(segment, linear_id, index), tl.arange(0, RANK_TILE)
    a = tl.multiple_of(tl.load(pair + A).to(x.dtype), 16)
    scale = tl.load(pair + SCALE).to(tl.int32).to(tl.float32, bitcast=True)

    for tile in range(tl.load(pair + TILES).to(tl.int32)):
        acc = tl.zeros([ROWS, RANK_TILE], tl.float32)
        for k in range(tl.cdiv(INPUTS, SPLITS * BLOCK)):
            column = ((k * SPLITS + split) * BLOCK + tl.arange(0, BLOCK))[None, :]
            inputs = tl.load(x + row * INPUTS + column, is_valid & (column < INPUTS), 0.0)
            weights = tl.load(a + (rank + tile * RANK_TILE)[:, None] * INPUTS + column, column < INPUTS, 0.0)
            acc = tl.dot(inputs, tl.trans(weights), acc, input_precision="ieee")
        offset = ((row * PAIRS + index) * tiles + tile) * SPLITS + split
        tl.store(buffer + offset * RANK_TILE + rank[None, :], acc * scale, is_valid)


@triton.jit(do_not_specialize=["linear_id", "tiles"])
def _expand(
    y: tl.tensor,
    buffer: tl.tensor,
    segments: tl.tensor,
    linear_id: int,
    tiles: int,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    segment, first = segments + 4 * tl.program_id(0), tl.program_id(1) * BLOCK
    count = tl.load(segment + 1)
    if count == 0:
        return
    row, is_valid = (tl.load(segment) + tl.arange(0, ROWS))[:, None], (tl.arange(0, ROWS) < count)[:, None]
    output, rank = first + tl.arange(0, BLOCK), tl.arange(0, RANK_TILE)[None, :]

    acc = tl.zeros([ROWS, BLOCK], tl.float32)
    for index in range(PAIRS):
        pair = _pair(segment, linear_id, index)
        start, columns = tl.load(pair + COLUMN).to(tl.int32), tl.load(pair + COLUMNS).to(tl.int32)
        if (start < first + BLOCK) & (first < start + columns):
            b, column = tl.multiple_of(tl.load(pair + B).to(y.dtype), 16), (output - start)[:, None]
            for tile in range(tl.load(pair + TILES).to(tl.int32)):
                offset = ((row * PAIRS + index) * tiles + tile) * SPLITS
                shrunk = tl.zeros([ROWS, RANK_TILE], tl.float32)
                for split in tl.static_range(SPLITS):
                    shrunk += tl.load(buffer + (offset + split) * RANK_TILE + rank, is_valid, 0.0)
                weights = tl.load(
                    b + (tile * columns + column) * RANK_TILE + rank, (column >= 0) & (column < columns), 0.0
                )
                acc = tl.dot(shrunk.to(weights.dtype), tl.trans(weights), acc, input_precision="ieee")

    target, mask = y + row * OUTPUTS + output[None, :], is_valid & (output < OUTPUTS)[None, :]
    tl.store(target, tl.load(target, mask, 0.0).to(tl.float32) + acc, mask)
