"""Each Triton kernel against the reference, and quantised products against cuBLAS, at a decoder's shape."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from app.kernels.interface import AttentionSpec, Kernels, Span
from app.quantization.formats import QuantizedTensor, WeightFormat
from benchmarks.gpu.results import Check, Figure, Result
from benchmarks.gpu.setting import Setting
from benchmarks.gpu.timing import timed

FORMATS = {
    "Q4_K": WeightFormat(4, 32, shift="offsets", block_size=256),
    "AWQ": WeightFormat(4, 128, shift="zero_points"),
    "Q8_0": WeightFormat(8, 32, zero=128),
}


def examine(fields: dict[str, Any], folder: Path, setting: Setting) -> Iterator[Result]:
    from app.kernels.cuda import CudaKernels, selfcheck  # they import Triton, which `--runtime auto` can lack

    heads = fields["num_attention_heads"]
    attention = AttentionSpec(heads, fields["num_key_value_heads"], fields["hidden_size"] // heads)
    errors = selfcheck.errors(
        CudaKernels(setting.device, setting.dtype), attention, fields["intermediate_size"]
    )
    for kernel, error in errors.items():
        yield Check.at_most(f"kernel: {kernel}", float(error), selfcheck.tolerance(setting.dtype))
    for name, form in FORMATS.items():
        error = selfcheck.quantized_error(form, setting.device, setting.dtype)
        yield Check.at_most(f"kernel: {name} product", error, selfcheck.tolerance(setting.dtype))
        weight = QuantizedTensor.random(form, fields["intermediate_size"], fields["hidden_size"])
        yield from _speed_ups(name, weight, CudaKernels(setting.device, setting.dtype), setting)


def _speed_ups(name: str, weight: QuantizedTensor, kernels: Kernels, setting: Setting) -> Iterator[Figure]:
    """Time ten products of one MLP matrix, in decode and in prefill, against its dequantised form."""
    packed = [kernels.pack_weight(each) for each in (weight, weight.dequantize())]
    for rows in (1, 512) if setting.on_gpu else (1,):  # the interpreter only shows that this runs
        x = kernels.pack_vector(torch.randn(rows, weight.in_features))
        metadata, repeats = kernels.build_metadata([Span(0, 1, [0])]), 10 if setting.on_gpu else 1

        def multiply(matrix: Any, x: Any = x, metadata: Any = metadata, repeats: int = repeats) -> None:
            for _ in range(repeats):
                kernels.linear(x, matrix, metadata)

        for matrix in packed:
            multiply(matrix)
        ours, floats = (timed(multiply, lambda matrix=matrix: matrix, setting) for matrix in packed)
        yield Figure(
            f"{name} product of {rows} rows, times cuBLAS",
            [b / a for a, b in zip(ours, floats, strict=False)],
        )
