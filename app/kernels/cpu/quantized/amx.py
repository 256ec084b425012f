"""Products of bytes on Intel's Advanced Matrix Extensions, for 16 rows at a time."""

import ctypes
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from app.kernels.cpu.jit import I64
from app.kernels.cpu.quantized.decoding import DecodedBlock, Pair
from app.kernels.cpu.quantized.dots import VALUES, VnniDot
from app.kernels.cpu.simd import I8, Cpu, VectorBuilder

AMX_ROWS = 16
_ROW_BYTES = 64
_SUMS, _WEIGHTS, _VALUES = (0, 1), (2, 3), 4  # tile registers; a pair has one for each half of a panel
_BUFFER_BYTES = 2 * AMX_ROWS * _ROW_BYTES
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


class AmxDot(VnniDot):
    """A `VnniDot` that leaves whole tiles of rows to AMX. Integer sums are exact, so it has the same bits."""

    @property
    def min_rows_to_decode(self) -> int:
        return AMX_ROWS


def request_amx(cpu: Cpu) -> bool:
    """Ask Linux to let this process use AMX, and return whether it may."""
    if sys.platform != "linux" or "+amx-int8" not in cpu.features.split(","):
        return False
    return not ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)))


@contextmanager
def configured_tiles(b: VectorBuilder, dot: AmxDot) -> Iterator[None]:
    """Give the tile registers their shapes for the code that is written meanwhile."""
    rows = [AMX_ROWS] * 2 + [dot.step // 4] * 2 + [AMX_ROWS] + [0] * 11
    row_bytes = [_ROW_BYTES] * 4 + [dot.step] + [0] * 11
    config = struct.pack("<B15x16H16B", 1, *row_bytes, *rows)  # the first byte chooses palette 1
    address = b.reserve(I64(len(config)))
    b.write(ir.VectorType(I8, len(config))(list(config)), address)
    _execute(b, "ldtilecfg", b.pointer(address, 0, I8))
    yield
    _execute(b, "tilerelease")


class TileSums:
    """Gives the sums of each step of a decoded panel in turn, for `AMX_ROWS` rows of records.

    Sums reach the vector registers only through memory. So that they need not be waited for, each step's are
    computed while the previous step's are used, in the other of two buffers.
    """

    def __init__(
        self,
        b: VectorBuilder,
        dot: AmxDot,
        decoded: ir.Value,
        blocks: ir.Value,
        records: ir.Value,
        record_stride: ir.Value,
    ) -> None:
        self._b, self._dot, self._decoded = b, dot, decoded
        self._records, self._record_stride = records, record_stride
        buffers = cgutils.alloca_once(b, I8, 2 * _BUFFER_BYTES)
        buffers.align = _ROW_BYTES
        self._buffers = b.ptrtoint(buffers, I64)
        self._last = b.advance(I64(-1), blocks, dot.format.block_inputs // dot.step)
        self._index = cgutils.alloca_once_value(b, I64(0))
        self._compute(I64(0), self._buffers)

    def next(self, records: list[ir.Value]) -> list[Pair]:
        """Return each row's sums for the step that `records` belong to."""
        b = self._b
        index = b.load(self._index)
        b.store(following := b.add(index, I64(1)), self._index)
        self._compute(b.intrinsic("umin.i64", I64, following, self._last), self._buffer(following))
        sums, starts = self._buffer(index), [self._dot.start(b, record) for record in records]
        return [
            [b.add(start, b.read(sums, (2 * row + half) * _ROW_BYTES, b.ints)) for half in range(2)]
            for row, start in enumerate(starts)
        ]

    def _buffer(self, index: ir.Value) -> ir.Value:
        return self._b.advance(self._buffers, self._b.and_(index, I64(1)), _BUFFER_BYTES)

    def _compute(self, index: ir.Value, buffer: ir.Value) -> None:
        b, dot, pair_bytes = self._b, self._dot, I64(2 * _ROW_BYTES)
        block, first_input = _divmod(b, b.mul(index, I64(dot.step)), dot.format.block_inputs)
        group, first_input = _divmod(b, first_input, dot.format.group_size)
        decoded = DecodedBlock(b, dot, b.advance(self._decoded, block, DecodedBlock.nbytes(dot)))
        weights = decoded.unit_address(group, b.udiv(first_input, I64(dot.layout.unit_inputs)))
        values = b.pointer(b.advance(self._records, index, dot.record_bytes), VALUES, I8)
        _execute(b, "tileloadd64", I8(_VALUES), values, self._record_stride)
        for half, (sums, operand) in enumerate(zip(_SUMS, _WEIGHTS, strict=True)):
            _execute(b, "tilezero", I8(sums))
            _execute(b, "tileloadd64", I8(operand), b.pointer(weights, half * _ROW_BYTES, I8), pair_bytes)
            _execute(b, "tdpbsud", I8(sums), I8(_VALUES), I8(operand))  # signed values, unsigned weights
        for half, sums in enumerate(_SUMS):
            _execute(b, "tilestored64", I8(sums), b.pointer(buffer, half * _ROW_BYTES, I8), pair_bytes)


def _execute(b: VectorBuilder, instruction: str, *arguments: ir.Value) -> None:
    b.intrinsic(f"x86.{instruction}", ir.VoidType(), *arguments)


def _divmod(b: VectorBuilder, value: ir.Value, divisor: int) -> tuple[ir.Value, ir.Value]:
    return b.udiv(value, I64(divisor)), b.urem(value, I64(divisor))
