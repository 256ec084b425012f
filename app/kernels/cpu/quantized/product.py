"""A packed quantised weight, and the Numba kernels that run its compiled functions on the thread pool."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from llvmlite import binding
from numpy.typing import NDArray

from app.errors import LoadError
from app.kernels.cpu.jit import Floats, Ints, call_function, integer_at, kernel, subroutine
from app.kernels.cpu.panels import task_shape
from app.kernels.cpu.quantized import emitter
from app.kernels.cpu.quantized.amx import AmxDot, request_amx
from app.kernels.cpu.quantized.dots import Dot, FloatDot, VnniDot, fastest_dot
from app.kernels.cpu.quantized.grid import layout_for
from app.kernels.cpu.simd import HOST, Cpu
from app.kernels.cpu.thread_pool import ThreadPool, parallel
from app.quantization.formats import QuantizedTensor, WeightFormat, rotate

# A weight's plan is an array of integers, which is the cheapest argument to pass to Numba.
PLAN_SIZE = 12
PREPARE, MULTIPLY, UNPACK, STEP, RECORD_BYTES, TILE_ROWS, WIDTH = range(7)  # of its program
ADDRESS, BLOCKS, PANEL_BYTES, INPUTS, ORDER = range(7, PLAN_SIZE)  # the last is an address, or 0
_MAX_ERROR = 0.03  # of a fast product in the self-check; rounding to 8 bits costs about 0.01


class Program(NamedTuple):
    """The compiled functions of one format."""

    dot: Dot
    engine: binding.ExecutionEngine  # owns the code
    warning: str | None = None

    @classmethod
    def compile(cls, dot: Dot, cpu: Cpu) -> Self:
        engine = binding.create_mcjit_compiler(*emitter.optimize(emitter.emit(dot, cpu), cpu))
        engine.finalize_object()
        return cls(dot, engine)


@cache
def program_for(form: WeightFormat, fast: bool) -> Program:
    """Return a format's functions for this CPU, once they have passed a self-check."""
    dot = (fastest_dot if fast else FloatDot)(layout_for(form, HOST.lanes), HOST)
    program = Program.compile(dot, HOST)
    if (error := relative_error(program)) <= _MAX_ERROR:
        return _with_amx(program) if isinstance(dot, VnniDot) and request_amx(HOST) else program
    failure = f"{type(dot).__name__} was {error:.1%} off in a self-check on {form.bits}-bit weights"
    if not fast:
        raise LoadError(f"This CPU's kernels are wrong: {failure}.")
    return program_for(form, False)._replace(warning=f"Products are in float32, because {failure}.")


def relative_error(program: Program) -> float:
    """Return the error of the worst row of a product with random weights, in tiles of every height."""
    compute, expected = _sample_product(program, rows=3 * program.dot.tile_rows + 7)
    return float((np.linalg.norm(compute() - expected, axis=1) / np.linalg.norm(expected, axis=1)).max())


def _with_amx(program: Program) -> Program:
    """Return a program that also uses AMX, if that gives the same bits and takes less time."""
    tiled = Program.compile(AmxDot(program.dot.layout, HOST), HOST)
    plain, with_tiles = (_sample_product(each, rows=127)[0] for each in (program, tiled))
    plain_s, tiled_s = (min(timeit.repeat(each, number=1, repeat=20)) for each in (plain, with_tiles))
    return tiled if tiled_s < plain_s and np.array_equal(plain(), with_tiles()) else program


def _sample_product(program: Program, rows: int) -> tuple[Callable[[], Floats], Floats]:
    """Return a function that multiplies seeded rows by seeded weights, and the exact result."""
    weight = QuantizedTensor.random(program.dot.format, 70, 512)
    x = np.random.default_rng(0).standard_normal((rows, 512), np.float32)
    packed, y, pool = QuantizedPanels.pack(weight, program), np.empty((rows, 80), np.float32), ThreadPool(1)

    def compute() -> Floats:
        multiply(pool.state, x, packed.plan, y[:, :70], False)
        return y[:, :70]

    return compute, x @ weight.dequantize().numpy().T


@dataclass(frozen=True)
class QuantizedPanels:
    """A quantised weight in its `PackedLayout`."""

    data: NDArray[np.uint8]  # [panels, blocks, bytes]
    format: WeightFormat
    out_features: int
    in_features: int
    order: Ints | None  # see `QuantizedTensor`
    plan: Ints
    program: Program  # owns the code that the plan points to

    @classmethod
    def pack(cls, weight: QuantizedTensor, program: Program) -> Self:
        order = None if weight.order is None else weight.order.numpy()
        return cls.from_packed(program.dot.layout.pack(weight), program, weight.shape, order)

    @classmethod
    def from_packed(
        cls,
        data: NDArray[np.uint8],
        program: Program,
        shape: tuple[int, int],
        order: Ints | None,
    ) -> Self:
        dot, functions = program.dot, map(program.engine.get_function_address, emitter.FUNCTIONS)
        sizes = dot.step, dot.record_bytes, dot.tile_rows, dot.layout.width
        inputs = data.shape[1] * dot.format.block_inputs, 0 if order is None else order.ctypes.data
        plan = np.array([*functions, *sizes, data.ctypes.data, data.shape[1], data[0].nbytes, *inputs])
        return cls(data, dot.format, *shape, order, plan, program)

    def rows(self, outputs: Ints) -> Floats:
        """Dequantise some rows of the weight, so that a tied embedding needs no copy of its own."""
        rows = np.empty((len(outputs), self.plan[INPUTS]), np.float32)
        _unpack_rows(self.plan, outputs, rows)
        if self.format.rotated:
            rows = rotate(torch.from_numpy(rows), self.format.group_size).numpy()
        if self.order is not None:
            return rows.take(self.order.argsort(), axis=1)
        return np.ascontiguousarray(rows[:, : self.in_features])


