"""Chooses DeepSeek-V4's kernels for a backend. Those in Triton must first agree with those in torch."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from app.kernels.compressed import CompressedKernels, EntryCache, StreamGates, entry_dtype
from app.kernels.compressed_layout import entries_per_block
from app.kernels.interface import NO_STATE, Kernels, Span

# The first step leaves a snapshot in mid-prompt. In the second, which is padded, a sequence goes on from that
# snapshot, and another has a draft token.
_STEPS = (
    [
        Span(0, 19, [3, 1], None, (), [NO_STATE, *[0] * 16, *[1] * 3]),
        Span(0, 3, [2], None, (), [NO_STATE, 2, 2, 2]),
    ],
    [
        Span(16, 1, [3, 4], None, (), [0, 3]),
        Span(19, 2, [3, 1], None, (), [1, 1, 4]),
        Span(3, 2, [2], None, (), [2] * 3),
    ],
)
_SLOTS, _RATIO, _WINDOW, _TOP_K = 5, 4, 18, 3


class HeadSizes(NamedTuple):
    """The heads of a model's attention, and of its indexer."""

    heads: int
    dim: int
    index_heads: int
    index_dim: int


def compressed_kernels_for(kernels: Kernels, sizes: HeadSizes) -> CompressedKernels:
    if kernels.name == "numba":
        from app.kernels.cpu.compressed import CpuCompressedKernels  # importing it compiles code

        return CpuCompressedKernels(cast(Any, kernels))
    if kernels.name == "triton":
        try:
            return _checked_triton_kernels(kernels, sizes)
        except Exception as error:  # a small GPU may lack the shared memory
            kernels.warnings.append(
                f"Compressed attention fell back from Triton to the much slower torch: {error}"
            )
    return CompressedKernels()


def _checked_triton_kernels(kernels: Kernels, sizes: HeadSizes) -> CompressedKernels:
    from app.kernels.cuda.compressed import CudaCompressedKernels
    from app.kernels.cuda.selfcheck import tolerance

    triton, limit = (
        CudaCompressedKernels(),
        tolerance(kernels.activation_dtype, entry_dtype(kernels.kv_dtype)),
    )
    actual = sample_outputs(triton, kernels, sizes, kernels.activation_dtype)
    for name, true in sample_outputs(CompressedKernels(), kernels, sizes, torch.float32).items():
        if not ((actual[name] - true).norm(dim=1) <= limit * true.norm(dim=1)).all():
            raise ValueError(f"in the self-check, its {name} is off the reference.")
    return triton


def sample_outputs(
    tested: CompressedKernels, kernels: Kernels, sizes: HeadSizes, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Run every kernel on random inputs in `dtype`, which are the same in any."""
    generator, (heads, dim, index_heads, index_dim) = torch.Generator().manual_seed(0), sizes

    def random(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return (torch.randn(shape, generator=generator) * 16).round().div(16).to(kernels.device, dtype)

    def floats(*shape: int) -> Tensor:
        return random(*shape, dtype=torch.float32)

    count = _SLOTS * entries_per_block(kernels.block_size, _RATIO)
    keys, entries = (
        EntryCache(random(count, width, dtype=entry_dtype(kernels.kv_dtype)), _RATIO, count)
        for width in (index_dim, dim)
    )
    window, ring, bias = (
        floats(_SLOTS, _WINDOW, dim),
        floats(_SLOTS, 2 * _RATIO, 4 * dim),
        floats(_RATIO, 2 * dim),
    )
    gates = StreamGates(floats(24, 32) / 4, floats(24), floats(24), 4, 20, 1e-6, 1e-6)
    outputs = {"hyper-connection": tested.read_streams(random(2, 32), gates)[1]}
    for phase, spans in zip(("prefill", "decode"), _STEPS, strict=True):
        rows = sum(span.length for span in spans)
        layout = tested.layout(kernels, spans, kernels.build_metadata(spans))
        outputs[f"pooling in {phase}"] = tested.compress(random(rows, 4 * dim), ring, bias, layout)
        tested.store(random(rows, index_dim), keys, layout)
        tested.store(random(rows, dim), entries, layout)
        chosen = tested.select(
            random(rows, index_heads, index_dim), random(rows, index_heads), keys, _TOP_K, layout
        )
        q, kv = random(rows, heads, dim), random(rows, dim)
        y = tested.attention(q, kv, window, entries, chosen, floats(heads), layout)
        outputs[f"attention in {phase}"] = y.flatten(1)
    return outputs
