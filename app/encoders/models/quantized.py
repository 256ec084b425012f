"""Moves an encoder's linear layers onto the CPU kernels, with int8 weights or bfloat16 dot products."""

import threading

import torch
from torch import Tensor, nn

from app.config import EncoderConfig
from app.errors import LoadError
from app.kernels.interface import PackedWeight
from app.quantization.quantizers import round_to_bfloat16, round_to_int8

_GROUP_SIZE = 128
_MIN_OUTPUTS = 64  # a narrower layer is a head, which costs little and decides much
_pools = threading.local()  # forward passes run side by side, and a thread pool takes one caller


class PackedLinear(nn.Module):
    """A linear layer on the CPU kernels. Each token is rounded by itself, whatever else is in its batch."""

    def __init__(self, packed: PackedWeight) -> None:
        super().__init__()
        self._packed = packed
        self.weight = torch.empty(0)  # some models read its dtype

    def forward(self, x: Tensor) -> Tensor:
        from app.kernels.cpu.thread_pool import ThreadPool

        if not hasattr(_pools, "pool"):
            _pools.pool = ThreadPool(torch.get_num_threads())
        rows = x.detach().reshape(-1, x.shape[-1]).contiguous().numpy()
        return torch.from_numpy(self._packed.multiply(_pools.pool.state, rows)).view(*x.shape[:-1], -1)


def pack_linear_layers(model: nn.Module, config: EncoderConfig, device: torch.device) -> list[str]:
    """Replace a model's linear layers as its config asks. Return what that adds to its fingerprint."""
    is_supported = device.type == "cpu" and config.dtype in ("auto", "float32")
    if config.quantization and not is_supported:
        raise LoadError("An encoder's `quantization: int8` needs `device: cpu` and float32.")
    if config.rounding and is_supported:
        from app.kernels.cpu import CpuKernels  # importing it compiles code

        kernels = CpuKernels(threads=1, fast=True)
        for name, layer in (
            list(model.named_modules()) if config.quantization or kernels.uses_bfloat16 else ()
        ):
            if type(layer) is nn.Linear and layer.out_features >= _MIN_OUTPUTS:
                weight, bias = layer.weight.data, None if layer.bias is None else layer.bias.data
                rounded = (
                    round_to_int8(weight, _GROUP_SIZE) if config.quantization else round_to_bfloat16(weight)
                )
                model.set_submodule(name, PackedLinear(kernels.pack_weight(rounded, bias)))
    return config.rounding
