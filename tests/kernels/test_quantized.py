"""The CPU's products with quantised weights, against the dequantised weights in torch."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from llvmlite import binding

from app.kernels.cpu import CpuKernels
from app.kernels.cpu.quantized import amx, dots, emitter, product
from app.kernels.cpu.quantized.grid import layout_for
from app.kernels.cpu.simd import HOST
from app.kernels.interface import Span
from app.quantization.formats import QuantizedTensor, StoredMatrix, dense
from app.quantization.gguf_blocks import read_blocks
from app.quantization.grids import MAX_GRID_SCALE, grid_named
from tests.kernels.formats import FORMATS
from tests.kernels.other_cpus import CPUS, emulate

COMMON = ["Q4_K", "Q6_K", "Q8_0", "int12"]
NAMES = [pytest.param(name, marks=[] if name in COMMON else pytest.mark.slow) for name in FORMATS]


def linear(kernels, x, weight, residual=None):
    return kernels.linear(x, weight, kernels.build_metadata([Span(0, len(x), [0])]), residual)


def inputs(rows, columns):
    return np.random.default_rng(0).standard_normal((rows, columns), np.float32)


def error(ours, true):
    return (np.linalg.norm(ours - true, axis=1) / np.linalg.norm(true, axis=1)).max()


@pytest.mark.parametrize("fast", [False, True], ids=["exact", "fast"])
@pytest.mark.parametrize("name", NAMES)
def test_a_product_of_any_size_and_a_row_that_ignores_its_batch(name, fast):
    kernels = CpuKernels(3, fast)
    for outputs, width in (1, 16), (75, 500), (300, 768):
        weight, bias = QuantizedTensor.random(FORMATS[name], outputs, width), torch.randn(outputs)
        packed, true, x = kernels.pack_weight(weight, bias), weight.dequantize().numpy(), inputs(23, width)
        np.testing.assert_allclose(kernels.embed(packed, range(outputs)), true, rtol=1e-6, atol=1e-7)

        whole = linear(kernels, x, packed)
        assert outputs == 1 or error(whole, x @ true.T + bias.numpy()) < (0.02 if fast else 1e-5)
        np.testing.assert_allclose(linear(kernels, x, packed, np.ones_like(whole)), whole + 1, atol=1e-4)
        for rows in (slice(5, 6), slice(1, 4), slice(3, 16)):
            assert np.array_equal(linear(kernels, x[rows], packed), whole[rows])
    assert kernels.warnings == []


@pytest.mark.parametrize("name", NAMES)
def test_the_largest_sums_do_not_overflow_and_nan_stays_in_its_row(name):
    form, kernels = FORMATS[name], CpuKernels(1, fast=True)
    weight = QuantizedTensor.random(form, 32, 256)
    if form.grid:
        grid, indices = grid_named(form.grid), weight.fields["indices"]
        magnitudes = torch.tensor(form.codebook).abs()[grid.entries.int()]
        indices[:] = magnitudes.sum(1).topk(16).indices.repeat_interleave(2)[:, None]
        signs = torch.tensor([0, 255] * 16)[:, None].expand(32, 32)
        weight.codes[:] = grid.codes(indices, signs if grid.is_signed else None)
        weight.fields["scales"][:] = MAX_GRID_SCALE
    elif not form.float_dtype:
        weight.codes[:] = torch.tensor([0, 2**form.bits - 1] * 16)[:, None]
    if form.block_size and not form.grid:
        weight.fields["scales"][:] = torch.tensor([-128, -128, 127, 127] * 8)[:, None]
    x = np.float32([[1], [-1], [0], [1]]) * np.ones(256, np.float32)
    x[3, 7] = np.nan
    y = linear(kernels, x, kernels.pack_weight(weight))
    assert error(y[:2], x[:2] @ weight.dequantize().numpy().T) < 1e-3
    assert not y[2].any()
    assert np.isnan(y[3]).all()


@pytest.mark.parametrize("name", ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"])
def test_a_type_on_a_grid_keeps_its_weights_in_about_the_size_of_its_file(name):
    ggml_type, kernels = gguf.GGMLQuantizationType[name], CpuKernels(1, fast=True)
    blocks = np.random.default_rng(0).integers(256, size=(128, gguf.GGML_QUANT_SIZES[ggml_type][1]))
    blocks[:, -1 if name == "IQ1_M" else 1] &= 0xBF  # the top bit of the float scale's exponent
    data = blocks.astype(np.uint8).reshape(64, -1)
    packed, true = (
        kernels.pack_weight(read_blocks(data.flatten(), name, 64)),
        gguf.dequantize(data, ggml_type),
    )

    assert packed.parts[0].data.nbytes < 1.09 * data.nbytes
    assert np.array_equal(kernels.embed(packed, range(64)), true)
    assert error(linear(kernels, inputs(11, 512), packed), inputs(11, 512) @ true.T) < 0.02
    assert kernels.warnings == []


def test_every_fp8_value_is_widened_exactly():
    weight = QuantizedTensor.random(FORMATS["FP8"], 1, 254)
    weight.codes[0, :254] = torch.tensor([code for code in range(256) if code & 127 != 127])
    kernels = CpuKernels(1)
    assert np.array_equal(kernels.embed(kernels.pack_weight(weight), [0]), weight.dequantize())


def test_a_fused_weight_may_mix_formats_and_orders_of_inputs():
    q4, q6 = (QuantizedTensor.random(FORMATS[name], 21, 256) for name in ("Q4_K", "Q6_K"))
    parts = [q4, q4, replace(q4, order=torch.randperm(256)), torch.randn(5, 256).half(), q6]
    kernels, true = CpuKernels(2), torch.cat([dense(part).float() for part in parts]).numpy()
    packed, x = kernels.load_weight([StoredMatrix(lambda part=part: part) for part in parts]), inputs(3, 256)

    assert error(linear(kernels, x, packed), x @ true.T) < 1e-5
    rows = [88, 0, 64, 50, 21]
    np.testing.assert_allclose(kernels.embed(packed, rows), true[rows], rtol=1e-6)


def test_a_fast_product_that_is_wrong_gives_way_to_the_exact_one(monkeypatch):
    class Wrong(dots.FloatDot):
        def add_block(self, b, total, partial, record, scales):
            return super().add_block(b, total, b.fneg(partial), record, scales)

    monkeypatch.setattr(product, "fastest_dot", Wrong)
    program = product.program_for.__wrapped__(FORMATS["Q8_0"], fast=True)
    assert "Wrong was 200.0% off" in program.warning
    assert product.relative_error(program) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "name", "instruction"),
    [
        ("avx2", "Q6_K", "vpmaddubsw"),
        ("avx2", "Q8_0", "vpmaddwd"),
        ("avx-vnni", "Q8_0", "vpdpbusd"),
        ("avx512", "Q4_K", "vpmaddubsw"),
        ("avx512", "int8", "vpmaddwd"),
        ("avx512-vnni", "Q6_K", "vpdpbusd"),
        ("avx512-vnni", "int12", "vpdpwssd"),
        ("arm", "Q4_K", "sdot"),
        ("arm", "MXFP4", "sdot"),
        ("old arm", "Q5_0", "fmla"),
        ("avx512-vnni", "IQ2_XS", "vpdpbusd"),
        ("arm", "IQ2_XS", "sdot"),
    ],
)
def test_the_code_for_another_cpu_uses_its_instruction_and_is_right(monkeypatch, cpu, name, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    cpu = CPUS[cpu]
    dot = dots.fastest_dot(layout_for(FORMATS[name], cpu.lanes), cpu)
    module, machine = emitter.optimize(emitter.emit(dot, cpu), cpu)
    assert instruction in machine.emit_assembly(module)

    emulate(monkeypatch)
    dot.tile_rows, optimize = 2, emitter.optimize  # tall tiles of emulated instructions are slow to compile
    monkeypatch.setattr(emitter, "optimize", lambda module, _: optimize(module, HOST))
    assert product.relative_error(product.Program.compile(dot, cpu)) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "int8"])
def test_amx_gives_the_bits_of_vnni(monkeypatch, name):
    cpu, optimize = CPUS["amx"], emitter.optimize
    layout = layout_for(FORMATS[name], cpu.lanes)
    module, machine = optimize(emitter.emit(amx.AmxDot(layout, cpu), cpu), cpu)
    assert "tdpbsud" in machine.emit_assembly(module)

    emulate(monkeypatch)
    monkeypatch.setattr(emitter, "optimize", lambda module, _: optimize(module, HOST))
    results = []
    for dot in dots.VnniDot(layout, cpu), amx.AmxDot(layout, cpu):
        dot.tile_rows = 2
        compute, expected = product._sample_product(product.Program.compile(dot, cpu), rows=35)
        results.append(compute())
    assert error(results[0], expected) < 0.02
    assert np.array_equal(*results)


def test_an_outlier_costs_the_rest_of_its_block_little_precision():
    weight, kernels = QuantizedTensor.random(FORMATS["Q4_K"], 64, 256), CpuKernels(1, fast=True)
    weight.fields["scales"][:, 0] = weight.fields["offsets"][:, 0] = 0  # the outlier's group adds nothing
    x = inputs(8, 256)
    x[:, 0] = 50
    assert error(linear(kernels, x, kernels.pack_weight(weight)), x @ weight.dequantize().numpy().T) < 0.015


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_fast_product_with_float_weights_errs_less_than_bfloat16_rounds(dtype):
    weight, x, kernels = (
        torch.from_numpy(inputs(90, 500)),
        inputs(5, 500)[::-1].copy(),
        CpuKernels(2, fast=True),
    )
    y, true = (
        linear(kernels, x, kernels.pack_weight(weight.to(dtype))),
        x @ weight.to(dtype).float().numpy().T,
    )
    assert error(y, true) < error(x @ weight.bfloat16().float().numpy().T, x @ weight.numpy().T) / 2
