"""Compares each Triton kernel with the reference, on random numbers in a model's own shape."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from app.kernels.interface import Attention, Kernels, LowRank, Plan, Span
from app.kernels.reference import ReferenceKernels

# The first has a prompt beside a decoding sequence, and the second is one that a graph replays.
STEPS = (((0, 70), (0, 1), (0, 18)), ((70, 1), (1, 1), (18, 1)))  # the start and rows of each span
POSITIONS = 80
BLOCKS = ([7, 2, 5, 0, 3], [1], [6, 4])


def tolerance(dtype: torch.dtype) -> float:
    """Rounding costs about one `eps`, or in float32 a few dozen. A wrong kernel is off by far more."""
    return max(4 * torch.finfo(dtype).eps, 1e-4)


def errors(kernels: Kernels, attention: Attention, inner: int) -> dict[str, float]:
    """By kernel: how far its worst row is off that of the reference in float32, relative to its length."""
    reference = ReferenceKernels(kernels.device, torch.float32)
    ours, theirs = (_outputs(each, attention, inner, kernels.dtype) for each in (kernels, reference))
    return {
        name: float(((ours[name].float() - true).norm(dim=1) / true.norm(dim=1)).max())
        for name, true in theirs.items()
    }


def _outputs(k: Kernels, shape: Attention, inner: int, dtype: torch.dtype) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*size: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(size, generator=generator) * scale).to(dtype)

    width, qkv_width = shape.heads * shape.head_dim, (shape.heads + 2 * shape.kv_heads) * shape.head_dim

    def pair(rank: int, start: int, end: int) -> LowRank:
        a, b = random(rank, width, scale=width**-0.5), random(end - start, rank, scale=rank**-0.5)
        return LowRank(a, b, 0.75, start)

    matrix = k.matrix(random(qkv_width, width, scale=width**-0.5), random(qkv_width), site=1)
    loras = [
        k.lora({1: [pair(8, 0, width), pair(40, width, qkv_width)]}, sites=2),
        None,
        k.lora({1: [pair(16, width, qkv_width)]}, sites=2),
    ]
    prefill, decode = (
        k.plan([Span(*span, blocks, lora) for span, blocks, lora in zip(step, BLOCKS, loras, strict=True)])
        for step in STEPS
    )
    prompt_rows, rows = (sum(length for _, length in step) for step in STEPS)

    def product(x: Tensor, plan: Plan) -> Tensor:
        return x.copy_(k.linear(x, matrix, plan)[:, -width:])

    x = k.vector(random(rows, width))
    outputs = {
        "rms_norm": k.rms_norm(x, k.vector(random(width)), 1e-5),
        "swiglu": k.swiglu(k.vector(random(rows, 2 * inner))),
        "adapters in prefill": k.linear(k.vector(random(prompt_rows, width)), matrix, prefill),
        "adapters in decode": k.linear(x, matrix, decode),
        "graph": k.record(product, width, POSITIONS)(x.clone(), decode),
    }
    for name, attention in _variants(shape, random).items():
        cache = k.kv_cache(attention, sum(map(len, BLOCKS)))
        outputs[f"{name} in prefill"] = k.attend(k.vector(random(prompt_rows, qkv_width)), cache, prefill)
        outputs[f"{name} in decode"] = k.attend(k.vector(random(rows, qkv_width)), cache, decode)
    return outputs


def _variants(shape: Attention, random: Callable[..., Tensor]) -> dict[str, Attention]:
    angles = random(POSITIONS, shape.head_dim // 2).float()
    plain = replace(shape, rotary=torch.cat([angles.cos(), angles.sin()], dim=1))
    normed = replace(plain, qk_norm=random(2, shape.head_dim), eps=1e-6, window=24, softcap=5.0)
    return {"attention": plain, "normed, capped and windowed attention": normed}
