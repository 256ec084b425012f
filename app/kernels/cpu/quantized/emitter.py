"""Writes the three functions of one format and one `Dot`. All their arguments are 64-bit integers.

prepare(x, records, blocks)
multiply(records, record_stride, rows, panel, blocks, y, y_stride, columns, add)
unpack(panel, blocks, out), which writes float32 `[inputs, width]`
"""

from llvmlite import binding, ir
from numba.core import cgutils

from app.kernels.cpu.jit import F32, I64
from app.kernels.cpu.quantized.dots import MULTIPLE, SCALE, START, SUM, VALUES, Dot, FloatDot
from app.kernels.cpu.quantized.grid import packed_block_type
from app.kernels.cpu.quantized.tiling import PanelProduct
from app.kernels.cpu.simd import Cpu, VectorBuilder

FUNCTIONS = ("prepare", "multiply", "unpack")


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


def _prepare(b: VectorBuilder, dot: Dot, x: ir.Value, records: ir.Value, blocks: ir.Value) -> None:
    groups, steps = dot.layout.groups_per_block, dot.format.group_size // dot.step

    def read(index: ir.Value, count: int) -> ir.Value:
        return b.read(b.advance(x, index, 4 * count), 0, ir.VectorType(F32, count))

    with cgutils.for_range(b, blocks) as block:
        largest = b.largest_magnitude(read(block.index, dot.format.block_inputs))
        for group in b.indices(groups):
            group_sum = cgutils.alloca_once_value(b, F32(0))
            for step in b.indices(steps):
                index = b.advance(step, b.advance(group, block.index, groups), steps)
                values = read(index, dot.step)
                record = dot.prepare(b, _rotate(b, values) if dot.format.rotated else values, largest)
                b.store(b.fadd(b.load(group_sum), record.sum), group_sum)
                fields = record._replace(sum=b.load(group_sum))
                for offset, value in zip((SCALE, MULTIPLE, SUM, START, VALUES), fields, strict=True):
                    b.write(value, b.advance(records, index, dot.record_bytes), offset)


def _rotate(b: VectorBuilder, group: ir.Value) -> ir.Value:
    """Apply the fast Walsh-Hadamard transform to a vector."""
    lanes = range(group.type.count)
    for bit in (1 << power for power in range(len(lanes).bit_length() - 1)):
        signs = group.type([-1.0 if lane & bit else 1.0 for lane in lanes])
        group = b.fma(group, signs, b.pick(group, [lane ^ bit for lane in lanes]))
    return group


def _multiply(b: VectorBuilder, dot: Dot, *arguments: ir.Value) -> None:
    PanelProduct(b, dot, *arguments).write()


def _unpack(b: VectorBuilder, dot: Dot, panel: ir.Value, blocks: ir.Value, out: ir.Value) -> None:
    layout, form = dot.layout, dot.format
    units, row_bytes = form.group_size // layout.unit_inputs, 4 * layout.width
    with cgutils.for_range(b, blocks) as loop, cgutils.for_range(b, I64(layout.groups_per_block)) as group:
        address = b.advance(panel, loop.index, layout.block_bytes)
        block = packed_block_type(form)(b, FloatDot(layout, b.cpu), address)
        scales = block.scales()
        if form.block_size:
            scales = list(map(b.fmul, scales, block.group_scales(group.index)))
        offsets = block.offsets(group.index) if form.shift else [b.floats(None)] * 2
        first = b.advance(group.index, loop.index, layout.groups_per_block)
        for unit in b.indices(units):
            rows = b.advance(out, b.advance(unit, first, units), layout.unit_inputs * row_bytes)
            for index, levels in enumerate(block.operands(group.index, unit)):
                weights = list(map(b.fma, levels, scales, offsets))
                b.write(b.pick(weights[0], range(layout.width), weights[1]), rows, index * row_bytes)
