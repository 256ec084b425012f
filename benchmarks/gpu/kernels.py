"""Each Triton kernel against the reference, and quantised products against cuBLAS, at a decoder's shape."""

from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from app.kernels.interface import AttentionSpec, Kernels, Span
from app.quantization.formats import E2M1, QuantizedTensor, WeightFormat
from benchmarks.gpu.results import Check, Figure, Result
from benchmarks.gpu.setting import Setting
from benchmarks.gpu.timing import timed

COPIES = 6
FORMATS = {
    "Q4_K": WeightFormat(4, 32, shift="offsets", block_size=256),
    "AWQ": WeightFormat(4, 128, shift="zero_points"),
    "MXFP4": WeightFormat(4, 32, scale_dtype="bfloat16", codebook=E2M1),
    "Q8_0": WeightFormat(8, 32, zero=128),
}


def examine(fields: dict[str, Any], folder: Path, setting: Setting) -> Iterator[Result]:
    from app.kernels.cuda import CudaKernels, selfcheck  # they import Triton, which `--runtime auto` can lack

    heads = fields["num_attention_heads"]
    head_dim = fields.get("head_dim") or fields["hidden_size"] // heads
    attention = AttentionSpec(heads, fields["num_key_value_heads"], head_dim)
    errors = selfcheck.errors(
        CudaKernels(setting.device, setting.dtype), attention, fields["intermediate_size"]
    )
    for kernel, error in errors.items():
        yield Check.at_most(f"kernel: {kernel}", float(error), selfcheck.tolerance(setting.dtype))


def time_products(fields: dict[str, Any], folder: Path, setting: Setting) -> Iterator[Result]:
    from app.kernels.cuda import CudaKernels, selfcheck

    for name, form in FORMATS.items():
        error = selfcheck.quantized_error(form, setting.device, setting.dtype)
        yield Check.at_most(f"kernel: {name} product", error, selfcheck.tolerance(setting.dtype))
        weight = QuantizedTensor.random(form, fields["intermediate_size"], fields["hidden_size"])
        yield from _speed_ups(name, weight, CudaKernels(setting.device, setting.dtype), setting)


def _speed_ups(name: str, weight: QuantizedTensor, kernels: Kernels, setting: Setting) -> Iterator[Figure]:
    """Time products of one MLP matrix, in decode and in prefill, against its dequantised form.

    They are replayed as a graph, as in a decode step, and take turns on more copies than the cache holds.
    """
    from app.kernels.cuda.graphs import graph_capturer

    copies, metadata = COPIES if setting.on_gpu else 1, kernels.build_metadata([Span(0, 1, [0])])
    originals = [kernels.pack_weight(each) for each in (weight, weight.dequantize())]
    packed = [[deepcopy(each) for _ in range(copies)] for each in originals]

    def seconds(x: Any, matrices: list[Any]) -> list[float]:
        replay = graph_capturer(setting.device)(
            lambda: [kernels.linear(x, each, metadata) for each in matrices * copies]
        )
        return timed(lambda _: replay(), tuple, setting)

    for rows in (1, 64, 4096) if setting.on_gpu else (1,):  # the interpreter only shows that this runs
        x = kernels.pack_vector(torch.randn(rows, weight.in_features))
        ours, floats = (seconds(x, matrices) for matrices in packed)
        yield Figure(
            f"{name} product of {rows} rows, times cuBLAS",
            [b / a for a, b in zip(ours, floats, strict=False)],
        )
