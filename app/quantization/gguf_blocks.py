"""Translates llama.cpp's block types into `QuantizedTensor`s, without changing any weight."""

from collections.abc import Callable

import gguf
import numpy as np
import torch
from gguf.quants import IQ2_XXS, IQ4_NL, Q4_K
from numpy.typing import NDArray
from torch import Tensor

from app.quantization.formats import E2M1, Matrix, QuantizedTensor, WeightFormat, split_bits
from app.quantization.grids import grid_named

# Each function takes `[blocks, bytes]`, and returns the format, and each block's codes and fields.
Decoded = tuple[WeightFormat, Tensor, dict[str, Tensor]]
_IQ4_LEVELS = tuple(map(float, IQ4_NL.kvalues))
_WITH_PARITY = torch.tensor(list(IQ2_XXS.ksigns), dtype=torch.uint8)  # seven signs determine the eighth


def read_blocks(data: NDArray[np.uint8], type_name: str, out_features: int) -> Matrix:
    """Return the matrix that a tensor's bytes hold. A type that is not in `DECODERS` becomes float16."""
    ggml_type = gguf.GGMLQuantizationType[type_name]
    if type_name not in DECODERS:
        return torch.from_numpy(gguf.dequantize(data.reshape(out_features, -1), ggml_type)).half()
    _, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    form, codes, fields = DECODERS[type_name](torch.from_numpy(data).view(-1, block_bytes))
    codes = codes.reshape(out_features, -1)
    by_row = {name: values.reshape(out_features, -1) for name, values in fields.items()}
    return QuantizedTensor(form, codes, by_row, codes.shape[1])


def _half(two_bytes: Tensor) -> Tensor:
    return two_bytes.flatten().clone().view(torch.float16)


