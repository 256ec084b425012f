"""The Numba kernels against the torch ones."""

import os
import platform
import random
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from app.kernels.cpu import CpuKernels
from app.kernels.cpu.kv_blocks import FAST_KV_DTYPE
from app.kernels.interface import NO_STATE, AttentionSpec, LoRALayerWeights, ScanSpec, Span
from app.kernels.reference import ReferenceKernels
from app.quantization.quantizers import INT8, round_to_nearest

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=3)


@pytest.fixture
def reference():
    torch.manual_seed(0)
    return ReferenceKernels(torch.device("cpu"), torch.float32)


def assert_close(fast, plain):
    torch.testing.assert_close(torch.from_numpy(fast), plain, rtol=1e-4, atol=1e-4)


def as_activations(kernels, tensor):
    return tensor.clone() if isinstance(kernels, ReferenceKernels) else tensor.numpy().copy()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(1, 1), (7, 33), (64, 64), (577, 100), (5000, 47), (16, 9000)]
)
def test_linear_of_any_size(cpu, reference, dtype, inputs, outputs):
    weight, bias = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(outputs).to(dtype)
    for rows in (*range(1, 10), 17, 70):
        x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs)

        def run(k, add, x=x, residual=residual):
            metadata, target = (
                k.build_metadata([Span(0, len(x), [0])]),
                as_activations(k, residual) if add else None,
            )
            return k.linear(
                as_activations(k, x), k.pack_weight(weight, bias if add else None), metadata, target
            )

        assert_close(run(cpu, False), run(reference, False))
        assert_close(run(cpu, True), run(reference, True))


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_are_kept_without_loss(cpu, dtype):
    weight = (torch.randn(75, 40) * torch.logspace(-7, 3, 40)).to(dtype)
    matrix, identity = cpu.pack_weight(weight), np.eye(40, dtype=np.float32)
    assert np.array_equal(
        cpu.linear(identity, matrix, cpu.build_metadata([Span(0, 40, [0])])), weight.float().T
    )
    assert np.array_equal(cpu.embed(matrix, range(75)), weight.float())


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (64, 64), (200, 75)])
def test_int8_is_within_half_a_step_and_multiplies_as_its_rounded_weights(inputs, outputs):
    kernels, weight = CpuKernels(2), torch.randn(outputs, inputs).bfloat16()
    weight[-1], weight[:, 64:128] = 0, weight[:, 64:128] * 8
    matrix = kernels.pack_weight(round_to_nearest(weight, INT8))
    rounded = torch.from_numpy(kernels.embed(matrix, range(outputs)))
    for ours, true in zip(rounded.split(64, dim=1), weight.float().split(64, dim=1), strict=True):
        assert ((ours - true).abs() <= true.abs().amax(1, keepdim=True) / 253.9).all()
    for rows in (1, 5, 19):
        x, metadata = torch.randn(rows, inputs), kernels.build_metadata([Span(0, rows, [0])])
        assert_close(kernels.linear(x.numpy(), matrix, metadata), x @ rounded.T)
        assert_close(
            kernels.linear(x.numpy(), matrix, metadata, np.ones((rows, outputs), "f")), x @ rounded.T + 1
        )


def test_adapters_of_mixed_rank_type_and_target(cpu, reference):
    def pair(rank, dtype, column, columns):
        a, b = torch.randn(rank, 50) / 7, torch.randn(columns, rank) / rank**0.5
        return LoRALayerWeights(a.to(dtype), b.to(dtype), 0.7, column)

    adapters = [
        {
            1: [
                pair(1, torch.float32, 0, 45),
                pair(16, torch.float16, 45, 20),
                pair(9, torch.bfloat16, 65, 35),
            ]
        },
        {1: [pair(150, torch.bfloat16, 65, 35)]},
        {2: [pair(4, torch.float32, 0, 100)]},
    ]
    rows = [(0, 1), (0, 2), (None, 3), (1, 150), (2, 4), (0, 5)]
    weight, x = torch.randn(100, 50), torch.randn(sum(length for _, length in rows), 50)

    def run(k):
        loras = {None: None} | {
            index: k.pack_lora(pairs, num_linear_ids=3) for index, pairs in enumerate(adapters)
        }
        metadata = k.build_metadata([Span(0, length, [0], loras[index]) for index, length in rows])
        return k.linear(as_activations(k, x), k.pack_weight(weight, linear_id=1), metadata)

    assert_close(run(cpu), run(reference))


