"""Chooses the kernel backend for a generator's config."""

import torch

from app.config import GeneratorConfig
from app.errors import LoadError
from app.kernels.devices import pick_device, pick_dtype, set_torch_threads
from app.kernels.interface import DEFAULT_ATTENTION_SPEC, AttentionSpec, Kernels
from app.kernels.reference import ReferenceKernels


def kernels_for(
    config: GeneratorConfig, threads: int, spec: AttentionSpec = DEFAULT_ATTENTION_SPEC, model_type: str = ""
) -> Kernels:
    """Return the fastest backend that the config allows. Triton must first pass a self-check on `spec`."""
    device, runtime = pick_device(config), config.runtime
    dtype = pick_dtype(config, device, model_type)
    kv_dtype = None if config.kv_cache_dtype == "auto" else getattr(torch, config.kv_cache_dtype)
    is_cpu, is_fast = runtime == "auto" and device.type == "cpu", config.arithmetic == "fast"
    if is_cpu and (dtype == torch.float32 or is_fast):
        from app.kernels.cpu import CpuKernels  # importing it compiles code
        from app.kernels.cpu.kv_blocks import FAST_KV_DTYPE

        set_torch_threads(1)  # two pools of spinning threads would fight over the cores
        expert_cache_bytes = int(config.expert_cache_gb * 2**30) if config.expert_cache_gb else None
        kv_dtype = kv_dtype or (FAST_KV_DTYPE if is_fast else torch.float32)
        return CpuKernels(threads, is_fast, kv_dtype, expert_cache_bytes)
    if config.expert_cache_gb:
        raise LoadError(
            "`expert_cache_gb` needs the compiled CPU kernels: `device: cpu`, `runtime: auto`, and either "
            "float32 or `arithmetic: fast`."
        )
    set_torch_threads(threads)
    reference = ReferenceKernels(device, dtype, kv_dtype)
    if is_cpu:
        reference.warnings.append(
            f"With `dtype: {config.dtype}` and `arithmetic: exact`, a CPU runs the much slower torch "
            "kernels. Remove either."
        )
    if runtime == "triton" or (runtime == "auto" and device.type == "cuda"):
        try:
            return _checked_triton_kernels(device, dtype, reference.kv_dtype, spec)
        except Exception as error:  # Triton may be missing, lack a C compiler, or not support the GPU
            reference.warnings.append(f"Generation fell back from Triton to the much slower torch: {error}")
    elif config.quantization:
        raise LoadError(
            f"`quantization: {config.quantization}` needs the Triton kernels, or on a CPU "
            "`runtime: auto` and either float32 or `arithmetic: fast`."
        )
    return reference


def _checked_triton_kernels(
    device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype, spec: AttentionSpec
) -> Kernels:
    from triton import knobs

    from app.kernels.cuda import CudaKernels, selfcheck

    if device.type != "cuda" and not knobs.runtime.interpret:
        raise LoadError(f"its kernels need a CUDA device, and this is {device.type}.")
    kernels = CudaKernels(device, dtype, kv_dtype)
    for name, error in selfcheck.errors(kernels, spec, intermediate_size=spec.q_size).items():
        if not error <= selfcheck.tolerance(dtype, kv_dtype):
            raise LoadError(f"in the self-check, its {name} is {error:.2%} off the reference.")
    return kernels
