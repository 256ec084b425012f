"""Compiles, for a GPU that is not there, the very variants of the kernels that real shapes launch.

For each it prints the name, the bytes of shared memory and of spilled registers, and the model's dtype.
"""

import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from app.kernels.cuda import CudaKernels, selfcheck
from app.kernels.interface import AttentionSpec
from tests.kernels.formats import FORMATS

SHAPES = [
    (torch.bfloat16, AttentionSpec(32, 8, 128), 14336),  # Llama-3-8B
    (torch.float16, AttentionSpec(14, 2, 64), 4864),  # Qwen2.5-0.5B
    (torch.float32, AttentionSpec(4, 1, 256), 6912),  # Gemma 3: the widest heads, in the widest type
]
WITHOUT_BFLOAT16 = [(torch.float16, *SHAPES[0][1:]), *SHAPES[1:]]


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return int(re.search(r"STACK:(\d+)", usage)[1])


def main(capability):
    target, launch, compiled = GPUTarget("cuda", capability, 32), triton.JITFunction.run, {}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )

    def only_compile(self, *args, warmup, **options):
        kernel = launch(self, *args, warmup=True, **options)
        assert kernel.asm["cubin"]
        compiled[kernel.hash] = kernel, dtype

    triton.JITFunction.run = only_compile
    for dtype, shape, intermediate_size in SHAPES if capability >= 80 else WITHOUT_BFLOAT16:
        selfcheck.errors(CudaKernels(torch.device("cpu"), dtype), shape, intermediate_size)
    dtype, shape, intermediate_size = SHAPES[1]
    for name in {75: ["Q8_0"], 80: ["AWQ", "NF4"], 89: ["FP8"], 90: ["Q4_K"], 100: ["Q4_K"]}[
        capability
    ]:  # each takes seconds
        selfcheck.quantized_error(FORMATS[name], torch.device("cpu"), dtype)
    if capability == 90:
        selfcheck.grouped_error(FORMATS["MXFP4"], torch.device("cpu"), dtype)
        selfcheck.errors(CudaKernels(torch.device("cpu"), dtype, torch.int8), shape, intermediate_size)
    for kernel, dtype in compiled.values():
        print(kernel.name, kernel.metadata.shared, spilled_bytes(kernel), dtype)


if __name__ == "__main__":
    main(int(sys.argv[1]))
