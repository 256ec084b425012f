"""Attention's online softmax, in explicit vectors.

A row of scores is short, so LLVM's own vectorised loops would leave much of it to scalar code.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from app.kernels.cpu.jit import F32, I32, I64, LANES, Floats, llvm_intrinsic, subroutine
from app.kernels.cpu.quantized.simd import HOST, VectorBuilder, constant

LOWEST = np.float32(-1e37)  # the running maximum before any score
_MASKED = -2e37  # a score that gets no weight even beside LOWEST
_TAYLOR = [math.log(2) ** n / math.factorial(n) for n in range(7, -1, -1)]  # of 2 ** x
_BIAS = 2.0**23 + 127  # adding this to a whole number leaves its biased exponent in the lowest bits


@subroutine
def online_softmax(scores: Floats, first: int, end: int, scale: float, stats: Floats, output: Floats) -> None:
    """Turn whole vectors of one query's scores into weights, masking all outside `first:end`.

    `stats` holds the query's running maximum and sum of weights. `output` is rescaled to the new maximum.
    """
    arguments = address_of(scores), address_of(stats), len(scores), first, end
    rescale(output, _softmax_step(arguments, np.float32(scale)))


@subroutine
def rescale(x: Floats, factor: np.float32) -> None:
    """Multiply adjacent floats in place."""
    _multiply((address_of(x), len(x)), factor)


@subroutine
def address_of(x: Floats) -> int:
    return int(np.int64(x.ctypes.data))


@llvm_intrinsic(types.float32(types.UniTuple(types.int64, 5), types.float32))
def _softmax_step(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
    """Turn scores into weights, and return the factor that the query's earlier output needs.

    It is called as `_softmax_step((scores, running, count, first, end), scale)`. The first two are addresses.
    """
    scores, running, count, first, end = cgutils.unpack_tuple(builder, values[0])
    with _vector_builder(builder) as b:
        scale = b.broadcast(b.fmul(values[1], F32(math.log2(math.e))), LANES)
        earlier = b.read_broadcast(running, 0, b.floats)
        first, end = (b.broadcast(b.trunc(bound, I32), LANES) for bound in (first, end))
        best, total = (cgutils.alloca_once_value(b, each) for each in (earlier, b.floats(None)))
        with cgutils.for_range_slice(b, I64(0), count, I64(LANES)) as (index, _):
            lanes = b.add(b.broadcast(b.trunc(index, I32), LANES), b.ints(list(range(LANES))))
            is_visible = b.and_(b.icmp_signed(">=", lanes, first), b.icmp_signed("<", lanes, end))
            address = b.advance(scores, index, 4)
            x = b.select(is_visible, b.read(address, 0, b.floats), constant(b.floats, _MASKED))
            b.write(x, address)
            b.store(_larger(b, x, b.load(best)), best)  # this skips a NaN, but `_exp2` then propagates it
        largest = _across_lanes(b, b.load(best), lambda x, y: _larger(b, x, y))
        with cgutils.for_range_slice(b, I64(0), count, I64(LANES)) as (index, _):
            address = b.advance(scores, index, 4)
            weights = _exp2(b, b.fmul(b.fsub(b.read(address, 0, b.floats), largest), scale))
            b.write(weights, address)
            b.store(b.fadd(b.load(total), weights), total)
        factor = _exp2(b, b.fmul(b.fsub(earlier, largest), scale))
        summed = b.fma(
            b.read_broadcast(running, 4, b.floats), factor, _across_lanes(b, b.load(total), b.fadd)
        )
        b.write(b.pick(largest, [0, LANES], summed), running)
        return b.extract_element(factor, I32(0))


@llvm_intrinsic(types.void(types.UniTuple(types.int64, 2), types.float32))
def _multiply(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
    """Multiply floats in place: `_multiply((address, count), factor)`."""
    start, count = cgutils.unpack_tuple(builder, values[0])
    with _vector_builder(builder) as b:
        whole = b.and_(count, I64(-LANES))
        for first, end, width in ((I64(0), whole, LANES), (whole, count, 1)):
            with cgutils.for_range_slice(b, first, end, I64(width)) as (index, _):
                x = b.read(address := b.advance(start, index, 4), 0, ir.VectorType(F32, width))
                b.write(b.fmul(x, b.broadcast(values[1], width)), address)


@contextmanager
def _vector_builder(builder: ir.IRBuilder) -> Iterator[VectorBuilder]:
    yield (b := VectorBuilder(builder.block, HOST))
    builder.position_at_end(b.block)


def _larger(b: VectorBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _across_lanes(b: VectorBuilder, x: ir.Value, combine: Any) -> ir.Value:
    """Combine all the lanes of a vector, and return the result in each."""
    for power in range(LANES.bit_length() - 1):
        x = combine(x, b.pick(x, [lane ^ 1 << power for lane in range(LANES)]))
    return x


def _exp2(b: VectorBuilder, x: ir.Value) -> ir.Value:
    """Return `2 ** x` for `x` up to 0. Tiny results become 0, to avoid slow denormal products."""
    whole, series = b.intrinsic(f"rint.v{LANES}f32", b.floats, x), constant(b.floats, _TAYLOR[0])
    shifted, fraction = b.fadd(whole, constant(b.floats, _BIAS)), b.fsub(x, whole)
    for coefficient in _TAYLOR[1:]:
        series = b.fma(series, fraction, constant(b.floats, coefficient))
    power = b.bitcast(b.shl(b.bitcast(shifted, b.ints), constant(b.ints, 23)), b.floats)
    return b.select(b.fcmp_ordered("<", x, constant(b.floats, -86)), b.floats(None), b.fmul(series, power))
