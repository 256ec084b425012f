"""Writes the code that reads a block of a panel: from its packed layout, or from a copy that is decoded."""

from collections.abc import Iterator
from typing import Protocol

import torch
from llvmlite import ir
from numba.core import cgutils

from app.kernels.cpu.jit import F32, I64
from app.kernels.cpu.quantized.dots import Dot
from app.kernels.cpu.quantized.layout import UNIT_VECTORS, PackedLayout
from app.kernels.cpu.simd import I8, I16, VectorBuilder, constant

Pair = list[ir.Value]  # a vector for each half of a panel
_ELEMENTS = {torch.int8: I8, torch.bfloat16: I16, torch.float16: ir.HalfType(), torch.float32: F32}


class Block(Protocol):
    """The weights of a panel that share a float scale. Groups count from its start, and units from theirs."""

    def __init__(self, b: VectorBuilder, dot: Dot, address: ir.Value) -> None: ...

    @staticmethod
    def nbytes(dot: Dot) -> int: ...

    def scales(self) -> Pair: ...

    def group_scales(self, group: ir.Value) -> Pair:
        """Return a group's multiples of the block's scales, if the format has a `block_size`."""

    def offsets(self, group: ir.Value) -> Pair: ...

    def operands(self, group: ir.Value, unit: ir.Value) -> Iterator[Pair]:
        """Yield a unit's weights, in the order of a record's values."""


class PackedBlock:
    """A block in its `PackedLayout`."""

    def __init__(self, b: VectorBuilder, dot: Dot, address: ir.Value) -> None:
        self._b, self._dot, self._address = b, dot, address
        self._layout, self._format = dot.layout, dot.format

    @staticmethod
    def nbytes(dot: Dot) -> int:
        return dot.layout.block_bytes

    def scales(self) -> Pair:
        if self._format.block_size:
            return self._block_field("block_scales")
        return [_to_floats(self._b, each) for each in self._group_field(I64(0), "scales")]

    def group_scales(self, group: ir.Value) -> Pair:
        return [self._dot.widen_scales(self._b, each) for each in self._group_field(group, "scales")]

    def offsets(self, group: ir.Value) -> Pair:
        b, shift = self._b, str(self._format.shift)
        values = [_to_floats(b, each) for each in self._group_field(group, shift)]
        if shift == "zero_points":
            return [b.fneg(each) for each in map(b.fmul, values, self.scales())]
        if self._format.block_size:
            return list(map(b.fmul, values, self._block_field("block_offsets")))
        return values

    def operands(self, group: ir.Value, unit: ir.Value) -> Iterator[Pair]:
        b, layout = self._b, self._layout
        first = b.add(self._group(group), I64(layout.group_fields_bytes))
        for pair in self._codes(b.advance(first, unit, layout.unit_bytes)):
            yield from map(list, zip(*(self._dot.operands(b, codes) for codes in pair), strict=True))

    def _codes(self, unit: ir.Value) -> Iterator[Pair]:
        """Yield the vectors of codes of the unit at an address."""
        for index in range(0, UNIT_VECTORS, 2):
            yield [_read_codes(self._b, self._layout, unit, index + half) for half in range(2)]

    def _group(self, group: ir.Value) -> ir.Value:
        first = self._b.add(self._address, I64(self._layout.fields_bytes(self._format.block_fields)))
        return self._b.advance(first, group, self._layout.group_bytes)

    def _block_field(self, name: str) -> Pair:
        stored = _read_field(self._b, self._address, self._format.block_fields, name)
        return [_to_floats(self._b, each) for each in stored]

    def _group_field(self, group: ir.Value, name: str) -> Pair:
        return _read_field(self._b, self._group(group), self._format.group_fields, name)


