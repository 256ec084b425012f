"""The product with a quantised weight, or with the chosen ones of a group of weights.

One kernel dequantises any format's tiles in registers.
On the GPU a code takes four bits or eight, so codes of 2, 3, 5 or 6 bits are widened.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from app.quantization.formats import QuantizedTensor, split_bits

BLOCK_N, BLOCK_K = 32, 64
DECODE_ROWS, PREFILL_ROWS = 16, 64  # of a tile
_FIELDS = ("scales", "block_scales", "offsets", "block_offsets", "zero_points")


class GroupTiles(NamedTuple):
    """The rows of a grouped product, sorted by their group and cut into tiles."""

    order: Tensor  # the rows
    table: Tensor  # [tiles, 3]: the group, and the start and end in `order`. Spare tiles are empty.
    height: int

    @classmethod
    def from_ids(cls, ids: Tensor, num_groups: int) -> Self:
        """Sort on the device. The host does not wait, so it launches as many tiles as there may be."""
        groups, order = ids.flatten().sort(stable=True)
        height = DECODE_ROWS if len(order) <= 2 * DECODE_ROWS * num_groups else PREFILL_ROWS
        bounds = torch.searchsorted(groups, torch.arange(num_groups + 1, device=ids.device))
        counts = (bounds.diff() + height - 1) // height
        ends = counts.cumsum(0)
        tile = torch.arange(len(order) // height + min(num_groups, len(order)), device=ids.device)
        group = torch.searchsorted(ends, tile, right=True).clamp(max=num_groups - 1)
        start = bounds[group] + (tile - (ends - counts)[group]) * height
        return cls(order, torch.stack([group, start, bounds[group + 1]], dim=1), height)


@dataclass(frozen=True)
class CudaQuantized:
    """A quantised matrix on the GPU. If its codes have up to four bits, a byte holds two of them."""

    packed: QuantizedTensor
    levels: Tensor | None  # of each code, unless that is the code itself

    @classmethod
    def upload(cls, weight: QuantizedTensor, device: torch.device) -> Self:
        form, codes = weight.format, weight.codes
        if form.bits <= 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        levels = torch.tensor(form.codebook) if form.codebook else None
        if form.float_dtype:  # GPUs before Ada have no FP8
            levels = torch.arange(256, dtype=torch.uint8).view(getattr(torch, form.float_dtype)).float()

        def copy(tensor: Tensor) -> Tensor:
            return tensor.to(device, copy=True, memory_format=torch.contiguous_format)

        fields = {name: copy(values) for name, values in weight.fields.items()}
        order = None if weight.order is None else copy(weight.order)
        packed = replace(weight, codes=copy(codes), fields=fields, order=order)
        return cls(packed, None if levels is None else copy(levels))

    def __len__(self) -> int:
        return len(self.packed.codes)

    def __getitem__(self, rows: Tensor) -> Tensor:
        """Return some rows, in float32."""
        weight = self.packed[rows]
        if weight.format.bits <= 4:
            weight = replace(weight, codes=split_bits(weight.codes, 4).flatten(1))
        return weight.dequantize()

    def multiply(self, x: Tensor, y: Tensor, add: bool, tiles: GroupTiles | None = None) -> None:
        """Compute `y (+)= x @ weight.T`, where `y` may be some columns of a larger matrix.

        With `tiles`, the weight is a stack of matrices, and each row of `y` takes one of them.
        """
        weight, form = self.packed, self.packed.format
        x = x.contiguous() if weight.order is None else x[:, weight.order].contiguous()
        _launch(
            (x, y, weight.codes, self.levels, *map(weight.fields.get, _FIELDS)),
            tiles,
            PADDED=weight.fields["scales"].shape[1] * form.group_size,
            PER_BYTE=2 if form.bits <= 4 else 1,
            ZERO=form.zero,
            GROUP=form.group_size,
            BLOCK=form.block_inputs,
            ADD=add,
        )


def multiply_groups(x: Tensor, weights: Tensor, y: Tensor, tiles: GroupTiles) -> None:
    """Do `CudaQuantized.multiply` for a stack of float matrices, of `[groups, outputs, inputs]`."""
    operands = x.contiguous(), y, weights.contiguous(), None, *(None for _ in _FIELDS)
    _launch(operands, tiles, PADDED=x.shape[1], PER_BYTE=1, ZERO=0, GROUP=1, BLOCK=1, ADD=False)


def _launch(operands: tuple[Any, ...], tiles: GroupTiles | None, **constants: int) -> None:
    x, y = operands[:2]
    height = tiles.height if tiles else DECODE_ROWS if len(x) <= 2 * DECODE_ROWS else PREFILL_ROWS
    count = len(tiles.table) if tiles else triton.cdiv(len(x), height)
    _multiply[count, triton.cdiv(y.shape[1], BLOCK_N)](
        *(*operands, tiles and tiles.table, tiles and tiles.order, len(x), y.stride(0)),
        OUTPUTS=y.shape[1],
        INPUTS=x.shape[1],
        REPEATS=len(y) // max(1, len(x)),
        TILE_M=height,
        TILE_N=BLOCK_N,
        TILE_K=BLOCK_K,
        **constants,
    )


@triton.jit
def _group_values(
    values: tl.tensor,
    of_blocks: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Load a field for each weight. `index` is the weight's position in the padded matrix."""
    result = tl.load(values + index // GROUP, mask, 0).to(tl.float32)
    if of_blocks is not None:
        result *= tl.load(of_blocks + index // BLOCK, mask, 0).to(tl.float32)
    return result


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    y: tl.tensor,
    codes: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    block_scales: tl.tensor,
    offsets: tl.tensor,
    block_offsets: tl.tensor,
    zero_points: tl.tensor,
    tiles: tl.tensor,
    order: tl.tensor,
    rows: int,
    y_stride: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    REPEATS: tl.constexpr,
    PADDED: tl.constexpr,
    PER_BYTE: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    ADD: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    output = (tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)).to(tl.int64)
    start, is_output = output[:, None] * PADDED, (output < OUTPUTS)[:, None]
    if tiles is None:
        row = (tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)[:, None]
        is_row = row < rows
    else:
        tile = tiles + 3 * tl.program_id(0)
        begin, end = tl.load(tile + 1), tl.load(tile + 2)
        if begin >= end:
            return
        place = begin + tl.arange(0, TILE_M)[:, None]
        is_row = place < end
        row = tl.load(order + place, is_row, 0)
        start += tl.load(tile) * OUTPUTS * PADDED

    acc = tl.zeros([TILE_M, TILE_N], tl.float32)
    for first in range(0, INPUTS, TILE_K):
        column = (first + tl.arange(0, TILE_K))[None, :]
        index, mask = start + column, is_output & (column < INPUTS)
        byte = (first // PER_BYTE + tl.arange(0, TILE_K // PER_BYTE))[None, :]
        code = tl.load(codes + start // PER_BYTE + byte, is_output & (byte < PADDED // PER_BYTE), 0)
        if PER_BYTE == 2:
            code = tl.interleave(code & 15, code >> 4)
        weights = code.to(tl.float32) - ZERO if levels is None else tl.load(levels + code.to(tl.int32))
        if zero_points is not None:
            weights -= _group_values(zero_points, None, index, mask, GROUP, BLOCK)
        if scales is not None:
            weights *= _group_values(scales, block_scales, index, mask, GROUP, BLOCK)
        if offsets is not None:
            weights += _group_values(offsets, block_offsets, index, mask, GROUP, BLOCK)
        inputs = tl.load(x + row // REPEATS * INPUTS + column, is_row & (column < INPUTS), 0.0)
        acc = tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), acc, input_precision="ieee")

    target, inside = y + row * y_stride + output[None, :], is_row & (output < OUTPUTS)[None, :]
    if ADD:
        acc += tl.load(target, inside, 0.0).to(tl.float32)
    tl.store(target, acc, inside)
