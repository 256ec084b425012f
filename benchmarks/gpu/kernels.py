"""Each Triton kernel against the reference, at one decoder's shape."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from app.kernels.interface import AttentionSpec
from benchmarks.gpu.results import Check
from benchmarks.gpu.setting import Setting


def examine(fields: dict[str, Any], folder: Path, setting: Setting) -> Iterator[Check]:
    from app.kernels.cuda import CudaKernels, selfcheck  # they import Triton, which `--runtime auto` can lack

    heads = fields["num_attention_heads"]
    attention = AttentionSpec(heads, fields["num_key_value_heads"], fields["hidden_size"] // heads)
    errors = selfcheck.errors(
        CudaKernels(setting.device, setting.dtype), attention, fields["intermediate_size"]
    )
    for kernel, error in errors.items():
        yield Check.at_most(f"kernel: {kernel}", float(error), selfcheck.tolerance(setting.dtype))
