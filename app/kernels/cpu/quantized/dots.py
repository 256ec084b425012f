"""The ways to multiply codes by activations: in floats, or with a CPU's integer products.

A row of activations is first prepared as a record for each step of some inputs. A record depends on its own
row alone, so a row's result does not depend on the rest of the batch.

A step's products give `sums`. A block's sums are scaled and added up in a `partial`, and that is scaled and
added to the row's `total`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir

from app.kernels.cpu.jit import F32, I32
from app.kernels.cpu.quantized.layout import PackedLayout
from app.kernels.cpu.simd import Cpu, VectorBuilder, constant
from app.quantization.grids import MAX_GRID_SCALE

SCALE, MULTIPLE, SUM, START, VALUES = range(0, 20, 4)  # the offsets of a record's fields
_BYTE_STEP = 32  # 8-bit activations need a scale for this few inputs. One for 256 costs ten times the KL
_MIN_BYTE_RANGE = 95  # with a scale for 16 inputs, this errs about a fifth more than 127 does with one for 32


class Record(NamedTuple):
    """One step of a prepared row. An activation is `scale * multiple * value`."""

    scale: ir.Value
    multiple: ir.Value  # in both halves of an integer
    sum: ir.Value  # of the activations of its group, up to and including this step's
    start: ir.Value  # what the step's sums start from
    values: ir.Value


class Dot(ABC):
    """One way to compute a block's sums of `(level - zero) * activation`, for a panel's outputs."""

    value_bytes: int  # of a prepared activation

    def __init__(self, layout: PackedLayout, cpu: Cpu) -> None:
        self.layout, self.format = layout, layout.format
        self.step = self.format.group_size
        self.tile_rows = 8 if cpu.lanes == 16 else 6  # as many as leave registers for the weights

    @property
    def record_bytes(self) -> int:
        return VALUES + self.step * self.value_bytes

    @property
    def min_rows_to_decode(self) -> int | None:
        """The rows from which it pays to decode a panel once for all tiles, if it ever does."""
        return (2 if self.format.grid else 3) * self.tile_rows

    @abstractmethod
    def prepare(self, b: VectorBuilder, x: ir.Value, block_largest: ir.Value) -> Record:
        """Turn a vector of `step` floats into a record, given the largest magnitude in its block."""

    @abstractmethod
    def operands(self, b: VectorBuilder, codes: ir.Value) -> Iterator[ir.Value]:
        """Yield the weights in a vector of codes, as one vector for each four bytes of a record's values."""

    @abstractmethod
    def accumulate(self, b: VectorBuilder, sums: ir.Value, weights: ir.Value, x: ir.Value) -> ir.Value:
        """Add the products of an operand and four bytes of values, which the integers `x` repeat."""

    def start(self, b: VectorBuilder, record: ir.Value) -> ir.Value:
        return b.floats([-0.0] * b.cpu.lanes)

    def widen_scales(self, b: VectorBuilder, scales: ir.Value) -> ir.Value:
        """Turn a group's int8 scales into what `add_step` takes."""
        return b.sitofp(scales, b.floats)

    def empty_partial(self, b: VectorBuilder) -> ir.Value:
        return b.floats([-0.0] * b.cpu.lanes)  # LLVM leaves out an addition to -0, but not one to 0

    def add_step(
        self, b: VectorBuilder, partial: ir.Value, sums: ir.Value, record: ir.Value, scales: ir.Value | None
    ) -> ir.Value:
        return b.fma(sums, scales, partial) if scales else b.fadd(sums, partial)

    def add_block(
        self, b: VectorBuilder, total: ir.Value, partial: ir.Value, record: ir.Value, scales: ir.Value
    ) -> ir.Value:
        return b.fma(partial, scales, total)


