"""The ways to multiply codes by activations: in floats, or with a CPU's integer or bfloat16 products.

A row of activations is first prepared as a record for each step of some inputs. A record's scale comes from
its own values alone, so a row's result does not depend on the rest of the batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir

from app.kernels.cpu.jit import F32, I32
from app.kernels.cpu.quantized.layout import PackedLayout
from app.kernels.cpu.quantized.simd import BF16, I16, Cpu, VectorBuilder, constant

# A record holds its values' scale, their sum, what the step's sums start from, and then the values.
SCALE, SUM, START, VALUES = 0, 4, 8, 12
_BYTE_STEP = 32  # 8-bit activations need a scale for this few inputs to stay accurate
_ROUNDER = 1.5 * 2**23  # adding this to a float leaves the nearest integer in its low bits


class Record(NamedTuple):
    """One step of a prepared row."""

    scale: ir.Value
    sum: ir.Value
    start: ir.Value
    values: ir.Value


class Dot(ABC):
    """One way to compute a step's sums of `(level - zero) * activation`, for a panel's outputs."""

    value_bytes: int  # of a prepared activation
    is_scaled = False  # whether a record's scale is needed

    def __init__(self, layout: PackedLayout, cpu: Cpu) -> None:
        self.layout, self.format = layout, layout.format
        self.step = self.format.group_size
        self.tile_rows = 8 if cpu.lanes == 16 else 6  # as many as leave registers for the weights

    @property
    def record_bytes(self) -> int:
        return VALUES + self.step * self.value_bytes

    @abstractmethod
    def prepare(self, b: VectorBuilder, x: ir.Value) -> Record:
        """Turn a vector of `step` floats into a record."""

    @abstractmethod
    def operands(self, b: VectorBuilder, codes: ir.Value) -> Iterator[ir.Value]:
        """Yield the weights in a vector of codes, as one vector for each four bytes of a record's values."""

    @abstractmethod
    def accumulate(self, b: VectorBuilder, sums: ir.Value, weights: ir.Value, x: ir.Value) -> ir.Value:
        """Add the products of an operand and four bytes of values, which the integers `x` repeat."""

    def start(self, b: VectorBuilder, record: ir.Value) -> ir.Value:
        return b.floats(None)

    def to_floats(self, b: VectorBuilder, sums: ir.Value) -> ir.Value:
        return sums


class FloatDot(Dot):
    """Float32 products, on any CPU. Nothing is rounded."""

    value_bytes = 4

    def prepare(self, b: VectorBuilder, x: ir.Value) -> Record:
        return Record(F32(1), _sum(b, x), I32(0), x)

    def operands(self, b: VectorBuilder, codes: ir.Value) -> Iterator[ir.Value]:
        lanes = b.bitcast(b.sub(codes, constant(b.bytes, self.format.zero)), b.ints)
        bits = 32 // self.layout.lane_inputs
        for index in range(self.layout.lane_inputs):
            on_top = b.shl(lanes, constant(b.ints, 32 - bits * (index + 1)))
            yield self._level(b, on_top)

    def accumulate(self, b: VectorBuilder, sums: ir.Value, weights: ir.Value, x: ir.Value) -> ir.Value:
        return b.fma(b.bitcast(x, b.floats), weights, sums)

    def _level(self, b: VectorBuilder, on_top: ir.Value) -> ir.Value:
        """Return the levels of the codes in the top bits of each lane."""
        if self.format.float_dtype == "bfloat16":
            return b.bitcast(b.and_(on_top, constant(b.ints, -(2**16))), b.floats)
        if self.format.float_dtype:
            return _widen_fp8(b, on_top)
        code = b.ashr(on_top, constant(b.ints, 24))
        return (
            _look_up_floats(b, self.format.codebook, code)
            if self.format.codebook
            else b.sitofp(code, b.floats)
        )


