"""A CPU's vector instructions, and a builder of LLVM IR that uses them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from app.kernels.cpu.jit import F32, I32, I64, TARGET

I8, I16 = ir.IntType(8), ir.IntType(16)

# For each operation: a CPU feature that has it, the bytes of its vectors, and its LLVM intrinsic.
_INSTRUCTIONS = {
    "multiply_add_bytes": [  # unsigned times signed bytes, with neighbours summed in 16 bits
        ("avx512bw", 64, "x86.avx512.pmaddubs.w.512"),
        ("avx2", 32, "x86.avx2.pmadd.ub.sw"),
    ],
    "multiply_add_shorts": [  # the same for 16-bit integers, in 32 bits
        ("avx512bw", 64, "x86.avx512.pmaddw.d.512"),
        ("avx2", 32, "x86.avx2.pmadd.wd"),
    ],
    "dot_bytes": [  # adds four products of unsigned and signed bytes to each 32-bit sum
        ("avx512vnni", 64, "x86.avx512.vpdpbusd.512"),
        ("avxvnni", 32, "x86.avx512.vpdpbusd.256"),
    ],
    "dot_signed_bytes": [("dotprod", 16, "aarch64.neon.sdot.v4i32.v16i8")],
    "dot_shorts": [  # adds two products of 16-bit integers to each 32-bit sum
        ("avx512vnni", 64, "x86.avx512.vpdpwssd.512"),
        ("avxvnni", 32, "x86.avx512.vpdpwssd.256"),
    ],
    "look_up_bytes": [  # in a table of 16, which each 16 bytes of the first operand repeat
        ("avx512bw", 64, "x86.avx512.pshuf.b.512"),
        ("avx2", 32, "x86.avx2.pshuf.b"),
        ("neon", 16, "aarch64.neon.tbl1.v16i8"),
    ],
}


class Cpu(NamedTuple):
    """A CPU to compile for, in LLVM's terms."""

    triple: str
    name: str
    features: str  # such as "+avx2,-avx512f"

    @property
    def lanes(self) -> int:
        """The floats in a vector. On Arm, LLVM uses two registers for one."""
        return 16 if "+avx512f" in self.features.split(",") else 8

    def instruction(self, operation: str) -> tuple[int, str] | None:
        """Return the width and the intrinsic of an operation, if this CPU has it."""
        features = self.features.split(",")
        found = (
            (size, name) for feature, size, name in _INSTRUCTIONS[operation] if f"+{feature}" in features
        )
        return next(found, None)


HOST = Cpu(*TARGET)