class FloatDot(Dot):
    """Float32 products, on any CPU. Nothing is rounded."""

    value_bytes = 4

    def prepare(self, b: VectorBuilder, x: ir.Value, block_largest: ir.Value) -> Record:
        return Record(F32(1), I32(0), _sum(b, x), I32(0), x)

    def operands(self, b: VectorBuilder, codes: ir.Value) -> Iterator[ir.Value]:
        lanes = b.bitcast(b.sub(codes, constant(codes.type, self.format.zero)), b.ints)
        for index in range(self.layout.lane_inputs):
            on_top = b.shl(lanes, constant(b.ints, 32 - self.layout.code_bits * (index + 1)))
            yield self._level(b, on_top)

    def accumulate(self, b: VectorBuilder, sums: ir.Value, weights: ir.Value, x: ir.Value) -> ir.Value:
        return b.fma(b.bitcast(x, b.floats), b.bitcast(weights, b.floats), sums)

    def _level(self, b: VectorBuilder, on_top: ir.Value) -> ir.Value:
        """Return the levels of the codes in the top bits of each lane."""
        if self.format.float_dtype:
            return _widen_fp8(b, on_top)
        code = b.ashr(on_top, constant(b.ints, 32 - self.layout.code_bits))
        if self.format.codebook:
            return _look_up_floats(b, self.format.codebook, code)
        return b.sitofp(code, b.floats)


