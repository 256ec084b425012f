"""The matmul microkernel: a tile of a few rows times one panel of weights, accumulated in registers.

As in BLAS, a weight is packed into panels. Each is `[depth, width]`, where `depth` is the number of input
features and `width` a number of adjacent outputs. Weights are widened to float32 as they are read, which is
lossless and halves the memory traffic that limits decoding. Every output is one chain of multiply-adds over
the depth, whichever tile it falls in, so a row's result does not depend on the rest of the batch.
"""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from app.kernels.cpu.jit import F32, I32, I64, LANES, llvm_intrinsic
from app.kernels.cpu.simd import HOST, VectorBuilder
from app.quantization.formats import FLOAT_DTYPES

PANEL = 2 * LANES  # outputs in a panel
TILE_ROWS = 8 if LANES == 16 else 6  # as many as leave registers for the weights
HAS_INT16 = bool(HOST.instruction("multiply_add_shorts"))


class PanelLayout(NamedTuple):
    """The type of a panel's weights, and how many outputs it holds.

    In int16, a row of the panel has a pair of weights for each output, and each input is such a pair too.
    """

    dtype: torch.dtype
    width: int

    @property
    def row_bytes(self) -> int:
        return self.width * (4 if self.dtype == torch.int16 else self.dtype.itemsize)

    @property
    def interleaved(self) -> bool:
        """Whether outputs `j` and `j + LANES` are stored side by side.

        A bfloat16 is the top half of a float32, so one shift and one mask then widen a whole row.
        """
        return self.dtype == torch.bfloat16 and self.width == PANEL


# The narrow panels are for LoRA A matrices, whose rank would leave a wide one half empty.
LAYOUTS = [PanelLayout(dtype, width) for width in (PANEL, LANES) for dtype in FLOAT_DTYPES]
LAYOUTS += [PanelLayout(dtype, PANEL) for dtype in (torch.int8, torch.int16)]  # for the KV cache

_UNROLL = 4
_FLOATS, _INTS, _BYTE = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES), ir.IntType(8)


class _Operands(NamedTuple):
    """The microkernel's arguments. Addresses and strides are in bytes."""

    x: ir.Value
    x_stride: ir.Value
    panel: ir.Value
    depth: ir.Value
    y: ir.Value
    y_stride: ir.Value
    add: ir.Value  # whether to add to `y` or overwrite it
    prefetch_at: ir.Value  # the address to prefetch from
    prefetch_step: ir.Value  # how far that advances for each row of the panel


@llvm_intrinsic(
    types.void(types.UniTuple(types.int64, 2), types.UniTuple(types.int64, len(_Operands._fields)))
)
def microkernel(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
    """Jump to the loop emitted for a layout and tile height: `microkernel((layout, rows), operands)`."""
    code, height = cgutils.unpack_tuple(builder, values[0])
    operands = _Operands(*cgutils.unpack_tuple(builder, values[1]))
    done = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(code, I64(TILE_ROWS)), height), done)
    for index, layout in enumerate(LAYOUTS if HAS_INT16 else LAYOUTS[:-1]):
        for rows in range(1, TILE_ROWS + 1):
            case = builder.append_basic_block()
            switch.add_case(I64(index * TILE_ROWS + rows), case)
            _emit_tile(tile := VectorBuilder(case, HOST), layout, rows, operands)
            tile.branch(done)
    builder.position_at_end(done)


def _emit_tile(b: VectorBuilder, layout: PanelLayout, rows: int, operands: _Operands) -> None:
    is_int16 = layout.dtype == torch.int16
    row_bytes = layout.row_bytes
    inputs = [_at(b, operands.x, b.mul(operands.x_stride, I64(row)), F32) for row in range(rows)]
    zeros = _INTS(None) if is_int16 else _FLOATS(None)
    accumulators = [
        [cgutils.alloca_once_value(b, zeros) for _ in range(layout.width // LANES)] for _ in inputs
    ]

    def step(index: ir.Value) -> None:
        weights = _widen(b, layout, _at(b, operands.panel, b.mul(index, I64(row_bytes)), _BYTE))
        for x, totals in zip(inputs, accumulators, strict=True):
            scalars = b.broadcast(b.load(b.gep(x, [index])), LANES)
            for total, weight in zip(totals, weights, strict=True):
                sums = b.load(total)
                b.store(
                    b.dot_shorts(sums, scalars, weight) if is_int16 else b.fma(scalars, weight, sums), total
                )

    # Most of a prefill is full tiles with nothing to prefetch, whose speed the instruction count limits.
    unrolled = I64(0)
    if rows == TILE_ROWS:
        idle = cgutils.is_false(b, operands.prefetch_step)
        unrolled = b.select(idle, b.and_(operands.depth, I64(-_UNROLL)), unrolled)
        with cgutils.for_range_slice(b, I64(0), unrolled, I64(_UNROLL)) as (index, _):
            for offset in range(_UNROLL):
                step(b.add(index, I64(offset)))
    with cgutils.for_range(b, operands.depth, start=unrolled) as loop:
        b.prefetch(b.add(operands.prefetch_at, b.mul(loop.index, operands.prefetch_step)), row_bytes)
        step(loop.index)

    if is_int16:
        accumulators = [
            [cgutils.alloca_once_value(b, b.sitofp(b.load(total), _FLOATS)) for total in totals]
            for totals in accumulators
        ]
    outputs = [
        (total, b.gep(_at(b, operands.y, b.mul(operands.y_stride, I64(row)), _FLOATS), [I64(index)]))
        for row, totals in enumerate(accumulators)
        for index, total in enumerate(totals)
    ]
    with b.if_then(cgutils.is_true(b, operands.add)):
        for total, output in outputs:
            b.store(b.fadd(b.load(total), b.load(output, align=4)), total)
    for total, output in outputs:
        b.store(b.load(total), output, align=4)


def _widen(b: ir.IRBuilder, layout: PanelLayout, row: ir.Value) -> list[ir.Value]:
    """Load one row of a panel as vectors of float32. Pairs of int16 stay as they are."""

    def load(element: ir.Type, count: int = layout.width // LANES) -> list[ir.Value]:
        vectors = b.bitcast(row, ir.VectorType(element, LANES).as_pointer())
        return [b.load(b.gep(vectors, [I64(index)]), align=1) for index in range(count)]

    sixteen = _INTS([16] * LANES)
    if layout.interleaved:
        (pairs,) = load(I32, 1)
        low, high = b.shl(pairs, sixteen), b.and_(pairs, _INTS([-65536] * LANES))
        return [b.bitcast(low, _FLOATS), b.bitcast(high, _FLOATS)]
    if layout.dtype == torch.bfloat16:
        return [b.bitcast(b.shl(b.zext(bits, _INTS), sixteen), _FLOATS) for bits in load(ir.IntType(16))]
    if layout.dtype == torch.float16:
        return [b.fpext(halves, _FLOATS) for halves in load(ir.HalfType())]
    if layout.dtype == torch.int8:
        return [b.sitofp(integers, _FLOATS) for integers in load(_BYTE)]
    return load(F32)


def _at(b: ir.IRBuilder, address: ir.Value, offset: ir.Value, element: ir.Type) -> ir.Value:
    return b.bitcast(b.gep(b.inttoptr(address, _BYTE.as_pointer()), [offset]), element.as_pointer())
