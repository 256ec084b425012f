"""Runs other CPUs' code on this one, by writing out what each of their instructions computes."""

import ctypes
import struct

import numpy as np
from llvmlite import ir

from app.kernels.cpu.jit import I32, I64
from app.kernels.cpu.simd import I16, Cpu, VectorBuilder, constant

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl"
CPUS = {
    "avx2": Cpu(X86, "haswell", AVX2),
    "avx-vnni": Cpu(X86, "haswell", f"{AVX2},+avxvnni"),
    "avx512": Cpu(X86, "skylake-avx512", AVX512),
    "avx512-vnni": Cpu(X86, "cascadelake", f"{AVX512},+avx512vnni"),
    "amx": Cpu(X86, "sapphirerapids", f"{AVX512},+avx512vnni,+amx-tile,+amx-int8"),
    "arm": Cpu(ARM, "neoverse-n1", "+neon,+dotprod"),
    "old arm": Cpu(ARM, "cortex-a72", "+neon"),
}


def _sum_of_products(b, a, c, count, unsigned):
    """Multiply in 32 bits, and add up each `count` neighbours."""
    wide = ir.VectorType(I32, a.type.count)
    products = b.mul((b.zext if unsigned else b.sext)(a, wide), b.sext(c, wide))
    parts = [b.pick(products, range(first, wide.count, count)) for first in range(count)]
    while len(parts) > 1:
        parts.append(b.add(parts.pop(), parts.pop()))
    return parts[0]


def _pmaddubsw(b, a, c):
    sums = _sum_of_products(b, a, c, 2, unsigned=True)
    for operator, limit in (">", 32767), ("<", -32768):
        bound = constant(sums.type, limit)
        sums = b.select(b.icmp_signed(operator, sums, bound), bound, sums)
    return b.trunc(sums, ir.VectorType(I16, sums.type.count))


def _permute(b, table, indices, span):
    """Look each index up in the `span` entries of the table that lie beside it."""
    result = table.type(None)
    for lane in range(table.type.count):
        index = b.and_(b.zext(b.extract_element(indices, I32(lane)), I32), I32(span - 1))
        entry = b.extract_element(table, b.add(index, I32(lane // span * span)))
        result = b.insert_element(result, entry, I32(lane))
    return result


DEFINITIONS = {
    ("pmaddubs", "pmadd.ub.sw"): _pmaddubsw,
    ("pmaddw.d", "pmadd.wd"): lambda b, a, c: _sum_of_products(b, a, c, 2, unsigned=False),
    ("vpdpbusd",): lambda b, sums, a, c: b.add(sums, _sum_of_products(b, a, c, 4, unsigned=True)),
    ("sdot",): lambda b, sums, a, c: b.add(sums, _sum_of_products(b, a, c, 4, unsigned=False)),
    ("vpdpwssd",): lambda b, sums, a, c: b.add(sums, _sum_of_products(b, a, c, 2, unsigned=False)),
    ("pshuf.b", "tbl1"): lambda b, table, indices: _permute(b, table, indices, 16),
    ("permps", "permvar"): lambda b, table, indices: _permute(b, table, indices, table.type.count),
}


class Amx:
    """One thread's tile registers. What would fault on a CPU raises here, and leaves a wrong result."""

    def __init__(self):
        self.tiles = None

    def ldtilecfg(self, address):
        palette, *shapes = struct.unpack("<B15x16H16B", (config := ctypes.string_at(address, 64)))
        assert palette == 1 and not any(config[1:16]) and max(shapes[:16]) <= 64 and max(shapes[16:]) <= 16
        assert not any(shapes[8:16] + shapes[24:])
        self.tiles = [np.zeros(shape, np.uint8) for shape in zip(shapes[16:], shapes[:16], strict=True)]

    def tilerelease(self):
        self.tiles = None

    def tilezero(self, tile):
        self.tiles[tile].fill(0)

    def tileloadd64(self, tile, address, stride):
        for index, row in enumerate(self.tiles[tile]):
            ctypes.memmove(row.ctypes.data, address + index * stride, len(row))

    def tilestored64(self, tile, address, stride):
        for index, row in enumerate(self.tiles[tile]):
            ctypes.memmove(address + index * stride, row.ctypes.data, len(row))

    def tdpbsud(self, sums, signed, unsigned):
        a, c = self.tiles[signed].view(np.int8), self.tiles[unsigned]
        fours = (each.reshape(len(each), -1, 4).astype(np.int32) for each in (a, c))
        self.tiles[sums].view(np.int32)[:] += np.einsum("mki,kni->mn", *fours)


def emulate(monkeypatch):
    real, amx, callbacks = VectorBuilder.intrinsic, Amx(), []

    def call_back(b, method, arguments):
        callbacks.append(ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(method))
        address = I64(ctypes.cast(callbacks[-1], ctypes.c_void_p).value)
        integers = [
            (b.ptrtoint if isinstance(each.type, ir.PointerType) else b.zext)(each, I64) for each in arguments
        ]
        b.call(
            b.inttoptr(address, ir.FunctionType(ir.VoidType(), [I64] * len(arguments)).as_pointer()), integers
        )

    def intrinsic(b, name, returns, *arguments):
        if method := getattr(amx, name.removeprefix("x86."), None):
            return call_back(b, method, arguments)
        for words, definition in DEFINITIONS.items():
            if any(word in name for word in words):
                return definition(b, *arguments)
        return real(b, name, returns, *arguments)

    monkeypatch.setattr(VectorBuilder, "intrinsic", intrinsic)
    monkeypatch.setattr(VectorBuilder, "add_in_order", VectorBuilder.add)  # it names a kind of register
