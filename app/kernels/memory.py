"""Measures, limits and releases memory. Importing this module does not import torch."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import psutil

CUDA_CONTEXT_BYTES = 3 * 2**28  # the GPU memory that a process takes besides what torch allocates
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def limit_gpu_memory(share: float) -> None:
    """Limit this process to a share of the GPU's memory. Ray counts fractional GPUs but enforces none."""
    import torch

    if torch.cuda.is_available():
        _, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(max(0.0, min(share, 1) - CUDA_CONTEXT_BYTES / total))


def gpu_share_bytes(share: float) -> int | None:
    """Return what `limit_gpu_memory` would leave of the largest GPU here, or None if there is none."""
    import torch

    sizes = [torch.cuda.get_device_properties(i).total_memory for i in range(torch.cuda.device_count())]
    return max(0, int(min(share, 1) * max(sizes)) - CUDA_CONTEXT_BYTES) if sizes else None


def available_gpu_bytes() -> int | None:
    """Return what is left under `limit_gpu_memory`, or None if no limit is set, as in a user's program."""
    import torch

    if (fraction := torch.cuda.get_per_process_memory_fraction()) == 1:
        return None
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return min(free, int(fraction * total) - torch.cuda.memory_reserved())


def device_memory_bytes(device: str) -> int:
    """Return the memory that a CUDA device has free, or else all that this machine or container has."""
    if device == "cuda":
        import torch

        return torch.cuda.mem_get_info()[0]
    limits = [psutil.virtual_memory().total]
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # without a limit, it says "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def keep_freed_memory() -> None:
    """Make glibc reuse a step's activations. It would unmap them, and fault their pages in for each layer."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, 2**25)
        set_option(_M_TRIM_THRESHOLD, 2**26)


def trim_heap() -> None:
    """Return freed heap memory to the system. glibc keeps what lies between blocks still in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def return_memory(may_be_frozen: bool = True) -> None:
    """Return the host and GPU memory of a dropped model to the system. A replica freezes what it loads."""
    if may_be_frozen:
        gc.unfreeze()
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    trim_heap()


def weight_nbytes(weights: object) -> int:
    """Return the bytes of all tensors and arrays in nested dataclasses and containers, counting each once."""
    return sum(dict(_buffers(weights)).values())


def _buffers(value: Any) -> Iterator[tuple[int, int]]:
    """Yield the address and size of each buffer."""
    if hasattr(value, "untyped_storage"):  # a torch tensor
        yield value.untyped_storage().data_ptr(), value.untyped_storage().nbytes()
    elif hasattr(value, "ctypes"):  # a NumPy array
        yield value.ctypes.data, value.nbytes
    elif is_dataclass(value):
        yield from _buffers(vars(value))
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _buffers(item)