def test_norm_and_activation(cpu, reference):
    x, weight = torch.randn(9, 214) * torch.logspace(-3, 2.5, 9)[:, None], torch.randn(214)
    assert_close(cpu.rms_norm(x.numpy(), cpu.pack_vector(weight), 1e-5), reference.rms_norm(x, weight, 1e-5))
    torch.testing.assert_close(torch.from_numpy(cpu.glu(x.numpy())), reference.glu(x), rtol=1e-5, atol=1e-9)


def attention_of(heads, kv_heads, head_dim, window=None, normed=False, softcap=None):
    if softcap:  # as Gemma 2 comes: rotated by its own code, and with a scale of its own
        return AttentionSpec(heads, kv_heads, head_dim, sliding_window=window, scale=0.3, softcap=softcap)
    angles = torch.rand(700, head_dim // 2) * 6
    qk_norm = torch.randn(2, head_dim) if normed else None
    return AttentionSpec(
        heads, kv_heads, head_dim, torch.cat([angles.cos(), angles.sin()], 1), window, qk_norm, 1e-6
    )


@pytest.mark.parametrize(
    "shape",
    [
        (9, 3, 64),
        (4, 4, 6),
        (7, 1, 80, None, True),
        (6, 2, 32, 50),
        (2, 1, 16, 300),
        (64, 1, 8),
        (4, 2, 33, 280, False, 2.0),
    ],
    ids=str,
)
def test_paged_attention_over_prefill_and_decode(cpu, reference, shape):
    attention = attention_of(*shape)
    steps = [(300, 1, 31), (1, 1, 2), (270, 40, 1), (1, 1, 1)]  # rows of three sequences
    width = (attention.num_heads + 2 * attention.num_kv_heads) * attention.head_dim
    inputs = [torch.randn(sum(step), width) * 1.5 for step in steps]
    blocks = random.Random(0).sample(range(120), 120)

    def run(k):
        cache, starts = k.allocate_kv_cache(attention, 120), [0, 0, 0]
        for step, qkv in zip(steps, inputs, strict=True):
            spans = [Span(starts[i], rows, blocks[i::3]) for i, rows in enumerate(step)]
            yield k.attention(as_activations(k, qkv), cache, k.build_metadata(spans))
            starts = [span.start + span.length for span in spans]

    for fast, plain in zip(run(cpu), run(reference), strict=True):
        assert_close(fast, plain)


def attend_in_chunks(attention, qkv, k, chunks):
    cache, starts = k.allocate_kv_cache(attention, 19), np.cumsum([0, *chunks]).tolist()
    spans = [Span(start, length, range(19)) for start, length in zip(starts, chunks, strict=False)]
    inputs = (as_activations(k, chunk) for chunk in qkv.to(torch.float32).split(chunks))
    outputs = (k.attention(x, cache, k.build_metadata([span])) for x, span in zip(inputs, spans, strict=True))
    return torch.cat(list(map(k.to_torch, outputs)))


@pytest.mark.parametrize(("kv_dtype", "tolerance"), [(torch.float16, 1e-3), (torch.int8, 2e-2)])
@pytest.mark.parametrize("shape", [(9, 3, 64), (4, 2, 33, 280, False, 2.0)], ids=str)
def test_a_narrow_kv_cache_rounds_as_the_reference_does_in_any_chunks(reference, shape, kv_dtype, tolerance):
    attention = attention_of(*shape)
    qkv = torch.randn(300, attention.q_size + 2 * attention.kv_size)
    run = partial(attend_in_chunks, attention, qkv)

    ours, exact = run(CpuKernels(2, kv_dtype=kv_dtype), [300]), run(reference, [300])
    assert torch.equal(ours, run(CpuKernels(1, kv_dtype=kv_dtype), [7, 1, 291, 1]))
    assert 1e-5 < (ours - exact).norm() / exact.norm() < tolerance
    rounded = run(ReferenceKernels(reference.device, torch.float32, kv_dtype), [100, 200])
    assert (ours - rounded).norm() / exact.norm() < tolerance / 20


@pytest.mark.parametrize("shape", [(9, 3, 64), (4, 2, 33, 280, False, 2.0), (2, 1, 576, 70, True)], ids=str)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_the_default_kv_cache_is_as_precise_as_float16_in_any_chunks(reference, shape, has_sinks):
    attention = replace(attention_of(*shape), sinks=torch.randn(shape[0]) if has_sinks else None)
    qkv = torch.randn(300, attention.q_size + 2 * attention.kv_size)
    qkv[:, -attention.kv_size :] *= torch.logspace(-2, 2, 300)[torch.randperm(300), None]
    run = partial(attend_in_chunks, attention, qkv)

    ours, exact = run(CpuKernels(2, kv_dtype=FAST_KV_DTYPE), [300]), run(reference, [300])
    assert torch.equal(ours, run(CpuKernels(1, kv_dtype=FAST_KV_DTYPE), [7, 1, 291, 1]))
    assert ((ours - exact).norm(dim=1) / exact.norm(dim=1)).mean() < 1e-3


@pytest.mark.parametrize("size", [0, 1e-6, 1, 6e4])
def test_the_default_kv_cache_takes_the_largest_sums_at_any_size(size):
    attention = AttentionSpec(1, 1, 256, scale=1e-9)
    outputs = attend_in_chunks(
        attention, torch.full((64, 768), size), CpuKernels(1, kv_dtype=FAST_KV_DTYPE), [64]
    )
    torch.testing.assert_close(outputs, torch.full((64, 256), float(size)), rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.float16, torch.int8, FAST_KV_DTYPE])
