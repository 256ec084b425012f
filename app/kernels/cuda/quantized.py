"""The product with a quantised weight. One kernel dequantises any format's tiles in registers.

On the GPU a code takes four bits or eight, so codes of 2, 3, 5 or 6 bits are widened.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from app.quantization.formats import QuantizedTensor, split_bits

BLOCK_N, BLOCK_K = 32, 64
DECODE_ROWS, PREFILL_ROWS = 16, 64  # of a tile
_FIELDS = ("scales", "block_scales", "offsets", "block_offsets", "zero_points")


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

    def multiply(self, x: Tensor, y: Tensor, add: bool) -> None:
        """Compute `y (+)= x @ weight.T`, where `y` may be some columns of a larger matrix."""
        weight, form = self.packed, self.packed.format
        x = x.contiguous() if weight.order is None else x[:, weight.order].contiguous()
        rows = DECODE_ROWS if len(x) <= 2 * DECODE_ROWS else PREFILL_ROWS
        _multiply[triton.cdiv(len(x), rows), triton.cdiv(len(self), BLOCK_N)](
            *(x, y, weight.codes, self.levels, *map(weight.fields.get, _FIELDS), len(x), y.stride(0)),
            OUTPUTS=len(self),
            INPUTS=weight.in_features,
            PADDED=weight.fields["scales"].shape[1] * form.group_size,
            PER_BYTE=2 if form.bits <= 4 else 1,
            ZERO=form.zero,
            GROUP=form.group_size,
            BLOCK=form.block_inputs,
            ADD=add,
            TILE_M=rows,
            TILE_N=BLOCK_N,
            TILE_K=BLOCK_K,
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
    rows: int,
    y_stride: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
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
    row = (tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)[:, None]
    output = (tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)).to(tl.int64)
    start, is_output = output[:, None] * PADDED, (output < OUTPUTS)[:, None]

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
        weights *= _group_values(scales, block_scales, index, mask, GROUP, BLOCK)
        if offsets is not None:
            weights += _group_values(offsets, block_offsets, index, mask, GROUP, BLOCK)
        inputs = tl.load(x + row * INPUTS + column, (row < rows) & (column < INPUTS), 0.0)
        acc = tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), acc, input_precision="ieee")

    target, inside = y + row * y_stride + output[None, :], (row < rows) & (output < OUTPUTS)[None, :]
    if ADD:
        acc += tl.load(target, inside, 0.0).to(tl.float32)
    tl.store(target, acc, inside)
