"""The few operations that a decoder is made of: in plain torch, compiled for the CPU, and in Triton."""

import torch

from app.config import GeneratorConfig
from app.devices import pick_device, pick_dtype, set_torch_threads
from app.errors import LoadError
from app.kernels.interface import Attention, Kernels
from app.kernels.reference import ReferenceKernels

COMMON_SHAPE = Attention(heads=4, kv_heads=2, head_dim=64)


def kernels_for(config: GeneratorConfig, threads: int, shape: Attention = COMMON_SHAPE) -> Kernels:
    device = pick_device(config)
    int8 = config.quantization == "int8"
    return pick_kernels(device, pick_dtype(config, device), threads, int8, config.runtime, shape)


def pick_kernels(
    device: torch.device,
    dtype: torch.dtype,
    threads: int,
    int8: bool = False,
    runtime: str = "auto",
    shape: Attention = COMMON_SHAPE,
) -> Kernels:
    """The Triton kernels must first prove themselves on attention of this `shape`."""
    if runtime == "auto" and device.type == "cpu" and dtype == torch.float32:
        from app.kernels.cpu import CpuKernels  # importing it compiles code

        set_torch_threads(1)  # two pools of spinning threads would fight over the cores
        return CpuKernels(threads, int8)
    if int8:
        raise LoadError("`quantization: int8` needs `device: cpu`, `runtime: auto` and float32 arithmetic.")
    set_torch_threads(threads)
    reference = ReferenceKernels(device, dtype)
    if runtime == "triton" or (runtime == "auto" and device.type == "cuda"):
        try:
            return _triton(device, dtype, shape)
        except Exception as error:  # Triton may be missing, lack a C compiler, or not know the card
            reference.warnings.append(f"Generation fell back from Triton to the much slower torch: {error}")
    return reference


def _triton(device: torch.device, dtype: torch.dtype, shape: Attention) -> Kernels:
    from triton import knobs

    from app.kernels.cuda import CudaKernels, selfcheck

    if device.type != "cuda" and not knobs.runtime.interpret:
        raise LoadError(f"its kernels need a CUDA device, and this is {device.type}.")
    kernels = CudaKernels(device, dtype)
    for name, error in selfcheck.errors(kernels, shape, inner=shape.heads * shape.head_dim).items():
        if not error <= selfcheck.tolerance(dtype):
            raise LoadError(f"in the self-check, its {name} is {error:.2%} off the reference.")
    return kernels
