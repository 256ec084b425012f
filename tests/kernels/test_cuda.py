"""The Triton kernels against the torch ones."""

import random
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoConfig

from tests.kernels.triton_device import DEVICE, DTYPES  # isort: skip (it skips the module where there is no Triton)

from app.config import GeneratorConfig
from app.engine.model_runner import checkpoint_kernels
from app.kernels import selection
from app.kernels.cuda import CudaKernels, attention, graphs, selfcheck
from app.kernels.cuda.metadata import BUCKETS, CudaMetadata, max_table_size
from app.kernels.cuda.quantized import CudaMatrix
from app.kernels.interface import NO_STATE, AttentionSpec, LoRALayerWeights, RoutingSpec, ScanSpec, Span
from app.kernels.reference import ReferenceKernels
from app.kernels.selection import kernels_for
from app.quantization.formats import QuantizedTensor, StoredMatrix
from tests.kernels.formats import FORMATS
from tests.kernels.test_cpu import attention_of

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
SMALL = AttentionSpec(2, 1, 16)
TRITON = GeneratorConfig(source="unused", device=DEVICE.type, dtype="float32", runtime="triton")


@pytest.fixture
def cuda():
    torch.manual_seed(0)
    return CudaKernels(DEVICE, torch.float32)


@pytest.fixture
def reference():
    return ReferenceKernels(DEVICE, torch.float32)


