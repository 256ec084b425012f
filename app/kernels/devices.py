"""Chooses the device that a model runs on, and the dtype of its activations."""

from contextvars import ContextVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from app.config import BackendConfig
from app.errors import LoadError

IN_USERS_PROCESS = ContextVar("in_users_process", default=False)  # then torch's settings are the user's


def pick_device(config: BackendConfig) -> torch.device:
    """Return the configured device. `auto` takes the first of CUDA, MPS and the CPU that is available."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if config.device == "auto":
        return torch.device(next(name for name, present in available.items() if present))
    if not available[config.device]:
        hint = " Give the deployment `num_gpus` in `ray_actor_options`." if config.device == "cuda" else ""
        raise LoadError(f"`device: {config.device}` is not available to this replica.{hint}")
    return torch.device(config.device)


def overflows_float16(model_type: str) -> bool:
    """Return whether the trained models of an architecture have activations beyond float16's range."""
    return "gemma" in model_type or "t5" in model_type


def pick_dtype(config: BackendConfig, device: torch.device, model_type: str = "") -> torch.dtype:
    """Return the dtype of activations. Most CPUs only emulate half precision, so they default to float32."""
    if config.dtype != "auto":
        return {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}[config.dtype]
    if device.type == "cpu" or config.arithmetic == "exact":
        return torch.float32
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    if not overflows_float16(model_type):
        return torch.float16
    return torch.bfloat16 if device.type == "mps" else torch.float32


def set_torch_threads(count: int) -> None:
    """Set the size of torch's thread pool, unless we run as a library inside the user's program."""
    if not IN_USERS_PROCESS.get():
        torch.set_num_threads(count)


def upload(values: ArrayLike, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Copy values to the device through pinned memory, so that the copy does not wait for a busy GPU."""
    host = torch.from_numpy(np.asarray(values)).to(dtype)
    host = host.pin_memory() if device.type == "cuda" else host
    return host.to(device, non_blocking=device.type != "mps")  # MPS could read it after it is freed
