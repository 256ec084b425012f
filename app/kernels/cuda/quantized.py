"""The product with a quantised weight, or with the chosen ones of a group of weights.

A few rows are bound by memory, so one kernel dequantises any format's tiles in registers. Many rows are bound
by arithmetic, so the weight is dequantised once and cuBLAS does the product.
On the GPU a code takes four bits or eight, so codes of 2, 3, 5 or 6 bits are widened.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from app.kernels.cuda.experts import GroupTiles
from app.quantization.formats import QuantizedTensor, WeightFormat

MAX_FUSED_ROWS = 64  # more go to cuBLAS
DEQUANTIZED_VALUES = 2**26  # the most that are held as floats at a time
TARGET_PROGRAMS = 1024  # if there are fewer tiles of outputs, programs split the inputs
MAX_SPLITS = 8
_FIELDS = ("scales", "block_scales", "offsets", "block_offsets", "zero_points")


class Tiling(NamedTuple):
    """The outputs and inputs of a program's tile of weights, and how the program is compiled."""

    outputs: int
    inputs: int
    num_warps: int = 4
    num_stages: int = 3


# By the rows of a tile, as measured on an H200. Small groups have many scales, which wide tiles load faster.
FLOAT_TILINGS = {16: Tiling(64, 128), 64: Tiling(128, 64, 8), 128: Tiling(128, 64, 8)}
LARGE_GROUP_TILINGS = FLOAT_TILINGS | {64: Tiling(64, 64)}
SMALL_GROUP_TILINGS = FLOAT_TILINGS | {16: Tiling(128, 128), 64: Tiling(64, 128)}


