"""Writes the three functions of one format and one `Dot`. All their arguments are 64-bit integers.

prepare(x, records, steps)
multiply(records, record_stride, rows, panel, blocks, y, y_stride, columns, add)
unpack(panel, blocks, out), which writes float32 `[inputs, width]`
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

from llvmlite import binding, ir
from numba.core import cgutils

from app.kernels.cpu.jit import F32, I64
from app.kernels.cpu.quantized.decoding import DecodedPanel, Group, Pair, packed_groups
from app.kernels.cpu.quantized.dots import SCALE, START, SUM, VALUES, Dot, FloatDot
from app.kernels.cpu.quantized.simd import Cpu, VectorBuilder

FUNCTIONS = ("prepare", "multiply", "unpack")
_MIN_TILES_TO_DECODE = 3  # with fewer, writing out a decoded panel costs more than it saves
_MAX_DECODED_BYTES = 2**19


def emit(dot: Dot, cpu: Cpu) -> ir.Module:
    module = ir.Module(context=ir.Context())
    for name, count, body in zip(FUNCTIONS, (3, 9, 3), (_prepare, _multiply, _unpack), strict=True):
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * count), name)
        builder = VectorBuilder(function.append_basic_block(), cpu)
        body(builder, dot, *function.args)
        builder.ret_void()
    return module


def optimize(module: ir.Module, cpu: Cpu) -> tuple[binding.ModuleRef, binding.TargetMachine]:
    """Tidy the IR. LLVM's usual passes would unroll and reorder the sums until they spill from registers."""
    machine = binding.Target.from_triple(cpu.triple).create_target_machine(cpu.name, cpu.features, jit=True)
    parsed = binding.parse_assembly(str(module), binding.create_context())
    parsed.triple, parsed.data_layout = cpu.triple, str(machine.target_data)
    parsed.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return parsed, machine


def _prepare(b: VectorBuilder, dot: Dot, x: ir.Value, records: ir.Value, steps: ir.Value) -> None:
    with cgutils.for_range(b, steps) as step:
        values = b.read(b.advance(x, step.index, 4 * dot.step), 0, ir.VectorType(F32, dot.step))
        record = b.advance(records, step.index, dot.record_bytes)
        for offset, value in zip((SCALE, SUM, START, VALUES), dot.prepare(b, values), strict=True):
            b.write(value, record, offset)


