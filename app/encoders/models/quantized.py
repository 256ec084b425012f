"""Moves an encoder's linear layers onto the CPU kernels, with int8 weights."""

import threading

import torch
from torch import Tensor, nn

from app.config import EncoderConfig
from app.errors import LoadError
from app.kernels.interface import PackedWeight
from app.quantization.quantizers import INT8, round_to_nearest

_GROUP_SIZE = 128
_MIN_OUTPUTS = 64  # a narrower layer is a head, which is cheap and sensitive to rounding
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


def quantize_linear_layers(model: nn.Module, config: EncoderConfig, device: torch.device) -> None:
    """Replace a model's linear layers, if its config has a `quantization`."""
    if not config.quantization:
        return
    if device.type != "cpu" or config.dtype not in ("auto", "float32"):
        raise LoadError("An encoder's `quantization: int8` needs `device: cpu` and float32.")
    from app.kernels.cpu import CpuKernels  # importing it compiles code

    kernels = CpuKernels(threads=1, fast=True)
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and layer.out_features >= _MIN_OUTPUTS:
            weight, bias = (
                round_to_nearest(layer.weight.data, INT8._replace(group_size=_GROUP_SIZE)),
                layer.bias,
            )
            model.set_submodule(
                name, PackedLinear(kernels.pack_weight(weight, None if bias is None else bias.data))
            )