@dataclass(frozen=True)
class CudaMatrix:
    """A matrix on the GPU, or a stack of matrices as one tall one. It is quantised if it has a `format`."""

    codes: Tensor  # [outputs, padded inputs]; a byte holds two codes of up to four bits
    in_features: int
    format: WeightFormat | None = None
    levels: Tensor | None = None  # of each code, if the format has a codebook
    fields: tuple[Tensor | None, ...] = (None,) * len(_FIELDS)  # each [groups or blocks, outputs]
    order: Tensor | None = None  # see `QuantizedTensor`

    @classmethod
    def upload(cls, weight: QuantizedTensor, device: torch.device) -> Self:
        def copy(tensor: Tensor) -> Tensor:
            return tensor.to(device, copy=True).contiguous()

        form, codes = weight.format, copy(weight.codes)
        return cls(
            codes[:, ::2] | codes[:, 1::2] << 4 if form.bits <= 4 else codes,
            weight.in_features,
            form,
            copy(torch.tensor(form.codebook)) if form.codebook else None,
            tuple(copy(weight.fields[name].T) if name in weight.fields else None for name in _FIELDS),
            None if weight.order is None else copy(weight.order),
        )

    def __len__(self) -> int:
        return len(self.codes)

    def rows(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        """Return some rows as floats."""
        rows = self._dequantize(indices, 0, len(indices), dtype)
        return rows if self.order is None else rows[:, self.order.argsort()]

    def multiply(self, x: Tensor, y: Tensor, add: bool, tiles: GroupTiles | None = None) -> None:
        """Compute `y (+)= x @ weight.T`, where `y` may be some columns of a larger matrix.

        With `tiles`, the weight is a stack of matrices, and each row of `y` takes one of them.
        """
        x = x.contiguous() if self.order is None else x[:, self.order].contiguous()
        if tiles or len(x) <= MAX_FUSED_ROWS:
            self._multiply_fused(x, y, add, tiles)
            return
        size = max(1, DEQUANTIZED_VALUES // self.in_features // 256) * 256
        for index, columns in enumerate(y.split(size, dim=1)):
            columns.addmm_(
                x, self._dequantize(None, index * size, columns.shape[1], x.dtype).T, beta=int(add)
            )

    @property
    def _tilings(self) -> dict[int, Tiling]:
        if self.format is None:
            return FLOAT_TILINGS
        return SMALL_GROUP_TILINGS if self.format.group_size <= 32 else LARGE_GROUP_TILINGS

    def _multiply_fused(self, x: Tensor, y: Tensor, add: bool, tiles: GroupTiles | None) -> None:
        height = tiles.height if tiles else 16 if len(x) <= 16 else 64
        tiling, (rows, outputs) = self._tilings[height], y.shape
        depth = tiling.inputs * 2 // x.element_size()
        grid = len(tiles.table) if tiles else triton.cdiv(rows, height), triton.cdiv(outputs, tiling.outputs)
        splits = max(
            1, min(TARGET_PROGRAMS // (grid[0] * grid[1]), self.in_features // depth // 2, MAX_SPLITS)
        )
        out = y if splits == 1 else y.new_empty(splits * rows, outputs, dtype=torch.float32)
        _multiply[*grid, splits](
            *(x, out, tiles and tiles.table, tiles and tiles.order, rows, out.stride(0)),
            *self._arguments(),
            OUTPUTS=outputs,
            REPEATS=rows // len(x),
            ADD=add and splits == 1,
            TILE_M=height,
            TILE_N=tiling.outputs,
            TILE_K=depth,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
        )
        if splits > 1:
            _sum_splits[rows, triton.cdiv(outputs, 512)](
                out, y, y.stride(0), splits, outputs, add, MAX_SPLITS, 512
            )

    def _dequantize(self, indices: Tensor | None, first: int, count: int, dtype: torch.dtype) -> Tensor:
        """Return the rows at `indices`, or else `count` rows from the `first`, with their stored columns."""
        out = self.codes.new_empty(count, self.in_features, dtype=dtype)
        _dequantize[triton.cdiv(count, 32), triton.cdiv(self.in_features, 256)](
            out, indices, first, count, *self._arguments(), 32, 256
        )
        return out

    def _arguments(self) -> tuple[Any, ...]:
        """Return what `_weights` takes to describe this matrix."""
        form = self.format or WeightFormat(16, 1)
        tensors = self.codes, self.levels, *self.fields
        shape = len(self), self.in_features, self.codes.shape[1]
        return (
            *tensors,
            *shape,
            form.bits,
            bool(form.float_dtype),
            form.zero,
            form.group_size,
            form.block_inputs,
        )


@triton.jit
def _group_values(
    values: tl.tensor,
    of_blocks: tl.tensor,
    output: tl.tensor,
    is_output: tl.tensor,
    column: tl.tensor,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Load a field for the groups that hold some columns, as `[outputs, columns, 1]`."""
    output, column = output[:, None], column[None, :]
    mask = is_output[:, None] & (column < INPUTS)
    result = tl.load(values + column // GROUP * HEIGHT + output, mask, 0).to(tl.float32)
    if of_blocks is not None:
        result *= tl.load(of_blocks + column // BLOCK * HEIGHT + output, mask, 0).to(tl.float32)
    return result[:, :, None]


@triton.jit
def _weights(
    output: tl.tensor,
    is_output: tl.tensor,
    first: tl.tensor,
    codes: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    block_scales: tl.tensor,
    offsets: tl.tensor,
    block_offsets: tl.tensor,
    zero_points: tl.tensor,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    BITS: tl.constexpr,
    FP8: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """Return the weights of some outputs, for `TILE_K` inputs from the `first`."""
    PER_BYTE: tl.constexpr = 2 if BITS <= 4 else 1
    RUN: tl.constexpr = GROUP if GROUP < TILE_K else TILE_K  # inputs that share a scale
    index = (first // TILE_K * (TILE_K // PER_BYTE) + tl.arange(0, TILE_K // PER_BYTE))[None, :]
    stored = codes + output.to(tl.int64)[:, None] * STRIDE + index
    weights = tl.load(stored, is_output[:, None] & (index < STRIDE), 0)
    if scales is not None:
        code = weights.to(tl.int32)
        if PER_BYTE == 2:
            code = tl.interleave(code & 15, code >> 4)
        code = tl.reshape(code, [TILE_N, TILE_K // RUN, RUN])
        if levels is not None:
            table = tl.load(levels + tl.arange(0, 16))  # a load for each weight is ten times slower
            level = tl.reshape(tl.gather(table, tl.reshape(code, [TILE_N * TILE_K]), 0), code.shape)
        elif FP8:  # its bits, moved, are those of a far smaller float32, which any GPU can read
            level = (code << 24 >> 4 & ~0x780FFFFF).to(tl.float32, bitcast=True) * 2.0**120
            level = tl.where(tl.abs(level) > 448, float("nan"), level)
        else:  # these bits are the float 2**23 + code, and converting an integer would be slower
            level = (code | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + ZERO)
        column = first + tl.arange(0, TILE_K // RUN) * RUN
        if zero_points is not None:
            level -= _group_values(zero_points, None, output, is_output, column, HEIGHT, INPUTS, GROUP, BLOCK)
        level *= _group_values(scales, block_scales, output, is_output, column, HEIGHT, INPUTS, GROUP, BLOCK)
        if offsets is not None:
            level += _group_values(
                offsets, block_offsets, output, is_output, column, HEIGHT, INPUTS, GROUP, BLOCK
            )
        weights = tl.reshape(level, [TILE_N, TILE_K])
    return weights


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    y: tl.tensor,
    tiles: tl.tensor,
    order: tl.tensor,
    rows: int,
    y_stride: int,
    codes: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    block_scales: tl.tensor,
    offsets: tl.tensor,
    block_offsets: tl.tensor,
    zero_points: tl.tensor,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    BITS: tl.constexpr,
    FP8: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    REPEATS: tl.constexpr,
    ADD: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """Compute one tile of the product, over one split of the inputs. Each split has its own rows of `y`."""
    tile, split, lane = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.arange(0, TILE_M)
    if tiles is None:
        group, row = 0, tile * TILE_M + lane
        is_row = row < rows
    elif order is None:
        group, row, is_row = tl.load(tiles + tile).to(tl.int32), tile + 0 * lane, lane == 0
    else:
        begin, end = tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2)
        if begin >= end:
            return
        group, is_row = tl.load(tiles + 3 * tile), begin + lane < end
        row = tl.load(order + begin + lane, is_row, 0).to(tl.int64)
    output = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)

    acc = tl.zeros([TILE_N, TILE_M], tl.float32)  # transposed, as tensor cores want their long side first
    steps = tl.cdiv(tl.cdiv(INPUTS, TILE_K), tl.num_programs(2))
    for step in range(split * steps, tl.minimum((split + 1) * steps, tl.cdiv(INPUTS, TILE_K))):
        weights = _weights(
            group * OUTPUTS + output, output < OUTPUTS, step * TILE_K,
            codes, levels, scales, block_scales, offsets, block_offsets, zero_points,
            HEIGHT, INPUTS, STRIDE, BITS, FP8, ZERO, GROUP, BLOCK, TILE_N, TILE_K,
        )  # fmt: skip
        column = (step * TILE_K + tl.arange(0, TILE_K))[None, :]
        inputs = tl.load(
            x + (row // REPEATS * INPUTS)[:, None] + column, is_row[:, None] & (column < INPUTS), 0.0
        )
        acc = tl.dot(weights.to(inputs.dtype), tl.trans(inputs), acc, input_precision="ieee")

    target = y + (split * rows + row)[None, :] * y_stride + output[:, None]
    inside = is_row[None, :] & (output < OUTPUTS)[:, None]
    if ADD:
        acc += tl.load(target, inside, 0.0).to(tl.float32)
    tl.store(target, acc, inside)


@triton.jit(do_not_specialize=["splits"])
def _sum_splits(
    parts: tl.tensor,
    y: tl.tensor,
    y_stride: int,
    splits: int,
    OUTPUTS: tl.constexpr,
    ADD: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, output = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    target, inside = y + row * y_stride + output, output < OUTPUTS
    total = tl.load(target, inside & ADD, 0.0).to(tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(
            parts + (split * tl.num_programs(0) + row) * OUTPUTS + output, inside & (split < splits), 0.0
        )
    tl.store(target, total, inside)


@triton.jit(do_not_specialize=["count"])
def _dequantize(
    out: tl.tensor,
    indices: tl.tensor,
    first_output: int,
    count: int,
    codes: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    block_scales: tl.tensor,
    offsets: tl.tensor,
    block_offsets: tl.tensor,
    zero_points: tl.tensor,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    BITS: tl.constexpr,
    FP8: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    row, first = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N), tl.program_id(1) * TILE_K
    output = first_output + row if indices is None else tl.load(indices + row, row < count, 0)
    weights = _weights(
        output, row < count, first,
        codes, levels, scales, block_scales, offsets, block_offsets, zero_points,
        HEIGHT, INPUTS, STRIDE, BITS, FP8, ZERO, GROUP, BLOCK, TILE_N, TILE_K,
    )  # fmt: skip
    column = (first + tl.arange(0, TILE_K))[None, :]
    tl.store(
        out + row.to(tl.int64)[:, None] * INPUTS + column, weights, (row < count)[:, None] & (column < INPUTS)
    )
