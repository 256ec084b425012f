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
from app.kernels.cpu.simd import HOST, I16, VectorBuilder, constant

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
def scaled_softmax(
    scores: Floats,
    visible: tuple[int, int],
    scale: np.float32,
    key_scales: Floats,
    value_scales: Floats,
    stats: Floats,
    output: Floats,
) -> None:
    """Compute `online_softmax` of `scores * key_scales`, and multiply the weights by `value_scales`.

    The largest of those products goes to `stats[2]`. It is above 0, or NaN if any is.
    """
    arguments = address_of(scores), address_of(stats), len(scores), *visible
    scales = address_of(key_scales), address_of(value_scales)
    rescale(output, _scaled_softmax_step((*arguments, *scales), scale))


@subroutine
def pack_shorts(x: Floats, factor: np.float32) -> None:
    """Multiply adjacent floats, and round them to 16-bit integers in the first half of their memory."""
    _pack_shorts((address_of(x), len(x)), factor)


@subroutine
def rescale(x: Floats, factor: np.float32) -> None:
    """Multiply adjacent floats in place."""
    _multiply((address_of(x), len(x)), factor)


@subroutine
def address_of(x: Floats) -> int:
    return int(np.int64(x.ctypes.data))


def _emit_softmax(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
    """Turn scores into weights, and return the factor that the query's earlier output needs.

    It is called with `(scores, running, count, first, end, *scales), scale`, where arrays are addresses.
    """
    scores, running, count, first, end, *scales = cgutils.unpack_tuple(builder, values[0])
    with vector_builder(builder) as b:
        scale = b.broadcast(b.fmul(values[1], F32(math.log2(math.e))), LANES)
        earlier = b.read_broadcast(running, 0, b.floats)
        first, end = (b.broadcast(b.trunc(bound, I32), LANES) for bound in (first, end))
        best, total = (cgutils.alloca_once_value(b, each) for each in (earlier, b.floats(None)))
        with cgutils.for_range_slice(b, I64(0), count, I64(LANES)) as (index, _):
            lanes = b.add(b.broadcast(b.trunc(index, I32), LANES), b.ints(list(range(LANES))))
            is_visible = b.and_(b.icmp_signed(">=", lanes, first), b.icmp_signed("<", lanes, end))
            address = b.advance(scores, index, 4)
            x = b.read(address, 0, b.floats)
            if scales:
                x = b.fmul(x, b.read(b.advance(scales[0], index, 4), 0, b.floats))
            x = b.select(is_visible, x, constant(b.floats, _MASKED))
            b.write(x, address)
            b.store(_larger(b, x, b.load(best)), best)  # this skips a NaN, but `_exp2` then propagates it
        largest = _across_lanes(b, b.load(best), lambda x, y: _larger(b, x, y))
        heaviest = cgutils.alloca_once_value(b, b.bitcast(constant(b.floats, 1e-30), b.ints))
        with cgutils.for_range_slice(b, I64(0), count, I64(LANES)) as (index, _):
            address = b.advance(scores, index, 4)
            weights = _exp2(b, b.fmul(b.fsub(b.read(address, 0, b.floats), largest), scale))
            b.store(b.fadd(b.load(total), weights), total)
            if scales:
                weights = b.fmul(weights, b.read(b.advance(scales[1], index, 4), 0, b.floats))
                bits = b.load(heaviest), b.bitcast(weights, b.ints)  # as an integer, a NaN is the largest
                b.store(b.intrinsic(f"umax.v{LANES}i32", b.ints, *bits), heaviest)
            b.write(weights, address)
        if scales:
            b.write(b.largest_magnitude(b.bitcast(b.load(heaviest), b.floats)), running, 8)
        factor = _exp2(b, b.fmul(b.fsub(earlier, largest), scale))
        summed = b.fma(
            b.read_broadcast(running, 4, b.floats), factor, _across_lanes(b, b.load(total), b.fadd)
        )
        b.write(b.pick(largest, [0, LANES], summed), running)
        return b.extract_element(factor, I32(0))


_softmax_step, _scaled_softmax_step = (
    llvm_intrinsic(types.float32(types.UniTuple(types.int64, count), types.float32))(_emit_softmax)
    for count in (5, 7)
)


def _products(
    builder: ir.IRBuilder, values: Any
) -> Iterator[tuple[VectorBuilder, ir.Value, ir.Value, ir.Value]]:
    """Loop over `(address, count), factor`, and yield the builder, the address, an index and its products."""
    start, count = cgutils.unpack_tuple(builder, values[0])
    with vector_builder(builder) as b:
        whole = b.and_(count, I64(-LANES))
        for first, end, width in ((I64(0), whole, LANES), (whole, count, 1)):
            with cgutils.for_range_slice(b, first, end, I64(width)) as (index, _):
                x = b.read(b.advance(start, index, 4), 0, ir.VectorType(F32, width))
                yield b, start, index, b.fmul(x, b.broadcast(values[1], width))


@llvm_intrinsic(types.void(types.UniTuple(types.int64, 2), types.float32))
def _multiply(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
    for b, start, index, x in _products(builder, values):
        b.write(x, b.advance(start, index, 4))


@llvm_intrinsic(types.void(types.UniTuple(types.int64, 2), types.float32))
def _pack_shorts(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
    for b, start, index, x in _products(builder, values):
        b.write(b.trunc(b.round(x), ir.VectorType(I16, x.type.count)), b.advance(start, index, 2))


@contextmanager
def vector_builder(builder: ir.IRBuilder) -> Iterator[VectorBuilder]:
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
