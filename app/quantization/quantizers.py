"""Quantises float weights as the config's `quantization` asks. Each row is rounded without the others."""

import re
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from app.quantization.formats import Matrix, QuantizedTensor, WeightFormat, fuse, rotate

Quantizer = Callable[[Tensor], Matrix]

INT8 = WeightFormat(8, 64, zero=128, scale_dtype="float32")
ROTATED_INT8 = INT8._replace(rotated=True)  # for encoders, whose activations have larger outliers
# Its rounding error is about a quarter of bfloat16's, and a CPU multiplies integers twice as fast as floats.
INT12 = WeightFormat(12, 64, zero=2048, scale_dtype="float32")
_CHUNK_VALUES = 2**20  # a float32 copy of a whole matrix could take gigabytes


def quantizer_for(quantization: str, name: str, in_features: int, num_layers: int) -> Quantizer:
    """Return the quantizer of one matrix. The name of a tied embedding is that of the LM head."""
    if quantization == "int8":
        return partial(round_to_nearest, form=INT8)
    if quantization == "rotated int8":
        return partial(round_to_nearest, form=ROTATED_INT8)
    return partial(_in_chunks, partial(_fit, bits=_int4_bits(name, in_features, num_layers)))


def round_to_nearest(weight: Tensor, form: WeightFormat) -> Matrix:
    """Round to evenly spaced levels, which span the largest magnitude of each group."""

    def round_rows(rows: Tensor) -> QuantizedTensor:
        groups = _groups(rows, form.group_size).to(torch.float32, copy=True)
        if form.rotated:
            groups = rotate(groups, form.group_size) / form.group_size
        scales = groups.abs().amax(dim=2) / (form.zero - 1)
        codes = groups.div_(scales.clamp(min=1e-30)[..., None]).round_().add_(form.zero)
        return QuantizedTensor(form, codes.to(form.code_dtype).flatten(1), {"scales": scales}, rows.shape[1])

    return _in_chunks(round_rows, weight)


def _int4_bits(name: str, in_features: int, num_layers: int) -> int:
    """Return a matrix's bits. Like llama.cpp's Q4_K_M, it spends more where errors cost most.

    Those are the LM head, and half of the value and down projections. Widths that 256 does not divide belong
    to small models, which bear rounding worst.
    """
    layer = int(found[1]) if (found := re.search(r"\.(\d+)\.", name)) else 0
    edge = num_layers // 8
    is_chosen_layer = not edge <= layer < 7 * num_layers // 8 or (layer - edge) % 3 == 2
    is_sensitive = name == "lm_head" or (is_chosen_layer and name.endswith(("v_proj", "down_proj")))
    if in_features % 256:
        return 8 if is_sensitive else 5
    return 6 if is_sensitive else 4


def _fit(weight: Tensor, bits: int) -> QuantizedTensor:
    """Search for each group's best scale and offset, round those to int8, and round the weights to them."""
    from app.quantization.search import GROUP_SIZE, fit_groups  # importing it compiles code

    width = -(-weight.shape[1] // GROUP_SIZE) * GROUP_SIZE
    block_size = max(size for size in range(GROUP_SIZE, 257, GROUP_SIZE) if width % size == 0)
    form = WeightFormat(
        bits, GROUP_SIZE, 2 ** (bits - 1) * (bits > 4), shift="offsets", block_size=block_size
    )
    groups = _groups(weight.float(), GROUP_SIZE)
    scales, offsets = torch.from_numpy(fit_groups(groups.flatten(0, 1).numpy(), 2**bits - 1))

    fields: dict[str, Tensor] = {}
    rounded = []
    for name, values in {"scales": scales, "offsets": offsets + form.zero * scales}.items():
        blocks = values.view(len(weight), -1, block_size // GROUP_SIZE)
        units = (blocks.abs().amax(dim=2, keepdim=True) / 127).clamp(min=2**-24).half()
        multiples = (blocks / units).round_().clamp_(-127, 127)
        fields |= {name: multiples.flatten(1).to(torch.int8), f"block_{name}": units.flatten(1)}
        rounded.append((multiples * units).flatten(1)[..., None])
    levels = (groups - rounded[1]).div_(rounded[0].clamp(min=1e-30)).round_()
    codes = levels.add_(form.zero).clamp_(0, 2**bits - 1).to(torch.uint8)
    return QuantizedTensor(form, codes.flatten(1), fields, weight.shape[1])


def _groups(weight: Tensor, group_size: int) -> Tensor:
    return F.pad(weight, (0, -weight.shape[1] % group_size)).contiguous().view(len(weight), -1, group_size)


def _in_chunks(quantize: Quantizer, weight: Tensor) -> Matrix:
    [whole] = fuse([quantize(chunk) for chunk in weight.split(max(1, _CHUNK_VALUES // weight.shape[1]))])
    return whole
