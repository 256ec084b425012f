"""Which device a model runs on, and in what arithmetic."""

from contextvars import ContextVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from app.config import BackendConfig
from app.errors import LoadError

IN_USERS_PROCESS = ContextVar("in_users_process", default=False)  # whose settings are not ours to change


def pick_device(config: BackendConfig) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if config.device == "auto":
        return torch.device(next(name for name, present in available.items() if present))
    if not available[config.device]:
        hint = " Give the deployment `num_gpus` in `ray_actor_options`." if config.device == "cuda" else ""
        raise LoadError(f"`device: {config.device}` is not available to this replica.{hint}")
    return torch.device(config.device)


def pick_dtype(config: BackendConfig, device: torch.device) -> torch.dtype:
    """The type of activations. Most CPUs only emulate half precision, so they default to float32."""
    if config.dtype != "auto":
        return {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}[config.dtype]
    if device.type == "cpu":
        return torch.float32
    native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native_bf16 else torch.float16


def set_torch_threads(count: int) -> None:
    if not IN_USERS_PROCESS.get():
        torch.set_num_threads(count)


def upload(values: ArrayLike, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Without waiting for a GPU to finish its work, as a copy from pageable memory would."""
    host = torch.from_numpy(np.asarray(values)).to(dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