class BFloat16Dot(Dot):
    """Products of bfloat16 weights with activations that are rounded to bfloat16."""

    value_bytes = 2

    def prepare(self, b: VectorBuilder, x: ir.Value) -> Record:
        ints = ir.VectorType(I32, self.step)
        is_nan = b.fcmp_unordered("uno", x, x)
        rounded = b.select(is_nan, constant(ints, -1), b.add(b.bitcast(x, ints), constant(ints, 2**15)))
        halves = b.trunc(b.lshr(rounded, constant(ints, 16)), ir.VectorType(I16, self.step))
        return Record(F32(1), F32(0), I32(0), halves)

    def operands(self, b: VectorBuilder, codes: ir.Value) -> Iterator[ir.Value]:
        yield codes

    def accumulate(self, b: VectorBuilder, sums: ir.Value, weights: ir.Value, x: ir.Value) -> ir.Value:
        pairs = ir.VectorType(BF16, b.shorts.count)
        return b.apply("dot_bfloat16", b.floats, sums, b.bitcast(weights, pairs), b.bitcast(x, pairs))


class IntegerDot(Dot):
    """Products of unsigned levels with activations that are rounded to integers.

    The sums start from `-zero` times the activations' sum, which takes the zero out of the inner loop.
    """

    is_scaled = True

    def __init__(self, layout: PackedLayout, cpu: Cpu) -> None:
        super().__init__(layout, cpu)
        self.tile_rows = 8 if cpu.lanes == 16 else 4
        self.zero, self.top, self._unit, self._table = self.format.zero, 2**self.format.bits - 1, 1.0, []
        if codebook := self.format.codebook:  # it becomes integers, which are exact for all but NF4 and FP4
            is_whole = {unit: all(level % unit == 0 for level in codebook) for unit in (1.0, 0.5)}
            self._unit = next(filter(is_whole.get, is_whole), max(map(abs, codebook)) / 127)
            levels = [round(level / self._unit) for level in codebook]
            self.zero, self.top = -min(levels), max(levels) - min(levels)
            self._table = [level + self.zero for level in levels]

    def prepare(self, b: VectorBuilder, x: ir.Value) -> Record:
        ints, limit = ir.VectorType(I32, self.step), F32(2 ** (8 * self.value_bytes - 1) - 1)
        magnitudes = b.and_(b.bitcast(x, ints), constant(ints, 2**31 - 1))  # as integers, NaN is the largest
        largest = b.bitcast(b.intrinsic(f"vector.reduce.umax.v{self.step}i32", I32, magnitudes), F32)
        inverse = b.fdiv(limit, b.intrinsic("maxnum.f32", F32, largest, F32(1e-30)))
        rounder = constant(x.type, _ROUNDER)
        rounded = b.sub(
            *(b.bitcast(v, ints) for v in (b.fma(x, b.broadcast(inverse, self.step), rounder), rounder))
        )
        scale = b.fdiv(largest, limit)
        total = b.fmul(b.sitofp(_sum(b, rounded), F32), scale)
        values = b.trunc(rounded, ir.VectorType(ir.IntType(8 * self.value_bytes), self.step))
        return Record(b.fmul(scale, F32(self._unit)), total, self._start_of(b, rounded), values)

    def operands(self, b: VectorBuilder, codes: ir.Value) -> Iterator[ir.Value]:
        table = self._table * (b.bytes.count // 16)
        yield b.apply("look_up_bytes", b.bytes, b.bytes(table), codes) if table else codes

    def start(self, b: VectorBuilder, record: ir.Value) -> ir.Value:
        return b.read_broadcast(record, START, b.ints) if self.zero else b.ints(None)

    def to_floats(self, b: VectorBuilder, sums: ir.Value) -> ir.Value:
        return b.sitofp(sums, b.floats)

    def _start_of(self, b: VectorBuilder, rounded: ir.Value) -> ir.Value:
        return b.mul(_sum(b, rounded), I32(-self.zero))


class VnniDot(IntegerDot):
    """8-bit activations, with x86's dot product of bytes."""

    value_bytes = 1

    def __init__(self, layout: PackedLayout, cpu: Cpu) -> None:
        super().__init__(layout, cpu)
        self.step = min(self.step, _BYTE_STEP)

    def accumulate(self, b: VectorBuilder, sums: ir.Value, weights: ir.Value, x: ir.Value) -> ir.Value:
        return b.apply("dot_bytes", b.ints, sums, weights, b.bitcast(x, b.bytes))


class ArmDot(VnniDot):
    """8-bit activations, with Arm's dot product. It takes signed weights, so they lose their zero first."""

    def operands(self, b: VectorBuilder, codes: ir.Value) -> Iterator[ir.Value]:
        return (b.sub(levels, constant(b.bytes, self.zero)) for levels in super().operands(b, codes))

    def accumulate(self, b: VectorBuilder, sums: ir.Value, weights: ir.Value, x: ir.Value) -> ir.Value:
        return b.apply("dot_signed_bytes", b.ints, sums, weights, b.bitcast(x, b.bytes))

    def start(self, b: VectorBuilder, record: ir.Value) -> ir.Value:
        return b.ints(None)


class ByteDot(IntegerDot):
    """8-bit activations on AVX2, with two 16-bit sums for each output. Only small levels fit those.

    A sum may wrap around on the way. The step is short enough that its final value does not.
    """

    value_bytes = 1

    def __init__(self, layout: PackedLayout, cpu: Cpu) -> None:
        super().__init__(layout, cpu)
        products = (2**15 - 1) // (127 * max(self.zero, self.top - self.zero))  # that fit in one sum
        self.step = min(self.step, _BYTE_STEP, 2 * products // 16 * 16)

    def accumulate(self, b: VectorBuilder, sums: ir.Value, weights: ir.Value, x: ir.Value) -> ir.Value:
        return b.add_in_order(sums, b.apply("multiply_add_bytes", b.shorts, weights, b.bitcast(x, b.bytes)))

    def start(self, b: VectorBuilder, record: ir.Value) -> ir.Value:
        return b.bitcast(super().start(b, record), b.shorts)

    def to_floats(self, b: VectorBuilder, sums: ir.Value) -> ir.Value:
        return super().to_floats(b, b.apply("multiply_add_shorts", b.ints, sums, constant(b.shorts, 1)))

    def _start_of(self, b: VectorBuilder, rounded: ir.Value) -> ir.Value:
        halves = ([i for i in range(self.step) if i % 4 // 2 == half] for half in (0, 1))
        low, high = (IntegerDot._start_of(self, b, b.pick(rounded, inputs)) for inputs in halves)
        return b.or_(b.and_(low, I32(2**16 - 1)), b.shl(high, I32(16)))


class ShortDot(IntegerDot):
    """16-bit activations on AVX2, for levels that would overflow a `ByteDot`."""

    value_bytes = 2

    def prepare(self, b: VectorBuilder, x: ir.Value) -> Record:
        even_then_odd = [four + index for four in range(0, self.step, 4) for index in (0, 2, 1, 3)]
        return super().prepare(b, b.pick(x, even_then_odd))

    def operands(self, b: VectorBuilder, codes: ir.Value) -> Iterator[ir.Value]:
        [pairs] = (b.bitcast(levels, b.shorts) for levels in super().operands(b, codes))
        yield b.and_(pairs, constant(b.shorts, 255))
        yield b.lshr(pairs, constant(b.shorts, 8))

    def accumulate(self, b: VectorBuilder, sums: ir.Value, weights: ir.Value, x: ir.Value) -> ir.Value:
        return b.add_in_order(sums, b.apply("multiply_add_shorts", b.ints, weights, b.bitcast(x, b.shorts)))


def fastest_dot(layout: PackedLayout, cpu: Cpu) -> Dot:
    """Return the fastest way in which a CPU can multiply by a format."""
    if float_dtype := layout.format.float_dtype:
        has_dot = float_dtype == "bfloat16" and cpu.instruction("dot_bfloat16")
        return (BFloat16Dot if has_dot else FloatDot)(layout, cpu)
    if cpu.instruction("dot_bytes"):
        return VnniDot(layout, cpu)
    if cpu.instruction("dot_signed_bytes"):
        return ArmDot(layout, cpu)
    if cpu.instruction("multiply_add_bytes"):
        return narrow if (narrow := ByteDot(layout, cpu)).step else ShortDot(layout, cpu)
    return FloatDot(layout, cpu)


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
