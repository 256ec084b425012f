"""The few operations that a decoder is made of: once in plain torch, once compiled for the CPU."""

import torch

from app.config import GeneratorConfig
from app.devices import pick_device, pick_dtype
from app.errors import LoadError
from app.kernels.interface import Kernels
from app.kernels.reference import ReferenceKernels


def kernels_for(config: GeneratorConfig, threads: int) -> Kernels:
    device = pick_device(config)
    return pick_kernels(device, pick_dtype(config, device), threads, config.quantization == "int8")


def pick_kernels(device: torch.device, dtype: torch.dtype, threads: int, int8: bool = False) -> Kernels:
    if device.type == "cpu" and dtype == torch.float32:
        from app.kernels.cpu import CpuKernels  # importing it compiles code

        torch.set_num_threads(1)  # two pools of spinning threads would fight over the cores
        return CpuKernels(threads, int8)
    if int8:
        raise LoadError("`quantization: int8` needs `device: cpu` and float32 arithmetic.")
    torch.set_num_threads(threads)
    return ReferenceKernels(device, dtype)
