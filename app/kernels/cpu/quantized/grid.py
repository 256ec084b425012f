"""The layout of a format with a `Grid`, and the code that reads it. It differs from others within a group.

A group starts with its scales, which are odd: a byte holds `scale // 2` of an output in each half of the
panel. A unit has a vector of indices for each run of inputs and each half, as one string of bits. A vector of
signs may follow, which has a bit of each byte for each of the unit's eight vectors of codes.
"""

from collections.abc import Iterator

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from app.kernels.cpu.jit import I32, I64
from app.kernels.cpu.quantized.decoding import PackedBlock, Pair
from app.kernels.cpu.quantized.layout import PackedLayout
from app.kernels.cpu.simd import I8, constant
from app.quantization.formats import QuantizedTensor, WeightFormat
from app.quantization.grids import SIGN_BIT, Grid, grid_named

# The bit that holds the signs of each four inputs, for the panel's first half. The next is the second's.
# Those of a run of eight are a nibble apart, as its codes are in the table.
_SIGN_SLOTS = (0, 4, 2, 6)


class GridLayout(PackedLayout):
    """A `PackedLayout` that stores indices into a grid instead of codes."""

    @property
    def grid(self) -> Grid:
        return grid_named(self.format.grid)

    @property
    def index_bytes(self) -> int:
        """The size of a vector of indices."""
        return self.grid.index_bits * self.lanes // 8

    @property
    def signs_offset(self) -> int:
        return 2 * self.unit_inputs // self.grid.run * self.index_bytes

    @property
    def unit_bytes(self) -> int:
        return self.signs_offset + self.grid.is_signed * 4 * self.lanes

    @property
    def group_fields_bytes(self) -> int:
        return self.lanes

    def _groups(self, rows: QuantizedTensor) -> Tensor:
        low, high = (self._by_input(rows.fields["scales"]).view(torch.uint8) >> 1).chunk(2, dim=2)
        units = [self._indices(rows.fields["indices"]).view(len(low), -1, self.signs_offset)]
        if self.grid.is_signed:
            units.append(self._signs(rows.codes))
        return torch.cat([low | high << 4, torch.cat(units, dim=2).view(*low.shape[:2], -1)], dim=2)

    def _indices(self, indices: Tensor) -> Tensor:
        bits = np.unpackbits(self._by_input(indices).view(torch.uint8).numpy(), bitorder="little")
        return torch.from_numpy(
            np.packbits(bits.reshape(-1, 16)[:, : self.grid.index_bits], bitorder="little")
        )

    def _signs(self, codes: Tensor) -> Tensor:
        """Return `[panels, units, bytes]`."""
        fours = self._by_input((codes >> SIGN_BIT).contiguous().view(torch.int32))
        vectors = fours.view(len(fours), -1, 2 * len(_SIGN_SLOTS), self.lanes)
        slots = torch.tensor([slot + half for slot in _SIGN_SLOTS for half in range(2)], dtype=torch.int32)
        return (vectors << slots[:, None]).sum(2, dtype=torch.int32).view(torch.uint8)


class GridBlock(PackedBlock):
    """A block in its `GridLayout`."""

    _layout: GridLayout

    def group_scales(self, group: ir.Value) -> Pair:
        b = self._b
        stored = b.read(self._group(group), 0, ir.VectorType(I8, b.cpu.lanes))
        doubled = b.shl(stored, constant(stored.type, 1)), b.lshr(stored, constant(stored.type, 3))
        odd = (b.or_(b.and_(each, constant(each.type, 30)), constant(each.type, 1)) for each in doubled)
        return [self._dot.widen_scales(b, each) for each in odd]

    def _codes(self, unit: ir.Value) -> Iterator[Pair]:
        b, fours = self._b, self._layout.grid.run // 4
        for run, slot in enumerate(_SIGN_SLOTS[::fours]):
            pair = [self._run(unit, 2 * run + half, slot + half) for half in range(2)]
            if fours == 1:
                yield [b.bitcast(each, b.bytes) for each in pair]
                continue
            for shift in (0, 4):
                moved = (b.bitcast(b.lshr(each, constant(b.ints, shift)), b.bytes) for each in pair)
                yield [b.and_(each, constant(b.bytes, 15)) for each in moved]

    def _run(self, unit: ir.Value, vector: int, slot: int) -> ir.Value:
        """Return the codes of a run for half of the outputs. Any second four are in the high nibbles."""
        b, layout, table = self._b, self._layout, self._table()
        codes = b.ints(None)
        # A load for each lane is faster than a gather on AMD's CPUs, and on Intel's that mitigate Downfall.
        for lane, index in enumerate(self._indices(unit, vector * layout.index_bytes)):
            codes = b.insert_element(codes, b.load(b.gep(table, [I64(0), index])), I32(lane))
        if not layout.grid.is_signed:
            return codes
        signs, shift = b.read(unit, layout.signs_offset, b.ints), slot - SIGN_BIT
        moved = (b.lshr if shift > 0 else b.shl)(signs, constant(b.ints, abs(shift)))
        nibbles = 0x01010101 if layout.grid.run == 4 else 0x11111111
        return b.or_(codes, b.and_(moved, constant(b.ints, nibbles << SIGN_BIT)))

    def _indices(self, unit: ir.Value, offset: int) -> Iterator[ir.Value]:
        b, bits = self._b, self._layout.grid.index_bits
        for lane in range(b.cpu.lanes):
            byte, shift = divmod(lane * bits, 8)
            word = b.zext(b.read(unit, offset + byte, ir.IntType(8 if bits == 8 else 16)), I64)
            yield b.and_(b.lshr(word, I64(shift)), I64(2**bits - 1))

    def _table(self) -> ir.Value:
        """Return the module's copy of the grid, with four bytes for an entry."""
        if table := self._b.module.globals.get("grid"):
            return table
        first, *second = self._layout.grid.entries.split(4, dim=1)
        words = (first | second[0] << 4 if second else first).contiguous().view(torch.int32).flatten()
        return cgutils.global_constant(self._b, "grid", ir.ArrayType(I32, len(words))(words.tolist()))


def layout_for(form: WeightFormat, lanes: int) -> PackedLayout:
    return (GridLayout if form.grid else PackedLayout)(form, lanes)


def packed_block_type(form: WeightFormat) -> type[PackedBlock]:
    return GridBlock if form.grid else PackedBlock