def _multiply(b: VectorBuilder, dot: Dot, *arguments: ir.Value) -> None:
    """Multiply all rows by one panel, in the tallest tiles that fit. They prefetch the next panel."""
    records, record_stride, rows, panel, blocks, y, y_stride, columns, add = arguments
    layout, done = dot.layout, cgutils.alloca_once_value(b, I64(0))
    prefetch_at = cgutils.alloca_once_value(b, b.advance(panel, blocks, layout.block_bytes))
    tiles = b.udiv(b.add(rows, I64(dot.tile_rows - 1)), I64(dot.tile_rows))
    group_bytes = -(-layout.block_bytes // layout.groups_per_block)
    prefetch_step = b.udiv(b.add(I64(group_bytes - 1), tiles), tiles)

    def run_tiles(height: int, groups: Callable[[], AbstractContextManager[Group]], prefetched: int) -> None:
        first = b.load(done)
        count = b.udiv(b.sub(rows, first), I64(height))
        with cgutils.for_range(b, count) as tile:
            own_rows = [b.add(b.advance(first, tile.index, height), I64(row)) for row in range(height)]
            inputs = [b.add(records, b.mul(row, record_stride)) for row in own_rows]
            totals = [[cgutils.alloca_once_value(b, b.floats(None)) for _ in range(2)] for _ in inputs]
            with groups() as group:
                b.prefetch(b.load(prefetch_at), prefetched)
                b.store(b.add(b.load(prefetch_at), prefetch_step), prefetch_at)
                _add_group(b, dot, group, inputs, totals)
            for row, pair in zip(own_rows, totals, strict=True):
                whole = b.pick(b.load(pair[0]), range(layout.width), b.load(pair[1]))
                _store(b, whole, b.add(y, b.mul(row, y_stride)), columns, add)
        b.store(b.advance(first, count, height), done)

    decoded = DecodedPanel(b, dot, blocks)
    has_many_rows = b.icmp_signed(">=", rows, I64(_MIN_TILES_TO_DECODE * dot.tile_rows))
    with b.if_then(b.and_(has_many_rows, b.icmp_signed("<=", decoded.nbytes, I64(_MAX_DECODED_BYTES)))):
        decoded.fill(panel)
        run_tiles(dot.tile_rows, decoded.groups, -(-group_bytes // _MIN_TILES_TO_DECODE))
    for height in sorted({dot.tile_rows, 4, 2, 1}, reverse=True):
        run_tiles(height, partial(packed_groups, b, dot, panel, blocks), group_bytes)


def _add_group(b: VectorBuilder, dot: Dot, group: Group, inputs: list[ir.Value], totals: list[Pair]) -> None:
    """Add one group's products to the totals of a tile's rows."""
    layout, steps = dot.layout, dot.format.group_size // dot.step
    units, unit_values = dot.step // layout.unit_inputs, layout.unit_inputs * dot.value_bytes
    with cgutils.for_range(b, I64(steps)) as step:
        records = [
            b.advance(row, b.advance(step.index, group.index, steps), dot.record_bytes) for row in inputs
        ]
        sums = [[cgutils.alloca_once_value(b, dot.start(b, record)) for _ in range(2)] for record in records]
        for unit in _unrolled_if_short(b, units):
            values = [b.advance(record, unit, unit_values) for record in records]
            for index, weights in enumerate(group.operands(b.advance(unit, step.index, units))):
                for address, pair in zip(values, sums, strict=True):
                    x = b.read_broadcast(address, VALUES + 4 * index, b.ints)
                    for cell, half in zip(pair, weights, strict=True):
                        b.store(dot.accumulate(b, b.load(cell), half, x), cell)

        for record, pair, cells in zip(records, sums, totals, strict=True):
            for half, total in enumerate(cells):
                product = dot.to_floats(b, b.load(pair[half]))
                if dot.is_scaled:
                    product = b.fmul(product, b.read_broadcast(record, SCALE, b.floats))
                result = b.fma(product, group.scales[half], b.load(total))
                if group.offsets:
                    result = b.fma(b.read_broadcast(record, SUM, b.floats), group.offsets[half], result)
                b.store(result, total)


def _store(b: VectorBuilder, outputs: ir.Value, y: ir.Value, columns: ir.Value, add: ir.Value) -> None:
    """Write or add one row of a panel's outputs, of which a last panel has only `columns`."""
    adds, width = cgutils.is_true(b, add), outputs.type.count
    with b.if_else(b.icmp_signed(">=", columns, I64(width))) as (full, partial):
        with full:
            b.write(b.select(adds, b.fadd(outputs, b.read(y, 0, outputs.type)), outputs), y)
        with partial, cgutils.for_range(b, columns) as column:
            output, address = b.extract_element(outputs, column.index), b.advance(y, column.index, 4)
            b.write(b.select(adds, b.fadd(output, b.read(address, 0, F32)), output), address)


def _unpack(b: VectorBuilder, dot: Dot, panel: ir.Value, blocks: ir.Value, out: ir.Value) -> None:
    layout = dot.layout
    units, row_bytes = dot.format.group_size // layout.unit_inputs, 4 * layout.width
    with (
        packed_groups(b, FloatDot(layout, b.cpu), panel, blocks) as group,
        cgutils.for_range(b, I64(units)) as unit,
    ):
        rows = b.advance(out, b.advance(unit.index, group.index, units), layout.unit_inputs * row_bytes)
        for index, levels in enumerate(group.operands(unit.index)):
            weights = list(map(b.fma, levels, group.scales, group.offsets or [b.floats(None)] * 2))
            b.write(b.pick(weights[0], range(layout.width), weights[1]), rows, index * row_bytes)


def _unrolled_if_short(b: VectorBuilder, count: int) -> Iterator[ir.Value]:
    """Yield the indices of a loop. Unrolled, its first addition to a sum of zeros can be left out."""
    if count <= 2:
        yield from map(I64, range(count))
    else:
        with cgutils.for_range(b, I64(count)) as loop:
            yield loop.index
