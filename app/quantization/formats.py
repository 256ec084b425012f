"""The formats that weights are held in. They are independent of the types of activations and the KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor


class WeightFormat(NamedTuple):
    """The numeric format of a weight matrix in memory. The kernels choose the layout."""

    dtype: torch.dtype  # of the tensor that holds the weights
    bits: int  # per weight, not counting scales
    group_size: int = 0  # consecutive inputs of one output that share a float32 scale; 0 if not quantised

    def quantize(self, groups: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """Return the nearest integers, and a symmetric scale for each group. The groups lie along `dim`."""
        scales = groups.abs().amax(dim=dim, keepdim=True).float() / (2 ** (self.bits - 1) - 1)
        return (groups / scales.clamp(min=1e-30)).round(), scales


INT8 = WeightFormat(torch.int8, bits=8, group_size=64)
QUANTIZED_FORMATS = {"int8": INT8}  # by the config's `quantization`
FLOAT_FORMATS = {
    dtype: WeightFormat(dtype, torch.finfo(dtype).bits)
    for dtype in (torch.float32, torch.float16, torch.bfloat16)
}
