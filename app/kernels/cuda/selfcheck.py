"""Compares each Triton kernel with the reference, on random inputs of a model's own shape."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from app.kernels.cuda.experts import GroupTiles
from app.kernels.cuda.quantized import MAX_FUSED_ROWS, CudaMatrix
from app.kernels.interface import (
    NO_STATE,
    Activation,
    Activations,
    AttentionSpec,
    BatchMetadata,
    Kernels,
    KVCache,
    LoRAHandle,
    LoRALayerWeights,
    RoutingSpec,
    ScanSpec,
    Span,
    rounding_eps,
)
from app.kernels.reference import ReferenceKernels
from app.quantization.formats import QuantizedTensor, WeightFormat

# The first step mixes prefill and decode. The second is pure decode, which a CUDA graph replays.
STEPS = (((0, 70), (0, 1), (0, 18)), ((70, 1), (1, 1), (18, 1)))  # the start and length of each span
MAX_MODEL_LEN = 80
NUM_EXPERTS = 3
ROUTING = RoutingSpec(3, sigmoid=True, scale=2.0, num_groups=4, top_groups=2)
WIDE_HEADS = AttentionSpec(2, 1, 272, values_are_keys=True)  # as in latent attention
BLOCK_TABLES = ([7, 2, 5, 0, 3], [1], [6, 4])
STEERING = ((0.5, -2.0), (), (0.0, 1.0))  # each span's scales for two directions


def tolerance(*dtypes: torch.dtype) -> float:
    """Return the largest relative error that passes, given the types of activations and KV cache.

    Rounding costs about one `eps`, or a few dozen in float32. A wrong kernel is off by far more.
    """
    return max(4 * rounding_eps(*dtypes), 1e-4)


def errors(kernels: Kernels, spec: AttentionSpec, intermediate_size: int) -> dict[str, float]:
    """Return, by kernel, the relative error of its worst row against the reference in float32."""
    reference = ReferenceKernels(
        kernels.device, torch.float32, torch.int8 if kernels.kv_dtype == torch.int8 else None
    )
    dtype = kernels.activation_dtype
    actual, expected = (_outputs(each, spec, intermediate_size, dtype) for each in (kernels, reference))
    return {
        name: float(((actual[name].float() - true).norm(dim=1) / true.norm(dim=1)).max())
        for name, true in expected.items()
    }


@cache
def quantized_error(form: WeightFormat, device: torch.device, dtype: torch.dtype) -> float:
    """Return the relative error of the worst row of a product with random weights of one format."""
    weight = QuantizedTensor.random(form, 40, 2 * max(form.block_inputs, 64))
    uploaded, true = CudaMatrix.upload(weight, device), weight.dequantize().to(device)
    worst = []
    for rows in (3, 40, MAX_FUSED_ROWS + 1):  # each takes another path
        x = torch.randn(rows, weight.in_features, generator=torch.Generator().manual_seed(0)).to(
            device, dtype
        )
        y, expected = x.new_empty(rows, len(true)), x.float() @ true.T
        uploaded.multiply(x, y, add=False)
        worst.append(((y - expected).norm(dim=1) / expected.norm(dim=1)).max())
    return float(torch.stack(worst).max())


@cache
def grouped_error(form: WeightFormat, device: torch.device, dtype: torch.dtype) -> float:
    """Return the same for a product with experts of one format."""
    weight = QuantizedTensor.random(form, NUM_EXPERTS * 40, 2 * max(form.block_inputs, 64))
    true, generator = weight.dequantize().to(device).unflatten(0, (-1, 40)), torch.Generator().manual_seed(0)
    x = torch.randn(20, weight.in_features, generator=generator).to(device, dtype)
    ids, y = torch.randint(NUM_EXPERTS, (20,), generator=generator).to(device), x.new_empty(20, 40)
    CudaMatrix.upload(weight, device).multiply(x, y, False, GroupTiles.from_ids(ids, NUM_EXPERTS))
    expected = (true[ids] @ x.float()[..., None])[..., 0]
    return float(((y - expected).norm(dim=1) / expected.norm(dim=1)).max())


def _outputs(
    k: Kernels, spec: AttentionSpec, intermediate_size: int, dtype: torch.dtype
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*size: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(size, generator=generator) * scale).to(dtype)

    width, qkv_width = spec.q_size, spec.q_size + 2 * spec.kv_size

    def pair(rank: int, start: int, end: int, *groups: int) -> LoRALayerWeights:
        a, b = (
            random(*groups, rank, width, scale=width**-0.5),
            random(*groups, end - start, rank, scale=rank**-0.5),
        )
        return LoRALayerWeights(a, b, 0.75, start)

    weight = k.pack_weight(random(qkv_width, width, scale=width**-0.5), random(qkv_width), linear_id=1)
    experts = k.pack_grouped(random(NUM_EXPERTS, 40, width, scale=width**-0.5), linear_id=2)
    loras = [
        k.pack_lora({1: [pair(8, 0, width), pair(40, width, qkv_width)]}, num_linear_ids=3),
        None,
        k.pack_lora({1: [pair(16, width, qkv_width)], 2: [pair(4, 8, 40, NUM_EXPERTS)]}, num_linear_ids=3),
    ]
    prefill, decode = (k.build_metadata(_spans(step, loras)) for step in STEPS)
    steered = k.build_metadata([Span(0, 1, [0], steering=scales) for scales in STEERING])
    prompt_rows, rows = (sum(length for _, length in step) for step in STEPS)
    phases = {"prefill": (prompt_rows, prefill), "decode": (rows, decode)}

    def in_both_phases(name: str, features: int, run: Callable[[Tensor, BatchMetadata], Tensor]) -> None:
        for phase, (count, metadata) in phases.items():
            outputs[f"{name} in {phase}"] = run(k.pack_vector(random(count, features)), metadata)

    def layer(x: Tensor, metadata: BatchMetadata) -> Tensor:
        return x.copy_(k.linear(x, weight, metadata)[:, -width:])

    def mixture(x: Tensor, metadata: BatchMetadata) -> Activations:
        ids = torch.randint(NUM_EXPERTS, (len(x), 2), generator=generator).to(k.device)
        return k.weighted_sum(k.grouped_linear(x, experts, ids, metadata), floats(len(x), 2), None)

    def attend(kv_cache: KVCache, x: Tensor, metadata: BatchMetadata) -> Activations:
        return k.attention(x, kv_cache, metadata)

    def recur(scan: ScanSpec, state: Tensor, x: Tensor, metadata: BatchMetadata) -> Activations:
        gates, parameters = x[:, : 1 + scan.delta_rule], floats(3, 1).abs() / 4
        return k.recurrent_scan(x, gates, parameters, state, scan, metadata)

    def floats(*size: int) -> Tensor:
        return random(*size).to(k.device, torch.float32)

    x = k.pack_vector(random(rows, width))
    outputs = {
        "rms_norm": k.rms_norm(x, k.pack_vector(random(width)), 1e-5),
        "glu": k.glu(k.pack_vector(random(rows, 2 * intermediate_size))),
        "clamped glu": k.glu(
            k.pack_vector(random(rows, 2 * intermediate_size)), Activation(1.7, 0.1, 1.0, 1.5)
        ),
        "graph": k.capture_graphs(layer, width, MAX_MODEL_LEN)(x.clone(), decode),
        "routing": torch.cat(k.select_experts(k.pack_vector(random(rows, 12)), ROUTING, floats(12)), dim=1),
    }
    in_both_phases("adapters", width, lambda x, metadata: k.linear(x, weight, metadata))
    dora = k.pack_lora({1: [pair(8, 8, width)._replace(dora=random(2, width - 8).float())]}, num_linear_ids=3)
    with_dora = k.build_metadata(_spans(STEPS[1], [dora, None, loras[2]]))
    outputs["DoRA"] = k.linear(x, weight, with_dora, k.pack_vector(random(rows, qkv_width)))
    in_both_phases("experts", width, mixture)
    for name, attention in _variants(spec, random).items():
        kv_cache = k.allocate_kv_cache(attention, sum(map(len, BLOCK_TABLES)))
        features = attention.q_size + attention.kv_parts * attention.kv_size
        in_both_phases(name, features, partial(attend, kv_cache))
    taps, history = floats(5, 24), floats(len(loras), 3, 24)
    in_both_phases("convolution", 24, lambda x, metadata: k.causal_conv(x, taps, history, metadata, True))
    for name, scan in {"delta rule": ScanSpec(1, True), "Mamba-2": ScanSpec(1, False, 0.1, 2.0)}.items():
        in_both_phases(name, 32, partial(recur, scan, floats(len(loras), 1, 8, 16)))
    directions = (x[:2].float() + x[2].float()) / width**0.5  # they overlap `x`, so that projecting shows

    def steer(y: Tensor, metadata: BatchMetadata) -> Tensor:
        if metadata.steering is not None:
            k.steer(y, directions, metadata, project=True)
            k.steer(y, directions, metadata, project=False)
        return -y  # so that no graph is empty

    outputs["steering"] = k.capture_graphs(steer, width, MAX_MODEL_LEN, len(directions))(x.clone(), steered)
    return outputs


def _spans(step: Sequence[tuple[int, int]], loras: list[LoRAHandle]) -> list[Span]:
    return [
        Span(
            start,
            length,
            BLOCK_TABLES[i],
            loras[i],
            state_slots=[i if start else NO_STATE, *[i] * length],
            rope_offset=-(start // 4),
        )
        for i, (start, length) in enumerate(step)
    ]


def _variants(spec: AttentionSpec, random: Callable[..., Tensor]) -> dict[str, AttentionSpec]:
    angles = random(MAX_MODEL_LEN, spec.head_dim // 2).float()
    whole, half = (torch.cat([each.cos(), each.sin()], dim=1) for each in (angles, angles[:, ::2]))
    normed = replace(spec, cos_sin=half, qk_norm=random(2, spec.head_dim), eps=1e-6)
    return {
        "attention": replace(spec, cos_sin=whole),
        "attention with wide heads": WIDE_HEADS,
        "attention with all options": replace(
            normed, sliding_window=24, softcap=5.0, sinks=random(spec.num_heads)
        ),
    }