class VectorBuilder(ir.IRBuilder):
    """An IR builder whose vectors all have the CPU's width, whatever their elements."""

    def __init__(self, block: ir.Block, cpu: Cpu) -> None:
        super().__init__(block)
        self.cpu = cpu
        self.floats, self.ints = ir.VectorType(F32, cpu.lanes), ir.VectorType(I32, cpu.lanes)
        self.shorts, self.bytes = ir.VectorType(I16, 2 * cpu.lanes), ir.VectorType(I8, 4 * cpu.lanes)

    def pointer(self, address: ir.Value, offset: int, kind: ir.Type) -> ir.Value:
        base = self.inttoptr(address, I8.as_pointer())
        return self.bitcast(self.gep(base, [I64(offset)]), kind.as_pointer())

    def read(self, address: ir.Value, offset: int, kind: ir.Type) -> ir.Value:
        return self.load(self.pointer(address, offset, kind), align=1)

    def write(self, value: ir.Value, address: ir.Value, offset: int = 0) -> None:
        self.store(value, self.pointer(address, offset, value.type), align=1)

    def reserve(self, nbytes: ir.Value) -> ir.Value:
        """Return the address of memory on the stack, at the start of a cache line."""
        memory = self.alloca(I8, nbytes)
        memory.align = 64
        return self.ptrtoint(memory, I64)

    def advance(self, address: ir.Value, count: ir.Value, stride: int) -> ir.Value:
        return self.add(address, self.mul(count, I64(stride)))

    def read_broadcast(self, address: ir.Value, offset: int, kind: ir.VectorType) -> ir.Value:
        """Return a vector that repeats the four bytes at an address."""
        return self.bitcast(self.broadcast(self.read(address, offset, I32), self.cpu.lanes), kind)

    def broadcast(self, scalar: ir.Value, count: int) -> ir.Value:
        first = self.insert_element(ir.VectorType(scalar.type, count)(None), scalar, I32(0))
        return self.pick(first, [0] * count)

    def pick(self, vector: ir.Value, indices: Sequence[int], second: ir.Value | None = None) -> ir.Value:
        """Return a vector of some elements of one vector, or of two that are joined."""
        mask = ir.VectorType(I32, len(indices))(list(indices))
        return self.shuffle_vector(vector, second or vector, mask)

    def intrinsic(self, name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
        kind = ir.FunctionType(returns, [argument.type for argument in arguments])
        return self.call(cgutils.get_or_insert_function(self.module, kind, f"llvm.{name}"), arguments)

    def fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.intrinsic(f"fmuladd.v{c.type.count}f32", c.type, a, b, c)

    def round(self, floats: ir.Value) -> ir.Value:
        """Return the nearest integers. Adding 1.5 * 2 ** 23 leaves them in the floats' low bits."""
        ints, rounder = ir.VectorType(I32, floats.type.count), constant(floats.type, 1.5 * 2**23)
        return self.sub(self.bitcast(self.fadd(floats, rounder), ints), self.bitcast(rounder, ints))

    def dot_shorts(self, sums: ir.Value, first: ir.Value, second: ir.Value) -> ir.Value:
        """Add two products of 16-bit integers to each 32-bit sum, on x86."""
        operands = self.bitcast(first, self.shorts), self.bitcast(second, self.shorts)
        if self.cpu.instruction("dot_shorts"):
            return self.apply("dot_shorts", self.ints, sums, *operands)
        return self.add_in_order(sums, self.apply("multiply_add_shorts", self.ints, *operands))

    def largest_magnitude(self, floats: ir.Value) -> ir.Value:
        """Return a vector's largest magnitude, or NaN if it has one: as an integer, that is the largest."""
        ints = ir.VectorType(I32, floats.type.count)
        magnitudes = self.and_(self.bitcast(floats, ints), constant(ints, 2**31 - 1))
        return self.bitcast(self.intrinsic(f"vector.reduce.umax.v{ints.count}i32", I32, magnitudes), F32)

    def indices(self, count: int, unrolled: int = 1) -> Iterator[ir.Value]:
        """Yield the indices of a loop. A short one is unrolled, so that LLVM can drop additions to zero."""
        if count <= unrolled:
            yield from map(I64, range(count))
        else:
            with cgutils.for_range(self, I64(count)) as loop:
                yield loop.index

    def prefetch(self, address: ir.Value, nbytes: int) -> None:
        for line in range(0, nbytes, 64):  # to read, into L2
            self.intrinsic(
                "prefetch.p0", ir.VoidType(), self.pointer(address, line, I8), I32(0), I32(2), I32(1)
            )

    def add_in_order(self, sums: ir.Value, terms: ir.Value) -> ir.Value:
        """Add integers on x86. Left alone, LLVM regroups such sums until they spill from the registers."""
        total = self.bitcast(self.add(sums, terms), self.ints)
        opaque = self.asm(ir.FunctionType(self.ints, [self.ints]), "", "=v,0", [total], side_effect=True)
        return self.bitcast(opaque, sums.type)

    def apply(self, operation: str, returns: ir.VectorType, *vectors: ir.Value) -> ir.Value:
        """Apply one of the CPU's instructions. If it is narrow, apply it to each half of the vectors."""
        width, name = self.cpu.instruction(operation) or (0, "")
        if width == self.bytes.count:
            return self.intrinsic(name, returns, *vectors)
        half = ir.VectorType(returns.element, returns.count // 2)
        low = self.intrinsic(name, half, *(self.pick(v, range(v.type.count // 2)) for v in vectors))
        upper = [self.pick(v, range(v.type.count // 2, v.type.count)) for v in vectors]
        return self.pick(low, range(returns.count), self.intrinsic(name, half, *upper))


def constant(kind: ir.VectorType, value: float) -> ir.Constant:
    return kind([value] * kind.count)
