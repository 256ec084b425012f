"""The innermost loop of every product: a few rows times one panel of weights, summed in registers.

A matrix is stored as panels, each `[depth, width]` for `width` neighbouring outputs, in the type that it was
saved in. Weights are widened to float32 as they are read, which loses nothing and halves the memory traffic
that bounds decoding. Every output is one chain of multiply-adds over the depth, whatever tile it falls in,
so a row's result does not depend on its neighbours in the batch.
"""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from app.kernels.cpu.jit import F32, I32, I64, LANES, instruction

PANEL = 2 * LANES
TILE_ROWS = 8 if LANES == 16 else 6  # as many as leave registers for the weights


class Format(NamedTuple):
    dtype: torch.dtype
    width: int

    @property
    def interleaved(self) -> bool:
        """A bfloat16 is the top half of a float32. With outputs `j` and `j + LANES` side by side, one shift
        and one mask widen a whole row of the panel."""
        return self.dtype == torch.bfloat16 and self.width == PANEL


# An int8 panel is a series of groups: a float32 scale for each output, then this many rows of weights.
INT8_GROUP = 64

# The narrow panels are for adapters, whose rank would leave a wide one half empty.
FORMATS = [
    Format(dtype, width)
    for width in (PANEL, LANES)
    for dtype in (torch.float32, torch.float16, torch.bfloat16)
] + [Format(torch.int8, PANEL)]

_UNROLL = 4
_FLOATS, _INTS, _BYTE = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES), ir.IntType(8)


class _Operands(NamedTuple):
    """Addresses and strides are in bytes."""

    x: ir.Value
    x_stride: ir.Value
    panel: ir.Value
    depth: ir.Value
    y: ir.Value
    y_stride: ir.Value
    add: ir.Value  # to what `y` holds, or overwrite it
    ahead: ir.Value  # memory to fetch meanwhile,
    ahead_step: ir.Value  # and how much of it for each row of the panel


@instruction(types.void(types.UniTuple(types.int64, 2), types.UniTuple(types.int64, len(_Operands._fields))))
def tile(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
    """`tile((format, rows), operands)` jumps to the loop that was emitted for that format and height."""
    code, height = cgutils.unpack_tuple(builder, values[0])
    operands = _Operands(*cgutils.unpack_tuple(builder, values[1]))
    done = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(code, I64(TILE_ROWS)), height), done)
    for index, form in enumerate(FORMATS):
        for rows in range(1, TILE_ROWS + 1):
            case = builder.append_basic_block()
            switch.add_case(I64(index * TILE_ROWS + rows), case)
            builder.position_at_end(case)
            _emit_tile(builder, form, rows, operands)
            builder.branch(done)
    builder.position_at_end(done)


def _emit_tile(b: ir.IRBuilder, form: Format, rows: int, operands: _Operands) -> None:
    fma = _declare(b, f"llvm.fmuladd.v{LANES}f32", _FLOATS, _FLOATS, _FLOATS, _FLOATS)
    prefetch = _declare(b, "llvm.prefetch.p0", ir.VoidType(), _BYTE.as_pointer(), I32, I32, I32)
    row_bytes = form.width * form.dtype.itemsize
    scaled = form.dtype == torch.int8
    first_row = b.add(operands.panel, I64(4 * form.width if scaled else 0))
    inputs = [_at(b, operands.x, b.mul(operands.x_stride, I64(row)), F32) for row in range(rows)]
    sums = [[cgutils.alloca_once_value(b, _FLOATS(None)) for _ in range(form.width // LANES)] for _ in inputs]

    def step(index: ir.Value) -> None:
        weights = _widen(b, form, _at(b, first_row, b.mul(index, I64(row_bytes)), _BYTE))
        for x, totals in zip(inputs, sums, strict=True):
            spread = _spread(b, b.load(b.gep(x, [index])))
            for total, weight in zip(totals, weights, strict=True):
                b.store(b.call(fma, [spread, weight, b.load(total)]), total)

    # Most of a prefill is full tiles with nothing to fetch. They are bound by the count of instructions.
    unrolled = I64(0)
    if rows == TILE_ROWS:
        idle = cgutils.is_false(b, operands.ahead_step)
        unrolled = b.select(idle, b.and_(operands.depth, I64(-_UNROLL)), unrolled)
        with cgutils.for_range_slice(b, I64(0), unrolled, I64(_UNROLL)) as (index, _):
            for offset in range(_UNROLL):
                step(b.add(index, I64(offset)))
    with cgutils.for_range(b, operands.depth, start=unrolled) as loop:
        ahead = _at(b, operands.ahead, b.mul(loop.index, operands.ahead_step), _BYTE)
        for line in range(0, row_bytes, 64):
            b.call(prefetch, [b.gep(ahead, [I64(line)]), I32(0), I32(2), I32(1)])  # to read, into L2
        step(loop.index)

    if scaled:
        scales = _widen(b, Format(torch.float32, form.width), _at(b, operands.panel, I64(0), _BYTE))
        for totals in sums:
            for total, scale in zip(totals, scales, strict=True):
                b.store(b.fmul(b.load(total), scale), total)
    outputs = [
        (total, b.gep(_at(b, operands.y, b.mul(operands.y_stride, I64(row)), _FLOATS), [I64(index)]))
        for row, totals in enumerate(sums)
        for index, total in enumerate(totals)
    ]
    with b.if_then(cgutils.is_true(b, operands.add)):
        for total, output in outputs:
            b.store(b.fadd(b.load(total), b.load(output, align=4)), total)
    for total, output in outputs:
        b.store(b.load(total), output, align=4)


def _widen(b: ir.IRBuilder, form: Format, row: ir.Value) -> list[ir.Value]:
    """One row of a panel, as vectors of float32."""

    def load(element: ir.Type, count: int = form.width // LANES) -> list[ir.Value]:
        vectors = b.bitcast(row, ir.VectorType(element, LANES).as_pointer())
        return [b.load(b.gep(vectors, [I64(index)]), align=1) for index in range(count)]

    sixteen = _INTS([16] * LANES)
    if form.interleaved:
        (pairs,) = load(I32, 1)
        return [
            b.bitcast(bits, _FLOATS)
            for bits in (b.shl(pairs, sixteen), b.and_(pairs, _INTS([-65536] * LANES)))
        ]
    if form.dtype == torch.bfloat16:
        return [b.bitcast(b.shl(b.zext(bits, _INTS), sixteen), _FLOATS) for bits in load(ir.IntType(16))]
    if form.dtype == torch.float16:
        return [b.fpext(halves, _FLOATS) for halves in load(ir.HalfType())]
    if form.dtype == torch.int8:
        return [b.sitofp(integers, _FLOATS) for integers in load(_BYTE)]
    return load(F32)


def _at(b: ir.IRBuilder, address: ir.Value, offset: ir.Value, element: ir.Type) -> ir.Value:
    return b.bitcast(b.gep(b.inttoptr(address, _BYTE.as_pointer()), [offset]), element.as_pointer())


def _spread(b: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    first = b.insert_element(_FLOATS(None), scalar, I32(0))
    return b.shuffle_vector(first, _FLOATS(None), _INTS([0] * LANES))


def _declare(b: ir.IRBuilder, name: str, returns: ir.Type, *arguments: ir.Type) -> ir.Function:
    return cgutils.get_or_insert_function(b.module, ir.FunctionType(returns, arguments), name)
