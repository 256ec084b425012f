"""Writes the loops that read a panel's weights: from its packed layout, or from a copy that is decoded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils

from app.kernels.cpu.jit import F32, I64
from app.kernels.cpu.quantized.dots import Dot
from app.kernels.cpu.quantized.layout import UNIT_VECTORS, PackedLayout
from app.kernels.cpu.quantized.simd import I8, I16, VectorBuilder, constant

Pair = list[ir.Value]  # a vector for each half of a panel


class Group(NamedTuple):
    """A group of a panel, as the loop over it sees it."""

    index: ir.Value  # within the panel
    scales: Pair
    offsets: Pair | None
    operands: Callable[[ir.Value], Iterator[Pair]]  # yields one unit's, in the order of a record's values


@contextmanager
def packed_groups(b: VectorBuilder, dot: Dot, panel: ir.Value, blocks: ir.Value) -> Iterator[Group]:
    """Loop over a panel's groups."""
    layout, form = dot.layout, dot.format
    with cgutils.for_range(b, blocks) as block:
        start = b.advance(panel, block.index, layout.block_bytes)
        units = _read_fields(b, start, form.block_fields)
        first = b.add(start, I64(layout.fields_bytes(form.block_fields)))
        with cgutils.for_range(b, I64(layout.groups_per_block)) as group:
            address = b.advance(first, group.index, layout.group_bytes)
            fields = _read_fields(b, address, form.group_fields)
            for name in fields if units else ():
                fields[name] = list(map(b.fmul, fields[name], units[f"block_{name}"]))
            if zero_points := fields.get("zero_points"):
                fields["offsets"] = [b.fneg(each) for each in map(b.fmul, zero_points, fields["scales"])]
            index = b.advance(group.index, block.index, layout.groups_per_block)
            codes = b.add(address, I64(layout.fields_bytes(form.group_fields)))
            yield Group(index, fields["scales"], fields.get("offsets"), partial(_operands, b, dot, codes))


class DecodedPanel:
    """A panel's scales, offsets and operands on the stack, so that many tiles need not each decode them."""

    def __init__(self, b: VectorBuilder, dot: Dot, blocks: ir.Value) -> None:
        self._b, self._dot, self._blocks = b, dot, blocks
        self._groups = b.mul(blocks, I64(dot.layout.groups_per_block))
        self._pair_bytes = 2 * b.bytes.count
        self._unit_pairs = dot.layout.unit_inputs * dot.value_bytes // 4
        self._field_pairs = 2 if dot.format.shift else 1
        self._units = dot.format.group_size // dot.layout.unit_inputs
        self._group_bytes = (self._field_pairs + self._units * self._unit_pairs) * self._pair_bytes
        self.nbytes = b.mul(self._groups, I64(self._group_bytes))

    def fill(self, panel: ir.Value) -> None:
        b, memory = self._b, self._b.alloca(I8, self.nbytes)
        memory.align, self._address = 64, b.ptrtoint(memory, I64)
        with packed_groups(b, self._dot, panel, self._blocks) as group:
            start = b.advance(self._address, group.index, self._group_bytes)
            self._write(start, [group.scales, group.offsets or []])
            with cgutils.for_range(b, I64(self._units)) as unit:
                pairs = list(group.operands(unit.index))
                self._write(self._unit_address(start, unit.index), pairs)
        self._operand_type = pairs[0][0].type

    @contextmanager
    def groups(self) -> Iterator[Group]:
        b = self._b
        with cgutils.for_range(b, self._groups) as group:
            start = b.advance(self._address, group.index, self._group_bytes)
            scales, *offsets = self._read(start, self._field_pairs, b.floats)

            def operands(unit: ir.Value) -> Iterator[Pair]:
                return self._read(self._unit_address(start, unit), self._unit_pairs, self._operand_type)

            yield Group(group.index, scales, offsets[0] if offsets else None, operands)

    def _unit_address(self, group: ir.Value, unit: ir.Value) -> ir.Value:
        first = self._b.add(group, I64(self._field_pairs * self._pair_bytes))
        return self._b.advance(first, unit, self._unit_pairs * self._pair_bytes)

    def _write(self, address: ir.Value, pairs: list[Pair]) -> None:
        for index, vector in enumerate(vector for pair in pairs for vector in pair):
            self._b.write(vector, address, index * self._b.bytes.count)

    def _read(self, address: ir.Value, count: int, kind: ir.Type) -> Iterator[Pair]:
        for offset in range(0, count * self._pair_bytes, self._pair_bytes):
            yield [self._b.read(address, offset + half * self._b.bytes.count, kind) for half in range(2)]


def _read_fields(b: VectorBuilder, address: ir.Value, fields: dict[str, torch.dtype]) -> dict[str, Pair]:
    """Load each field's value for every output, in float32."""

    def read(offset: int, dtype: torch.dtype) -> ir.Value:
        element = {torch.int8: I8, torch.bfloat16: I16, torch.float16: ir.HalfType(), torch.float32: F32}[
            dtype
        ]
        values = b.read(address, offset, ir.VectorType(element, b.cpu.lanes))
        if dtype == torch.bfloat16:
            return b.bitcast(b.shl(b.zext(values, b.ints), constant(b.ints, 16)), b.floats)
        return b.sitofp(values, b.floats) if dtype == torch.int8 else b.fpext(values, b.floats)

    pairs, offset = {}, 0
    for name, dtype in fields.items():
        size = b.cpu.lanes * dtype.itemsize
        pairs[name], offset = [read(offset, dtype), read(offset + size, dtype)], offset + 2 * size
    return pairs


def _operands(b: VectorBuilder, dot: Dot, codes: ir.Value, unit: ir.Value) -> Iterator[Pair]:
    address = b.advance(codes, unit, dot.layout.unit_bytes)
    for index in range(0, UNIT_VECTORS, 2):
        halves = (dot.operands(b, _read_codes(b, dot.layout, address, index + half)) for half in range(2))
        yield from map(list, zip(*halves, strict=True))


def _read_codes(b: VectorBuilder, layout: PackedLayout, unit: ir.Value, index: int) -> ir.Value:
    """Put one of a unit's vectors of codes together from its planes."""
    codes, low_bit = b.bytes(None), 0  # each plane has as many stored vectors as it has bits
    for bits in layout.planes:
        vector, slot = divmod(index, 8 // bits)
        stored, shift = b.read(unit, (low_bit + vector) * b.bytes.count, b.shorts), slot * bits - low_bit
        moved = (b.lshr if shift > 0 else b.shl)(stored, constant(b.shorts, abs(shift)))
        codes = b.or_(codes, b.and_(b.bitcast(moved, b.bytes), constant(b.bytes, (2**bits - 1) << low_bit)))
        low_bit += bits
    return codes