@subroutine
def record_bytes(plan: Ints) -> int:
    """Return the size of one row of inputs, in the form that the weight's products take."""
    lines = (plan[INPUTS] // plan[STEP] * plan[RECORD_BYTES] + 63) // 64
    return int((lines | 1) * 64)  # an odd number of cache lines keeps rows out of each other's cache sets


@subroutine
def share_records(plan: Ints, other: Ints) -> bool:
    """Return whether two weights with the same number of inputs take the same records."""
    return bool(plan[PREPARE] == other[PREPARE] and plan[ORDER] == other[ORDER])


@subroutine
def prepare(x: Floats, plan: Ints, arranged: Floats, record: NDArray[np.uint8]) -> None:
    """Turn one row of inputs into its record. `arranged` is scratch space for `plan[INPUTS]` floats."""
    source = np.int64(x.ctypes.data)
    if plan[ORDER] or plan[INPUTS] != len(x):  # reorder them as the weight's columns are, and pad them
        for column in range(len(x)):
            arranged[column] = x[integer_at(plan[ORDER] + 8 * column) if plan[ORDER] else column]
        for column in range(len(x), plan[INPUTS]):
            arranged[column] = 0
        source = np.int64(arranged.ctypes.data)
    call_function(plan[PREPARE], (source, np.int64(record.ctypes.data), plan[BLOCKS]))


@subroutine
def matmul(records: NDArray[np.uint8], plan: Ints, y: Floats, add: bool, first: int, end: int) -> None:
    """Compute some columns of `y (+)= x @ weights` on one thread. `first` must be the start of a panel."""
    inputs = np.int64(records.ctypes.data), records.strides[0], len(y)
    for column in range(first, min(end, y.shape[1]), plan[WIDTH]):
        panel = plan[ADDRESS] + column // plan[WIDTH] * plan[PANEL_BYTES]
        outputs = np.int64(y.ctypes.data) + 4 * column, y.strides[0], y.shape[1] - column
        call_function(plan[MULTIPLY], (*inputs, panel, plan[BLOCKS], *outputs, np.int64(add)))


@parallel
def _prepare_row(row: int, x: Floats, plan: Ints, arranged: Floats, records: NDArray[np.uint8]) -> None:
    prepare(x[row], plan, arranged[row], records[row])


@parallel
def _multiply_panels(
    task: int, records: NDArray[np.uint8], plan: Ints, y: Floats, add: bool, task_rows: int, task_columns: int
) -> None:
    column_tiles = (y.shape[1] + task_columns - 1) // task_columns
    row, first = task // column_tiles * task_rows, task % column_tiles * task_columns
    matmul(records[row:], plan, y[row : row + task_rows], add, first, first + task_columns)


@kernel
def multiply(thread_pool: Ints, x: Floats, plan: Ints, y: Floats, add: bool) -> None:
    """Compute `y (+)= x @ weights` on the thread pool."""
    is_arranged = plan[ORDER] or plan[INPUTS] != x.shape[1]
    arranged = np.empty((len(x), plan[INPUTS] if is_arranged else 0), np.float32)
    records = np.empty((len(x), record_bytes(plan)), np.uint8)
    _prepare_row(thread_pool, len(x), (x, plan, arranged, records))
    tasks, rows, width = task_shape(x, records.shape[1], plan[TILE_ROWS], y.shape[1], plan[WIDTH])
    _multiply_panels(thread_pool, tasks, (records, plan, y, add, rows, width))


@kernel
def _unpack_rows(plan: Ints, outputs: Ints, rows: Floats) -> None:
    weights = np.empty((rows.shape[1], plan[WIDTH]), np.float32)
    for index, output in enumerate(outputs):
        panel = output // plan[WIDTH]
        if index == 0 or panel != outputs[index - 1] // plan[WIDTH]:
            address = plan[ADDRESS] + panel * plan[PANEL_BYTES]
            call_function(plan[UNPACK], (address, plan[BLOCKS], np.int64(weights.ctypes.data)))
        for i in range(rows.shape[1]):
            rows[index, i] = weights[i, output % plan[WIDTH]]