class DecodedBlock:
    """A block as a series of whole pairs of vectors, so that many tiles need not each decode it.

    Its scales come first. Each group then has its scales and offsets, if the format does, and its operands.
    """

    def __init__(self, b: VectorBuilder, dot: Dot, address: ir.Value) -> None:
        self._b, self._dot, self._address = b, dot, address
        self._pair_bytes = 2 * b.bytes.count

    @staticmethod
    def nbytes(dot: Dot) -> int:
        return (1 + dot.layout.groups_per_block * _group_pairs(dot)) * 4 * dot.layout.width

    def fill(self, packed: PackedBlock) -> None:
        b, form, layout = self._b, self._dot.format, self._dot.layout
        self._write(self._address, [packed.scales()])
        with cgutils.for_range(b, I64(layout.groups_per_block)) as group:
            fields = [packed.group_scales(group.index)] if form.block_size else []
            fields += [packed.offsets(group.index)] if form.shift else []
            self._write(self._group(group.index), fields)
            for unit in b.indices(form.group_size // layout.unit_inputs):
                self._write(self.unit_address(group.index, unit), list(packed.operands(group.index, unit)))

    def scales(self) -> Pair:
        return self._read(self._address, 0, self._b.floats)

    def group_scales(self, group: ir.Value) -> Pair:
        return self._read(self._group(group), 0, self._b.floats)

    def offsets(self, group: ir.Value) -> Pair:
        return self._read(self._group(group), _field_pairs(self._dot) - 1, self._b.floats)

    def operands(self, group: ir.Value, unit: ir.Value) -> Iterator[Pair]:
        address = self.unit_address(group, unit)
        return (self._read(address, index, self._b.ints) for index in range(_unit_pairs(self._dot)))

    def unit_address(self, group: ir.Value, unit: ir.Value) -> ir.Value:
        first = self._b.add(self._group(group), I64(_field_pairs(self._dot) * self._pair_bytes))
        return self._b.advance(first, unit, _unit_pairs(self._dot) * self._pair_bytes)

    def _group(self, group: ir.Value) -> ir.Value:
        first = self._b.add(self._address, I64(self._pair_bytes))
        return self._b.advance(first, group, _group_pairs(self._dot) * self._pair_bytes)

    def _write(self, address: ir.Value, pairs: list[Pair]) -> None:
        for index, vector in enumerate(vector for pair in pairs for vector in pair):
            self._b.write(vector, address, index * self._b.bytes.count)

    def _read(self, address: ir.Value, pair: int, kind: ir.Type) -> Pair:
        return [self._b.read(address, (2 * pair + half) * self._b.bytes.count, kind) for half in range(2)]


def _field_pairs(dot: Dot) -> int:
    return bool(dot.format.block_size) + bool(dot.format.shift)


def _unit_pairs(dot: Dot) -> int:
    return dot.layout.unit_inputs * dot.value_bytes // 4


def _group_pairs(dot: Dot) -> int:
    return _field_pairs(dot) + dot.format.group_size // dot.layout.unit_inputs * _unit_pairs(dot)


def _read_field(b: VectorBuilder, address: ir.Value, fields: dict[str, torch.dtype], name: str) -> Pair:
    """Load one field's value for every output, as it is stored."""
    earlier = list(fields.values())[: list(fields).index(name)]
    offset, dtype = 2 * sum(each.itemsize for each in earlier), fields[name]
    kind = ir.VectorType(_ELEMENTS[dtype], b.cpu.lanes)
    return [b.read(address, (offset + half * dtype.itemsize) * b.cpu.lanes, kind) for half in range(2)]


def _to_floats(b: VectorBuilder, values: ir.Value) -> ir.Value:
    if values.type.element == I16:  # bfloat16
        return b.bitcast(b.shl(b.zext(values, b.ints), constant(b.ints, 16)), b.floats)
    return b.sitofp(values, b.floats) if values.type.element == I8 else b.fpext(values, b.floats)


def _read_codes(b: VectorBuilder, layout: PackedLayout, unit: ir.Value, index: int) -> ir.Value:
    """Put one of a unit's vectors of codes together from its planes."""
    kind = b.bytes if layout.code_bits == 8 else b.shorts
    codes, low_bit = kind(None), 0
    for bits in layout.planes:
        vector, slot = divmod(index, layout.code_bits // bits)
        vector += low_bit * UNIT_VECTORS // layout.code_bits  # those of the lower planes come first
        stored, shift = b.read(unit, vector * b.bytes.count, b.shorts), slot * bits - low_bit
        moved = (b.lshr if shift > 0 else b.shl)(stored, constant(b.shorts, abs(shift)))
        codes = b.or_(codes, b.and_(b.bitcast(moved, kind), constant(kind, (2**bits - 1) << low_bit)))
        low_bit += bits
    return codes
