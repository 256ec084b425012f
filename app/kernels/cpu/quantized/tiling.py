"""Writes the product of some rows of records with one panel, a tile of rows at a time."""

from llvmlite import ir
from numba.core import cgutils

from app.kernels.cpu.jit import F32, I64
from app.kernels.cpu.quantized.amx import AMX_ROWS, AmxDot, TileSums, configured_tiles
from app.kernels.cpu.quantized.decoding import Block, DecodedBlock, Pair
from app.kernels.cpu.quantized.dots import SUM, VALUES, Dot
from app.kernels.cpu.quantized.grid import packed_block_type
from app.kernels.cpu.simd import VectorBuilder

_MAX_DECODED_BYTES = 2**19
_NEAR_PREFETCH_BYTES = 2560


class PanelProduct:
    """The body of `multiply`. Each row's floats are added in one order, whichever tile it falls in."""

    def __init__(self, b: VectorBuilder, dot: Dot, *arguments: ir.Value) -> None:
        self._b, self._dot, self._layout = b, dot, dot.layout
        self._records, self._record_stride, self._rows, self._panel, self._blocks = arguments[:5]
        self._y, self._y_stride, self._columns, self._add = arguments[5:]
        self._packed = packed_block_type(dot.format)
        self._steps = dot.format.group_size // dot.step  # in a group
        self._group_bytes = -(-dot.layout.block_bytes // dot.layout.groups_per_block)
        self._done = cgutils.alloca_once_value(b, I64(0))  # rows
        self._prefetch_at = cgutils.alloca_once_value(b, self._first_prefetch())

    def _first_prefetch(self) -> ir.Value:
        """Return where prefetching begins, which is the next panel unless one small tile reads this one.

        Such a tile reads memory up to 14% faster with AVX2 if it prefetches just ahead of itself. That does
        not hold for codes of over eight bits, and has not been measured with AVX-512.
        """
        b, layout = self._b, self._layout
        next_panel = b.advance(self._panel, self._blocks, layout.block_bytes)
        if layout.lanes != 8 or layout.format.bits > 8:
            return next_panel
        is_small = b.icmp_signed("<=", self._rows, I64(2))
        return b.select(is_small, b.add(self._panel, I64(_NEAR_PREFETCH_BYTES)), next_panel)

    def write(self) -> None:
        """Multiply all rows, in the tallest tiles that fit."""
        if self._dot.min_rows_to_decode:
            self._decoded_tiles(self._dot.min_rows_to_decode)
        for height in sorted({self._dot.tile_rows, 4, 2, 1}, reverse=True):
            self._tiles(height, self._packed, self._panel, height)

    def _decoded_tiles(self, min_rows: int) -> None:
        b, dot = self._b, self._dot
        nbytes = b.mul(self._blocks, I64(DecodedBlock.nbytes(dot)))
        fits = b.icmp_signed("<=", nbytes, I64(_MAX_DECODED_BYTES))
        with b.if_then(b.and_(fits, b.icmp_signed(">=", self._rows, I64(min_rows)))):
            decoded = b.reserve(nbytes)
            with cgutils.for_range(b, self._blocks) as loop:
                packed = self._packed(b, dot, b.advance(self._panel, loop.index, self._layout.block_bytes))
                DecodedBlock(b, dot, b.advance(decoded, loop.index, DecodedBlock.nbytes(dot))).fill(packed)
            if isinstance(dot, AmxDot):
                with configured_tiles(b, dot):
                    self._tiles(AMX_ROWS, DecodedBlock, decoded, min_rows)
            else:
                self._tiles(dot.tile_rows, DecodedBlock, decoded, min_rows)

    def _tiles(self, height: int, kind: type[Block], weights: ir.Value, min_rows: int) -> None:
        """Multiply as many more rows as fill tiles of one height. There are at least `min_rows` in all."""
        b, dot, first = self._b, self._dot, self._b.load(self._done)
        count = b.udiv(b.sub(self._rows, first), I64(height))
        block_records = dot.format.block_inputs // dot.step * dot.record_bytes
        with cgutils.for_range(b, count) as tile:
            # Each tile prefetches its rows' share of a panel's bytes.
            share = b.udiv(b.add(I64(self._group_bytes * height - 1), self._rows), self._rows)
            prefetch = share, -(-self._group_bytes * height // min_rows)
            rows = [b.add(b.advance(first, tile.index, height), I64(row)) for row in range(height)]
            inputs = [b.add(self._records, b.mul(row, self._record_stride)) for row in rows]
            totals, amx = self._cells(height, b.floats(None)), None
            if isinstance(dot, AmxDot) and kind is DecodedBlock:
                amx = TileSums(b, dot, weights, self._blocks, inputs[0], self._record_stride)
            with cgutils.for_range(b, self._blocks) as loop:
                block = kind(b, dot, b.advance(weights, loop.index, kind.nbytes(dot)))
                records = [b.advance(row, loop.index, block_records) for row in inputs]
                self._add_products(block, records, totals, prefetch, amx)
                if dot.format.shift:
                    self._add_offsets(block, records, totals)
            for row, pair in zip(rows, totals, strict=True):
                self._store(b.pick(b.load(pair[0]), range(self._layout.width), b.load(pair[1])), row)
        b.store(b.advance(first, count, height), self._done)

    def _add_products(
        self,
        block: Block,
        inputs: list[ir.Value],
        totals: list[Pair],
        prefetch: tuple[ir.Value, int],
        amx: TileSums | None,
    ) -> None:
        """Add one block's products to the totals of a tile's rows, whose records for it are at `inputs`."""
        b, dot = self._b, self._dot
        partials = self._cells(len(inputs), dot.empty_partial(b))
        for group in b.indices(self._layout.groups_per_block):
            self._prefetch(*prefetch)
            for step in b.indices(self._steps):
                records = [
                    b.advance(row, b.advance(step, group, self._steps), dot.record_bytes) for row in inputs
                ]
                sums = amx.next(records) if amx else self._step_sums(block, group, step, records)
                scales = block.group_scales(group) if dot.format.block_size else [None, None]
                for record, pair, cells in zip(records, sums, partials, strict=True):
                    for half, cell in enumerate(cells):
                        b.store(dot.add_step(b, b.load(cell), pair[half], record, scales[half]), cell)

        block_scales = block.scales()
        for record, pair, cells in zip(inputs, partials, totals, strict=True):
            for half, cell in enumerate(cells):
                b.store(dot.add_block(b, b.load(cell), b.load(pair[half]), record, block_scales[half]), cell)

    def _step_sums(
        self, block: Block, group: ir.Value, step: ir.Value, records: list[ir.Value]
    ) -> list[Pair]:
        """Return the products of one step of a group with each row's record."""
        b, dot = self._b, self._dot
        units = dot.step // self._layout.unit_inputs
        sums = [[cgutils.alloca_once_value(b, dot.start(b, record)) for _ in range(2)] for record in records]
        for unit in b.indices(units, unrolled=2):
            values = [
                b.advance(record, unit, self._layout.unit_inputs * dot.value_bytes) for record in records
            ]
            for index, weights in enumerate(block.operands(group, b.advance(unit, step, units))):
                for address, pair in zip(values, sums, strict=True):
                    x = b.read_broadcast(address, VALUES + 4 * index, b.ints)
                    for cell, half in zip(pair, weights, strict=True):
                        b.store(dot.accumulate(b, b.load(cell), half, x), cell)
        return [list(map(b.load, pair)) for pair in sums]

    def _add_offsets(self, block: Block, inputs: list[ir.Value], totals: list[Pair]) -> None:
        """Add each group's offsets times its activations' sum. In the products' loop this is slower."""
        b = self._b
        for group in b.indices(self._layout.groups_per_block):
            offsets, last_step = block.offsets(group), b.advance(I64(self._steps - 1), group, self._steps)
            for row, cells in zip(inputs, totals, strict=True):
                x = b.read_broadcast(b.advance(row, last_step, self._dot.record_bytes), SUM, b.floats)
                for cell, half in zip(cells, offsets, strict=True):
                    b.store(b.fma(x, half, b.load(cell)), cell)

    def _prefetch(self, nbytes: ir.Value, max_bytes: int) -> None:
        address = self._b.load(self._prefetch_at)
        self._b.prefetch(address, max_bytes)
        self._b.store(self._b.add(address, nbytes), self._prefetch_at)

    def _store(self, outputs: ir.Value, row: ir.Value) -> None:
        """Write or add one row of the panel's outputs, of which a last panel has fewer."""
        b = self._b
        y, adds = b.add(self._y, b.mul(row, self._y_stride)), cgutils.is_true(b, self._add)
        with b.if_else(b.icmp_signed(">=", self._columns, I64(self._layout.width))) as (full, partial):
            with full:
                b.write(b.select(adds, b.fadd(outputs, b.read(y, 0, outputs.type)), outputs), y)
            with partial, cgutils.for_range(b, self._columns) as column:
                output, address = b.extract_element(outputs, column.index), b.advance(y, column.index, 4)
                b.write(b.select(adds, b.fadd(output, b.read(address, 0, F32)), output), address)

    def _cells(self, rows: int, value: ir.Value) -> list[Pair]:
        return [[cgutils.alloca_once_value(self._b, value) for _ in range(2)] for _ in range(rows)]
