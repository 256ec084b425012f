"""Runs other CPUs' code on this one, by writing out what each of their instructions computes."""

from llvmlite import ir

from app.kernels.cpu.jit import I32
from app.kernels.cpu.quantized.simd import I16, Cpu, VectorBuilder, constant

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl"
CPUS = {
    "avx2": Cpu(X86, "haswell", AVX2),
    "avx-vnni": Cpu(X86, "haswell", f"{AVX2},+avxvnni"),
    "avx512": Cpu(X86, "skylake-avx512", AVX512),
    "avx512-vnni-bf16": Cpu(X86, "cooperlake", f"{AVX512},+avx512vnni,+avx512bf16"),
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


def _dpbf16ps(b, sums, a, c):
    for shift in (0, 16):
        top = (
            b.and_(b.shl(b.bitcast(v, b.ints), constant(b.ints, shift)), constant(b.ints, -65536))
            for v in (a, c)
        )
        sums = b.fadd(sums, b.fmul(*(b.bitcast(each, b.floats) for each in top)))
    return sums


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
    ("dpbf16ps",): _dpbf16ps,
    ("pshuf.b", "tbl1"): lambda b, table, indices: _permute(b, table, indices, 16),
    ("permps", "permvar"): lambda b, table, indices: _permute(b, table, indices, table.type.count),
}


def emulate(monkeypatch):
    real = VectorBuilder.intrinsic

    def intrinsic(b, name, returns, *arguments):
        for words, definition in DEFINITIONS.items():
            if any(word in name for word in words):
                return definition(b, *arguments)
        return real(b, name, returns, *arguments)

    monkeypatch.setattr(VectorBuilder, "intrinsic", intrinsic)
    monkeypatch.setattr(VectorBuilder, "add_in_order", VectorBuilder.add)  # it names a kind of register