def _spread(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpack codes. Each `run` of bytes has that many in its lowest bits, the next above them, and so on."""
    return split_bits(packed.unflatten(1, (-1, run)), bits, dim=2).flatten(1)


def _legacy(blocks: Tensor, bits: int, has_offset: bool) -> Decoded:
    """Decode Q4_0, Q4_1, Q5_0 or Q5_1."""
    scale, offset, fifth_bits, nibbles = blocks.split([2, 2 * has_offset, 4 * (bits - 4), 16], dim=1)
    codes = _spread(nibbles, 4, 16)
    if bits == 5:
        codes |= _spread(fifth_bits, 1, 1) << 4
    if has_offset:
        fields = {"scales": _half(scale), "offsets": _half(offset)}
        return WeightFormat(bits, 32, shift="offsets"), codes, fields
    return WeightFormat(bits, 32, zero=2 ** (bits - 1)), codes, {"scales": _half(scale)}


def _q8_0(blocks: Tensor) -> Decoded:
    return WeightFormat(8, 32, zero=128), blocks[:, 2:] ^ 128, {"scales": _half(blocks[:, :2])}


def _with_minimums(form: WeightFormat, codes: Tensor, scales: Tensor, mins: Tensor, units: Tensor) -> Decoded:
    """Finish a K-quant whose groups each subtract a minimum. `units` holds the block's two floats."""
    fields = {"scales": scales.to(torch.int8), "offsets": -mins.to(torch.int8)}
    fields |= {"block_scales": _half(units[:, :2]), "block_offsets": _half(units[:, 2:])}
    return form._replace(shift="offsets", block_size=256), codes, fields


def _q2_k(blocks: Tensor) -> Decoded:
    pairs, codes, units = blocks.split([16, 64, 4], dim=1)
    return _with_minimums(WeightFormat(2, 16), _spread(codes, 2, 32), pairs & 15, pairs >> 4, units)


def _q3_k(blocks: Tensor) -> Decoded:
    high, low, low_scales, high_scales, unit = blocks.split([32, 64, 8, 4, 2], dim=1)
    scales = (_spread(low_scales, 4, 8) | _spread(high_scales, 2, 4) << 4).to(torch.int8) - 32
    codes = _spread(low, 2, 32) | _spread(high, 1, 32) << 2
    return WeightFormat(3, 16, zero=4, block_size=256), codes, {"scales": scales, "block_scales": _half(unit)}


def _q4_or_q5_k(blocks: Tensor, bits: int) -> Decoded:
    units, packed, fifth_bits, nibbles = blocks.split([4, 12, 32 * (bits - 4), 128], dim=1)
    scales, minimums = map(torch.from_numpy, Q4_K.get_scale_min(packed.numpy()))
    codes = _spread(nibbles, 4, 32)
    if bits == 5:
        codes |= _spread(fifth_bits, 1, 32) << 4
    return _with_minimums(WeightFormat(bits, 32), codes, scales, minimums, units)


def _q6_k(blocks: Tensor) -> Decoded:
    low, high, scales, unit = blocks.split([128, 64, 16, 2], dim=1)
    codes = _spread(low, 4, 64) | _spread(high, 2, 32) << 4
    fields = {"scales": scales.view(torch.int8), "block_scales": _half(unit)}
    return WeightFormat(6, 16, zero=32, block_size=256), codes, fields


def _iq4_nl(blocks: Tensor) -> Decoded:
    form = WeightFormat(4, 32, codebook=_IQ4_LEVELS)
    return form, _spread(blocks[:, 2:], 4, 16), {"scales": _half(blocks[:, :2])}


def _iq4_xs(blocks: Tensor) -> Decoded:
    unit, high_scales, low_scales, nibbles = blocks.split([2, 2, 4, 128], dim=1)
    scales = (_spread(low_scales, 4, 1) | _spread(high_scales, 2, 1) << 4).to(torch.int8) - 32
    form = WeightFormat(4, 32, block_size=256, codebook=_IQ4_LEVELS)
    return form, _spread(nibbles, 4, 16), {"scales": scales, "block_scales": _half(unit)}


def _mxfp4(blocks: Tensor) -> Decoded:
    scales = blocks[:, 0].view(torch.float8_e8m0fnu).bfloat16()
    form = WeightFormat(4, 32, scale_dtype="bfloat16", codebook=E2M1)
    return form, _spread(blocks[:, 1:], 4, 16), {"scales": scales}


def _on_grid(name: str, indices: Tensor, signs: Tensor | None, halved: Tensor, unit: Tensor) -> Decoded:
    """Finish an IQ1, IQ2 or IQ3 type. Each group's scale is `2 * halved + 1`."""
    fields = {
        "indices": indices.short(),
        "scales": 2 * halved.to(torch.int8) + 1,
        "block_scales": _half(unit),
    }
    form = WeightFormat.on_grid(name, 256 // halved.shape[1])
    return form, grid_named(name).codes(indices, signs), fields


def _bit_fields(packed: Tensor, dtype: torch.dtype, widths: list[int]) -> list[Tensor]:
    """Read bytes as words, and return each word's fields of some widths, lowest first."""
    words = packed.flatten().clone().view(dtype).view(len(packed), -1)
    return [words >> sum(widths[:index]) & 2**width - 1 for index, width in enumerate(widths)]


def _in_turn(fields: list[Tensor]) -> Tensor:
    return torch.stack(fields, dim=2).flatten(1)


def _xxs(name: str, unit: Tensor, indices: Tensor, words: Tensor) -> Decoded:
    """Decode IQ2_XXS or IQ3_XXS, which have a word with each group's signs and scale."""
    *signs, scales = _bit_fields(words, torch.int32, [7, 7, 7, 7, 4])
    return _on_grid(name, indices, _WITH_PARITY[_in_turn(signs)], scales, unit)


def _iq2_xxs(blocks: Tensor) -> Decoded:
    indices, words = blocks[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    return _xxs("IQ2_XXS", blocks[:, :2], indices.flatten(1), words)


def _iq2_xs(blocks: Tensor) -> Decoded:
    unit, words, scales = blocks.split([2, 64, 8], dim=1)
    indices, signs = _bit_fields(words, torch.int16, [9, 7])
    return _on_grid("IQ2_XS", indices, _WITH_PARITY[signs.int()], _spread(scales, 4, 1), unit)


def _iq2_s(blocks: Tensor) -> Decoded:
    unit, low, signs, high, scales = blocks.split([2, 32, 32, 8, 8], dim=1)
    return _on_grid("IQ2_S", low | _spread(high, 2, 1).short() << 8, signs, _spread(scales, 4, 1), unit)


def _iq3_s(blocks: Tensor) -> Decoded:
    unit, low, high, signs, scales = blocks.split([2, 64, 8, 32, 4], dim=1)
    return _on_grid("IQ3_S", low | _spread(high, 1, 1).short() << 8, signs, _spread(scales, 4, 1), unit)


def _iq1_s(blocks: Tensor) -> Decoded:
    unit, low, words = blocks.split([2, 32, 16], dim=1)
    *high, scales, is_lowered = _bit_fields(words, torch.int16, [3, 3, 3, 3, 3, 1])
    return _on_grid(
        "IQ1_S", low | _in_turn([each | is_lowered << 3 for each in high]) << 8, None, scales, unit
    )


def _iq1_m(blocks: Tensor) -> Decoded:
    low, high, words = blocks.split([32, 16, 8], dim=1)
    *scales, nibbles = _bit_fields(words, torch.int16, [3, 3, 3, 3, 4])
    unit = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).to(torch.uint8)
    return _on_grid("IQ1_M", low | _spread(high, 4, 1).short() << 8, None, _in_turn(scales), unit)


DECODERS: dict[str, Callable[[Tensor], Decoded]] = {
    "Q4_0": lambda blocks: _legacy(blocks, 4, has_offset=False),
    "Q4_1": lambda blocks: _legacy(blocks, 4, has_offset=True),
    "Q5_0": lambda blocks: _legacy(blocks, 5, has_offset=False),
    "Q5_1": lambda blocks: _legacy(blocks, 5, has_offset=True),
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda blocks: _q4_or_q5_k(blocks, 4),
    "Q5_K": lambda blocks: _q4_or_q5_k(blocks, 5),
    "Q6_K": _q6_k,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": lambda blocks: _xxs("IQ3_XXS", *blocks.split([2, 64, 32], dim=1)),
    "IQ3_S": _iq3_s,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
# Raise a type's version, which is otherwise 1, when its bytes come to give other numbers. These were float16.
READER_VERSIONS = {name: 2 for name in DECODERS if name.startswith(("IQ1", "IQ2", "IQ3"))}