class IntegerDot(Dot):
    """Products of unsigned levels with activations that are rounded to integers.

    The sums start from `-zero` times the activations' sum, which takes the zero out of the inner loop.
    """

    def __init__(self, layout: PackedLayout, cpu: Cpu) -> None:
        super().__init__(layout, cpu)
        self.tile_rows = 8 if cpu.lanes == 16 else 4
        self.zero, top, self._unit, self._table = self.format.zero, 2**self.format.bits - 1, 1.0, []
        if codebook := self.format.codebook:  # it becomes integers, which are exact for all but NF4 and FP4
            is_whole = {unit: all(level % unit == 0 for level in codebook) for unit in (1.0, 0.5, 0.125)}
            self._unit = next(filter(is_whole.get, is_whole), max(map(abs, codebook)) / 127)
            levels = [round(level / self._unit) for level in codebook]
            self.zero, top = -min(levels), max(levels) - min(levels)
            self._table = [level + self.zero for level in levels]
        self.max_weight = max(self.zero, top - self.zero)

    @property
    def min_rows_to_decode(self) -> int | None:
        return None if self.format.bits == 8 else super().min_rows_to_decode

    @property
    def max_value(self) -> int:
        """The largest rounded activation, at which a step's sum still fits in 32 bits."""
        return int(min(2 ** (8 * self.value_bytes - 1) - 1, (2**31 - 1) // (self.step * self.max_weight)))

    def prepare(self, b: VectorBuilder, x: ir.Value, block_largest: ir.Value) -> Record:
        scale, multiple = self._choose_scale(b, b.largest_magnitude(x), block_largest)
        step_scale = b.fmul(scale, b.sitofp(multiple, F32))
        inverse = b.fdiv(F32(1), b.intrinsic("maxnum.f32", F32, step_scale, F32(1e-30)))
        rounded = b.round(b.fmul(x, b.broadcast(inverse, self.step)))
        return Record(
            b.fmul(scale, F32(self._unit)),
            b.mul(multiple, I32(2**16 + 1)),
            b.fmul(b.sitofp(_sum(b, rounded), F32), step_scale),
            self._start_of(b, rounded),
            b.trunc(rounded, ir.VectorType(ir.IntType(8 * self.value_bytes), self.step)),
        )

    def operands(self, b: VectorBuilder, codes: ir.Value) -> Iterator[ir.Value]:
        table = self._table * (b.bytes.count // 16)
        yield b.apply("look_up_bytes", b.bytes, b.bytes(table), codes) if table else codes

    def start(self, b: VectorBuilder, record: ir.Value) -> ir.Value:
        return b.read_broadcast(record, START, b.ints) if self.zero else b.ints(None)

    def add_step(
        self, b: VectorBuilder, partial: ir.Value, sums: ir.Value, record: ir.Value, scales: ir.Value | None
    ) -> ir.Value:
        factor = b.read_broadcast(record, SCALE, b.floats)
        return b.fma(b.sitofp(sums, b.floats), b.fmul(factor, scales) if scales else factor, partial)

    def _choose_scale(
        self, b: VectorBuilder, largest: ir.Value, block_largest: ir.Value
    ) -> tuple[ir.Value, ir.Value]:
        """Return a record's scale and its integer multiple."""
        return b.fdiv(largest, F32(self.max_value)), I32(1)

    def _start_of(self, b: VectorBuilder, rounded: ir.Value) -> ir.Value:
        return b.mul(_sum(b, rounded), I32(-self.zero))


class VnniDot(IntegerDot):
    """8-bit activations, with x86's dot product of bytes."""

    value_bytes = 1

    def __init__(self, layout: PackedLayout, cpu: Cpu) -> None:
        super().__init__(layout, cpu)
        if not self.format.rotated:
            self.step = min(self.step, _BYTE_STEP)

    def accumulate(self, b: VectorBuilder, sums: ir.Value, weights: ir.Value, x: ir.Value) -> ir.Value:
        return b.apply("dot_bytes", b.ints, sums, b.bitcast(weights, b.bytes), b.bitcast(x, b.bytes))


class ArmDot(VnniDot):
    """8-bit activations, with Arm's dot product. It takes signed weights, so they lose their zero first."""

    def operands(self, b: VectorBuilder, codes: ir.Value) -> Iterator[ir.Value]:
        return (b.sub(levels, constant(b.bytes, self.zero)) for levels in super().operands(b, codes))

    def accumulate(self, b: VectorBuilder, sums: ir.Value, weights: ir.Value, x: ir.Value) -> ir.Value:
        return b.apply("dot_signed_bytes", b.ints, sums, b.bitcast(weights, b.bytes), b.bitcast(x, b.bytes))

    def start(self, b: VectorBuilder, record: ir.Value) -> ir.Value:
        return b.ints(None)


class ByteDot(IntegerDot):
    """8-bit activations on AVX2, with two 16-bit sums for each output. Only small levels fit those.

    A sum may wrap around on the way. The step is short enough that its final value does not.

    A whole block is summed in integers. Each step's scale is a multiple of one for the block, and the
    instruction that joins the two sums also applies that multiple and the group's scale.
    """

    value_bytes = 1

    def __init__(self, layout: PackedLayout, cpu: Cpu) -> None:
        super().__init__(layout, cpu)
        products = (2**15 - 1) // (self.max_value * self.max_weight)  # that fit in one sum
        self.step = min(self.step, _BYTE_STEP, 2 * products // 16 * 16)
        max_scale = MAX_GRID_SCALE if self.format.grid else 128 if self.format.block_size else 1
        max_sum = self.format.block_inputs * self.max_value * self.max_weight * max_scale
        self._max_multiple = min((2**15 - 1) // max_scale, (2**31 - 1) // max_sum)

    @property
    def max_value(self) -> int:
        """IQ2's levels overflow the shortest step, which has eight products to a sum, unless this is less."""
        return max(_MIN_BYTE_RANGE, min(127, (2**15 - 1) // (8 * self.max_weight)))

    def accumulate(self, b: VectorBuilder, sums: ir.Value, weights: ir.Value, x: ir.Value) -> ir.Value:
        pairs = b.apply("multiply_add_bytes", b.shorts, b.bitcast(weights, b.bytes), b.bitcast(x, b.bytes))
        return b.add_in_order(sums, pairs)

    def start(self, b: VectorBuilder, record: ir.Value) -> ir.Value:
        return b.bitcast(super().start(b, record), b.shorts)

    def widen_scales(self, b: VectorBuilder, scales: ir.Value) -> ir.Value:
        return b.sext(b.pick(scales, [index // 2 for index in range(b.shorts.count)]), b.shorts)

    def empty_partial(self, b: VectorBuilder) -> ir.Value:
        return b.ints(None)

    def add_step(
        self, b: VectorBuilder, partial: ir.Value, sums: ir.Value, record: ir.Value, scales: ir.Value | None
    ) -> ir.Value:
        factor = b.read_broadcast(record, MULTIPLE, b.shorts)
        factor = b.mul(factor, b.bitcast(scales, b.shorts)) if scales else factor
        return b.add(partial, b.apply("multiply_add_shorts", b.ints, sums, factor))

    def add_block(
        self, b: VectorBuilder, total: ir.Value, partial: ir.Value, record: ir.Value, scales: ir.Value
    ) -> ir.Value:
        factor = b.fmul(b.read_broadcast(record, SCALE, b.floats), scales)
        return b.fma(b.sitofp(partial, b.floats), factor, total)

    def _choose_scale(
        self, b: VectorBuilder, largest: ir.Value, block_largest: ir.Value
    ) -> tuple[ir.Value, ir.Value]:
        most = F32(self._max_multiple)
        needed = b.intrinsic("ceil.f32", F32, b.fmul(b.fdiv(largest, block_largest), most))
        multiple = b.intrinsic("maxnum.f32", F32, needed, F32(1))  # 0 / 0 gives 1 too
        return b.fdiv(block_largest, b.fmul(most, F32(self.max_value))), b.fptosi(multiple, I32)

    def _start_of(self, b: VectorBuilder, rounded: ir.Value) -> ir.Value:
        halves = ([i for i in range(self.step) if i % 4 // 2 == half] for half in (0, 1))
        low, high = (IntegerDot._start_of(self, b, b.pick(rounded, inputs)) for inputs in halves)
        return b.or_(b.and_(low, I32(2**16 - 1)), b.shl(high, I32(16)))


class ShortDot(IntegerDot):
    """16-bit activations on x86, for levels that would overflow products of bytes."""

    value_bytes = 2

    def prepare(self, b: VectorBuilder, x: ir.Value, block_largest: ir.Value) -> Record:
        if self.layout.code_bits == 8:  # in the order of `operands`
            x = b.pick(x, [four + index for four in range(0, self.step, 4) for index in (0, 2, 1, 3)])
        return super().prepare(b, x, block_largest)

    def operands(self, b: VectorBuilder, codes: ir.Value) -> Iterator[ir.Value]:
        [shorts] = (b.bitcast(levels, b.shorts) for levels in super().operands(b, codes))
        if self.layout.code_bits == 8:
            yield b.and_(shorts, constant(b.shorts, 255))
            yield b.lshr(shorts, constant(b.shorts, 8))
        else:
            yield shorts

    def accumulate(self, b: VectorBuilder, sums: ir.Value, weights: ir.Value, x: ir.Value) -> ir.Value:
        return b.dot_shorts(sums, weights, x)


def fastest_dot(layout: PackedLayout, cpu: Cpu) -> Dot:
    """Return the fastest way in which a CPU can multiply by a format."""
    if layout.format.float_dtype:
        return FloatDot(layout, cpu)
    if layout.code_bits == 8:
        if cpu.instruction("dot_bytes"):
            return VnniDot(layout, cpu)
        if cpu.instruction("dot_signed_bytes"):
            return ArmDot(layout, cpu)
        if cpu.instruction("multiply_add_bytes") and (narrow := ByteDot(layout, cpu)).step:
            return narrow
    return (ShortDot if cpu.instruction("multiply_add_shorts") else FloatDot)(layout, cpu)


def _sum(b: VectorBuilder, vector: ir.Value) -> ir.Value:
    """Add up a vector by halves, which fixes the order of a sum of floats."""
    add = b.fadd if vector.type.element == F32 else b.add
    while (half := vector.type.count // 2) > 0:
        vector = add(b.pick(vector, range(half)), b.pick(vector, range(half, 2 * half)))
    return b.extract_element(vector, I32(0))


def _widen_fp8(b: VectorBuilder, on_top: ir.Value) -> ir.Value:
    """Widen E4M3 floats without passing through a subnormal float32, which is slow on some CPUs."""
    bits = b.and_(b.lshr(on_top, constant(b.ints, 4)), constant(b.ints, 0x07F00000))
    normal = b.bitcast(b.add(bits, constant(b.ints, 120 << 23)), b.floats)
    subnormal = b.fma(
        normal, constant(b.floats, 2), constant(b.floats, -(2**-6))
    )  # the smaller, if it is one
    magnitude = b.bitcast(b.select(b.fcmp_ordered("<", subnormal, normal), subnormal, normal), b.ints)
    return b.bitcast(b.or_(magnitude, b.and_(on_top, constant(b.ints, -(2**31)))), b.floats)


def _look_up_floats(b: VectorBuilder, table: tuple[float, ...], codes: ir.Value) -> ir.Value:
    """Look up 16 floats, with x86's permutes where there are any."""
    features = b.cpu.features.split(",")
    if "+avx512f" in features:
        return b.intrinsic("x86.avx512.permvar.sf.512", b.floats, b.floats(list(table)), codes)
    if "+avx2" in features:
        low, high = (
            b.intrinsic("x86.avx2.permps", b.floats, b.floats(list(table[i : i + 8])), codes) for i in (0, 8)
        )
        return b.select(b.icmp_signed(">", codes, constant(b.ints, 7)), high, low)
    levels, entries = b.floats(None), ir.VectorType(F32, 16)(list(table))
    for lane in map(I32, range(b.cpu.lanes)):
        levels = b.insert_element(levels, b.extract_element(entries, b.extract_element(codes, lane)), lane)
    return levels