def test_nan_reaches_its_own_output_and_not_the_blocks_next_user(kv_dtype):
    cpu = CpuKernels(2, kv_dtype=kv_dtype)
    cache, metadata = cpu.allocate_kv_cache(attention_of(2, 1, 8), 1), cpu.build_metadata([Span(0, 10, [0])])
    for poisoned in (slice(0, 16), slice(16, 24), slice(24, 32)):  # queries, keys, values
        qkv = np.ones((10, 32), np.float32)
        qkv[:, poisoned] = np.nan
        assert np.isnan(cpu.attention(qkv, cache, metadata)).all()
    clean = cpu.attention(np.ones((3, 32), np.float32), cache, cpu.build_metadata([Span(0, 3, [0])]))
    assert np.allclose(clean, 1, rtol=2**-14 if kv_dtype == torch.int16 else 1e-5)  # it rounds the weights


@pytest.mark.slow
@pytest.mark.skipif(
    platform.machine() != "x86_64" or "NUMBA_CPU_NAME" in os.environ, reason="runs once, on x86"
)
def test_the_same_holds_with_256_bit_vectors():
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__], env=os.environ | avx2, capture_output=True
    )
    assert run.returncode == 0, run.stdout.decode()


@pytest.mark.parametrize("spec", [ScanSpec(2, True), ScanSpec(1, False)], ids=["delta rule", "Mamba-2"])
@pytest.mark.parametrize("rate", [1e-3, 1, 1e3])
def test_a_scan_in_chunks_equals_one_by_token_and_takes_fewer_calls_than_tokens(cpu, reference, spec, rate):
    slots = [[NO_STATE, *[0] * 70, *[1] * 400], [2, *[3] * 129], [4, 5]]
    spans = [Span(7 * (each[0] != NO_STATE), len(each) - 1, range(16), state_slots=each) for each in slots]
    shapes = (600, 2 * spec.num_key_heads * 16 + 4 * 20), (600, 4 + 4 * spec.delta_rule), (6, 4, 16, 20)
    qkv, gates, states = (torch.randn(shape) / 2 for shape in shapes)
    parameters = torch.rand(3, 4) * torch.tensor([[rate], [1], [1]])

    def run(k):
        *inputs, state = (as_activations(k, each) for each in (qkv, 6 * gates, parameters, states))
        return k.recurrent_scan(*inputs, state, spec, k.build_metadata(spans)), state

    with torch.profiler.profile() as profile:
        plain = run(reference)
    for fast_output, plain_output in zip(run(cpu), plain, strict=True):
        assert_close(fast_output, plain_output)
    assert sum(event.name == "aten::matmul" for event in profile.events()) < len(qkv) / 4