@pytest.fixture(autouse=True)
def few_splits(monkeypatch):
    """The interpreter takes milliseconds for each program."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(attention, "TARGET_PROGRAMS", 12)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kernel_passes_the_self_check(dtype):
    errors = selfcheck.errors(CudaKernels(DEVICE, dtype), AttentionSpec(6, 2, 24), intermediate_size=1100)
    assert max(errors.values()) < selfcheck.tolerance(dtype) / 2, errors


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        (9, 3, 64),
        (4, 4, 6),
        (7, 1, 80, None, True),
        (6, 2, 32, 50),
        (40, 1, 8),
        (4, 2, 33, 130, False, 2.0),
        (3, 1, 576),
    ],
    ids=str,
)
def test_paged_attention_over_prefill_draft_tokens_and_decode(cuda, reference, shape):
    shape = replace(attention_of(*shape), values_are_keys=shape[0] == 3)
    steps = [(100, 1, 31), (1, 1, 2), (45, 20, 1), (1, 1, 1)]  # rows of three sequences
    inputs = [torch.randn(sum(step), shape.q_size + shape.kv_parts * shape.kv_size) for step in steps]
    blocks = random.Random(0).sample(range(30), 30)

    def run(k):
        cache, starts = k.allocate_kv_cache(shape, 30), [0, 0, 0]
        for stale in k.kv_block_views(cache):
            stale.fill_(torch.nan)
        for step, qkv in zip(steps, inputs, strict=True):
            spans = [Span(starts[i], rows, blocks[i::3]) for i, rows in enumerate(step)]
            yield k.attention(k.pack_vector(qkv * 1.5), cache, k.build_metadata(spans))
            starts = [span.start + span.length for span in spans]

    for fast, plain in zip(run(cuda), run(reference), strict=True):
        assert_close(fast, plain)


def pair(rank, dtype, column, columns, inputs=150):
    a, b = torch.randn(rank, inputs) / 12, torch.randn(columns, rank) / rank**0.5
    return LoRALayerWeights(a.to(dtype), b.to(dtype), 0.7, column)


@pytest.mark.parametrize("dora", [None, torch.rand(2, 220) + 0.5], ids=["LoRA", "with DoRA"])
@pytest.mark.parametrize("longest", [2, 40], ids=["decode", "prefill"])
def test_adapters_of_mixed_rank_type_and_target(cuda, reference, longest, dora):
    fused = [
        pair(1, torch.float32, 0, 45),
        pair(16, torch.float16, 45, 220)._replace(dora=dora),
        pair(9, torch.bfloat16, 265, 35),
    ]
    adapters = [{1: fused}, {1: [pair(70, torch.bfloat16, 265, 35)]}, {2: [pair(4, torch.float32, 0, 300)]}]
    rows = [(0, 1), (0, 2), (None, 3), (1, longest), (2, 4), (0, 5)]
    weight, bias = torch.randn(300, 150), torch.randn(300)
    x, residual = (torch.randn(sum(length for _, length in rows), width) for width in (150, 300))

    def run(k, add):
        loras = {None: None} | {
            index: k.pack_lora(pairs, num_linear_ids=3) for index, pairs in enumerate(adapters)
        }
        metadata = k.build_metadata([Span(0, length, range(3), loras[index]) for index, length in rows])
        return k.linear(
            k.pack_vector(x),
            k.pack_weight(weight, bias, linear_id=1),
            metadata,
            k.pack_vector(residual) if add else None,
        )

    assert_close(run(cuda, False), run(reference, False))
    assert_close(run(cuda, True), run(reference, True))


@pytest.mark.parametrize(
    ("lengths", "bucket"),
    [([1], 1), ([1] * 3, 4), ([16, 1], 24), ([17], None), ([1] * 256, 256), ([1] * 257, None)],
)
def test_a_decode_step_is_padded_to_the_next_bucket(lengths, bucket):
    metadata = CudaMetadata.from_spans([Span(1000 - length, length, range(70)) for length in lengths], DEVICE)
    assert metadata.bucket == bucket
    assert int((metadata.rows[:, 1] >= 0).sum()) == len(metadata.positions) == sum(lengths)
    assert int(metadata.decode_tiles[:, 1].sum() + metadata.prefill_tiles[:, 1].sum()) == sum(lengths)
    if bucket:
        assert len(metadata.rows) == len(metadata.decode_tiles) == len(metadata.segments) == bucket
        assert len(metadata.table) <= max_table_size(1000)


@pytest.fixture
def captures(monkeypatch):
    """Each graph that is captured, with how often it has been replayed."""
    replays, graph_capturer = [], graphs.graph_capturer

    def counted(capture, work):
        replay, index = capture(work), len(replays)
        replays.append(0)
        return lambda: (replay(), replays.__setitem__(index, replays[index] + 1))

    monkeypatch.setattr(graphs, "graph_capturer", lambda device: partial(counted, graph_capturer(device)))
    return replays


def layer(k, weight, cache):
    matrix = k.pack_weight(weight, linear_id=1)
    return lambda x, metadata: x.add_(k.attention(k.linear(x, matrix, metadata), cache, metadata))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_graphs_serve_later_adapters_and_their_padding_touches_nothing(cuda, reference, captures):
    weight, caches = torch.randn(64, 32) / 6, {k: k.allocate_kv_cache(SMALL, 4) for k in (cuda, reference)}
    layers = {k: k.capture_graphs(layer(k, weight, caches[k]), 32, 16) for k in caches}
    for k, cache in caches.items():
        for stored in k.kv_block_views(cache):
            stored.fill_(7)
    layers[cuda]._x.fill_(torch.nan)

    for position, rank in enumerate([0, 4, 5, 256, 257]):  # no graph has room for the last
        dora = torch.rand(2, 64) if rank == 5 else None
        x, pairs = torch.randn(3, 32), {1: [pair(rank or 1, torch.float32, 0, 64, 32)._replace(dora=dora)]}

        def run(k, x=x, pairs=pairs, position=position, rank=rank):
            lora = k.pack_lora(pairs, num_linear_ids=2) if rank else None
            spans = [Span(position, 1, [block], lora if block == 2 else None) for block in (1, 2, 3)]
            return layers[k](k.pack_vector(x), k.build_metadata(spans))

        assert_close(run(cuda), run(reference))
    assert_close(caches[cuda].keys, caches[reference].keys)
    assert len(captures) == 3 * len(BUCKETS)
    assert sorted(filter(None, captures)) == [1, 1, 2]


def test_a_graph_reads_each_steps_scales_and_another_serves_unsteered_steps(cuda, reference, captures):
    directions = torch.randn(2, 32) / 6

    def steer(k, x, metadata):
        if metadata.steering is not None:
            k.steer(x, directions.to(k.device), metadata, project=True)
        return x

    layers = {k: k.capture_graphs(partial(steer, k), 32, 16, num_directions=2) for k in (cuda, reference)}
    for steering in [(1, 0), (), (-2, 0.5)], [(), (0, 3), ()], [(), (), ()]:
        x, spans = torch.randn(3, 32), [Span(0, 1, [0], steering=scales) for scales in steering]
        assert_close(*(layers[k](k.pack_vector(x), k.build_metadata(spans)) for k in (cuda, reference)))
    assert len(captures) == 6 * len(BUCKETS)
    assert sorted(filter(None, captures)) == [1, 2]


def test_a_failed_capture_leaves_the_kernels_and_a_warning(cuda, monkeypatch):
    def refuse(work):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(graphs, "graph_capturer", lambda device: refuse)
    layers = layer(cuda, torch.randn(64, 32), cuda.allocate_kv_cache(SMALL, 1))
    assert cuda.capture_graphs(layers, 32, 16) is layers
    assert "could not be captured" in cuda.warnings[0]


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_kernel_that_disagrees_falls_back_loudly(monkeypatch, factor):
    class WrongGlu(ReferenceKernels):  # the other kernels are slow in the interpreter, and are checked above
        name = "triton"

        def glu(self, *args):
            return CudaKernels.glu(self, *args) * factor

    monkeypatch.setattr("app.kernels.cuda.CudaKernels", WrongGlu)
    kernels = kernels_for(TRITON, 1, SMALL)
    assert kernels.name == "torch"
    assert "fell back" in kernels.warnings[0] and "glu" in kernels.warnings[0]


def test_a_missing_triton_falls_back_loudly(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    kernels = kernels_for(TRITON, 1)
    assert kernels.name == "torch"
    assert "triton" in kernels.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "shared_kb"), [("75", 64), ("80", 99), ("90", 99)])  # T4; RTX 30
def test_they_compile_for_real_gpus(capability, shared_kb, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    command = [sys.executable, "-m", "tests.kernels.compile_ahead", capability]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    compiled = [line.split() for line in run.stdout.splitlines()]
    names = {"_rms_norm", "_glu", "_rotate_and_store", "_attend", "_merge", "_shrink", "_expand", "_steer"}
    names |= {
        "_select",
        "_sort",
        "_weighted_sum",
        "_convolve",
        "_scan",
        "_multiply",
        "_sum_splits",
        "_dequantize",
    }
    assert {name for name, *_ in compiled} == names
    assert max(int(shared) for _, shared, *_ in compiled) <= shared_kb * 1024
    spilling = [name for name, _, spilled, dtype in compiled if int(spilled) and dtype != "torch.float32"]
    assert not spilling or capability == "75"  # where Triton uses no tensor cores


@pytest.mark.parametrize(
    "name", [name for name in FORMATS if name not in ("int12", "rotated int8")]
)  # a CPU's
def test_a_quantised_product_of_each_format(name):
    assert selfcheck.quantized_error(FORMATS[name], DEVICE, torch.float32) < 1e-5
    assert selfcheck.grouped_error(FORMATS[name], DEVICE, torch.float32) < 1e-5


def test_every_fp8_code_has_its_value():
    form, codes = FORMATS["FP8"], torch.arange(256, dtype=torch.uint8).view(2, 128)
    weight = QuantizedTensor(form, codes, {"scales": torch.ones(2, 1)}, 128)
    rows = CudaMatrix.upload(weight, DEVICE).rows(torch.arange(2, device=DEVICE), torch.float32)
    torch.testing.assert_close(rows.cpu(), weight.dequantize(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("rows", "groups"), [(1, 8), (9, 8), (70, 3), (600, 2)])
def test_experts_and_their_adapters_in_tiles_of_every_height(cuda, reference, rows, groups):
    weights, x = torch.randn(groups, 40, 24), torch.randn(rows, 24)
    ids = torch.randint(groups - 1, (rows, 2)).to(DEVICE) + 1  # nobody chooses the first
    shared_a = LoRALayerWeights(torch.randn(1, 3, 24), torch.randn(groups, 30, 3), 0.5, 10)

    def run(k):
        spans = [Span(0, rows - 1, range(40))] * (rows > 1) + [
            Span(0, 1, [0], k.pack_lora({1: [shared_a]}, 2))
        ]
        return k.grouped_linear(k.pack_vector(x), k.pack_grouped(weights, 1), ids, k.build_metadata(spans))

    assert_close(run(cuda), run(reference))


def test_a_router_that_gives_nan_chooses_real_experts_and_passes_it_on(cuda):
    logits = torch.randn(2, 6).to(DEVICE)
    logits[0, 4] = torch.nan
    for spec in RoutingSpec(2), RoutingSpec(2, sigmoid=True, num_groups=3, top_groups=2):
        ids, weights = cuda.select_experts(logits, spec)
        assert ids.max() < 6
        assert weights.isnan().any(1).tolist() == [True, False]


@pytest.mark.parametrize(
    "spec", [ScanSpec(2, True), ScanSpec(1, False, 0.2, 1.5)], ids=["delta rule", "Mamba-2"]
)
def test_recurrent_layers_leave_their_state_in_every_slot_that_is_asked_for(cuda, reference, spec):
    slots = [[NO_STATE, 0, 0, 1, 1, 1], [2, 2, 3, 4], [5, 6]]  # a snapshot, draft tokens and a cached prefix
    slots += [[NO_STATE, 7], [8, 8]]
    spans = [Span(7 * (each[0] != NO_STATE), len(each) - 1, [0], state_slots=each) for each in slots]
    width = 2 * spec.num_key_heads * 6 + 4 * 20
    shapes = (11, width), (11, 4 + 4 * spec.delta_rule), (4, width), (3, 4), (9, 2, width), (9, 4, 6, 20)
    tensors = [torch.randn(shape) for shape in shapes]

    def run(k):
        x, gates, taps, parameters, history, matrices = map(k.pack_vector, tensors)
        metadata = k.build_metadata(spans)
        qkv = k.causal_conv(x, taps, history, metadata, silu=True)
        return k.recurrent_scan(qkv, 3 * gates, parameters.abs(), matrices, spec, metadata), history, matrices

    assert_close(run(cuda), run(reference))


def test_a_fused_weight_of_mixed_formats_with_a_bias_and_a_residual(cuda, reference):
    q4, q8 = (QuantizedTensor.random(FORMATS[name], 21, 160) for name in ("AWQ", "Q8_0"))
    parts = [replace(q4, order=torch.randperm(160)), torch.randn(5, 160), q8]
    bias, x, residual = torch.randn(47), torch.randn(3, 160).to(DEVICE), torch.randn(3, 47).to(DEVICE)

    def run(k):
        weight = k.load_weight([StoredMatrix(lambda part=part: part) for part in parts], bias)
        metadata = k.build_metadata([Span(0, 3, [0])])
        sums = k.linear(x, weight, metadata), k.linear(x, weight, metadata, residual.clone())
        return *sums, k.embed(weight, [46, 0, 22, 26])

    assert_close(run(cuda), run(reference))
    assert cuda.warnings == []


def test_a_quantised_product_that_disagrees_falls_back_to_floats(cuda, monkeypatch):
    monkeypatch.setattr(selfcheck, "quantized_error", lambda *_: 0.5)
    weight = QuantizedTensor.random(FORMATS["Q4_K"], 4, 256)
    assert_close(cuda.pack_weight(weight).data.cpu(), weight.dequantize())
    assert "4-bit weights is 50.00% off" in cuda.warnings[0]


@pytest.mark.parametrize("kv_dtype", [torch.float16, torch.int8])
@pytest.mark.slow
def test_a_narrow_kv_cache_passes_the_self_check(kv_dtype):
    errors = selfcheck.errors(CudaKernels(DEVICE, torch.float32, kv_dtype), SMALL, intermediate_size=16)
    assert max(errors.values()) < selfcheck.tolerance(kv_dtype) / 2, errors


@pytest.mark.parametrize(
    ("device", "has_bfloat16", "gemma", "llama"),
    [
        ("cuda", True, torch.bfloat16, torch.bfloat16),
        ("cuda", False, torch.float32, torch.float16),
        ("mps", False, torch.bfloat16, torch.float16),
    ],
)
def test_gemma_never_defaults_to_float16(tmp_path, monkeypatch, device, has_bfloat16, gemma, llama):
    monkeypatch.setattr(selection, "pick_device", lambda _: torch.device(device))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    config = GeneratorConfig(source="unused", runtime="torch")
    for model_type, dtype in {"gemma2": gemma, "gemma3": gemma, "gemma4_text": gemma, "llama": llama}.items():
        AutoConfig.for_model(model_type).save_pretrained(tmp_path)
        assert checkpoint_kernels(config, tmp_path, 1).activation_dtype == dtype
