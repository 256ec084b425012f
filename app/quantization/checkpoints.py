"""Translates the quantised layers of safetensors checkpoints into `QuantizedTensor`s.

Each reader takes the tensors that it uses out of one layer's, which are named without the layer's prefix.
Activations are never quantised as a checkpoint asks, so their scales are not read.
"""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from app.quantization.formats import E2M1, GROUP_SIZES, QuantizedTensor, WeightFormat, dtype_name, split_bits

Tensors = dict[str, Tensor]
Config = dict[str, Any]  # the checkpoint's `quantization_config`
Shape = tuple[int, int]  # out_features, in_features

ACTIVATION_TENSORS = {
    "activation_scale",
    "input_scale",
    "input_zero_point",
    "input_global_scale",
    "input_scale_ub",
}
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight outputs


def read_layer(tensors: Tensors, config: Config, shape: Shape) -> QuantizedTensor:
    """Return a layer's weight, or raise a ValueError that says what is wrong with its tensors."""
    try:
        weight = _READERS[config.get("quant_method", "bitsandbytes")](tensors, config, shape)
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from None
    except (IndexError, RuntimeError) as error:
        raise ValueError(f"its tensors do not fit the shape {list(shape)}: {error}") from None
    if unused := tensors.keys() - ACTIVATION_TENSORS:
        raise ValueError(f"its tensor '{min(unused)}' would go unused")
    return weight


def _gptq(tensors: Tensors, config: Config, shape: Shape) -> QuantizedTensor:
    packed, scales = tensors.pop("qweight").T, tensors.pop("scales").T
    bits, words = 32 * packed.shape[1] // shape[1], tensors.pop("qzeros")  # bits may differ between layers
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2") or bits not in (2, 3, 4, 8) or packed.dtype != torch.int32:
        raise ValueError(f"it is '{layout}' with {bits} bits, not gptq or gptq_v2 with 2, 3, 4 or 8 in int32")
    # The first version stores one less than each zero. GPTQModel subtracts from whole words, which borrows.
    if layout == "gptq" and bits != 3:
        words = words + sum(1 << shift for shift in range(0, 32, bits))
    zeros = _unpack(words, bits, shape[0]).T
    if layout == "gptq" and bits == 3:
        zeros = (zeros + 1) & 7
    codes = _unpack(packed, bits, shape[1])
    return _from_integers(codes, bits, scales, zeros, shape, tensors.pop("g_idx", None))


def _awq(tensors: Tensors, config: Config, shape: Shape) -> QuantizedTensor:
    if str(config.get("version") or "gemm").lower() != "gemm" or config.get("bits", 4) != 4:
        raise ValueError("only AWQ's 4-bit GEMM layout is known")

    def unpack(name: str) -> Tensor:
        return _unpack(tensors.pop(name), 4, shape[0]).view(-1, 8)[:, _AWQ_ORDER].view(-1, shape[0]).T

    return _from_integers(unpack("qweight"), 4, tensors.pop("scales").T, unpack("qzeros"), shape)


def _compressed_tensors(tensors: Tensors, config: Config, shape: Shape) -> QuantizedTensor:
    tensors.pop("weight_shape", None)
    weight = tensors.pop("weight_packed" if "weight_packed" in tensors else "weight")
    scales, zeros = tensors.pop("weight_scale"), tensors.pop("weight_zero_point", None)
    if weight.dtype == torch.uint8:  # MXFP4 or NVFP4
        if "weight_global_scale" in tensors:
            scales = scales.float() / tensors.pop("weight_global_scale")
        codes = split_bits(weight, 4).flatten(1)
        return _grouped(WeightFormat(4, 0, codebook=E2M1), codes, {"scales": scales}, shape)
    if weight.dtype.is_floating_point:
        if zeros is not None and zeros.float().any():
            raise ValueError("its floats have zero points")
        schemes = [group.get("weights") or {} for group in config.get("config_groups", {}).values()]
        block = next(filter(None, (scheme.get("block_structure") for scheme in schemes)), None)
        return _from_fp8(weight, scales, block, shape)

    bits = 32 * weight.shape[1] // shape[1] if weight.dtype == torch.int32 else 8
    codes = _unpack(weight, bits, shape[1]) if weight.dtype == torch.int32 else weight.view(torch.uint8) ^ 128
    if zeros is not None:  # if they are packed, it is along the outputs
        is_packed = zeros.dtype == torch.int32
        zeros = _unpack(zeros.T, bits, shape[0]).T if is_packed else zeros.int() + 2 ** (bits - 1)
    return _from_integers(codes, bits, scales, zeros, shape, tensors.pop("weight_g_idx", None))


def _fp8(tensors: Tensors, config: Config, shape: Shape) -> QuantizedTensor:
    if tensors["weight"].dtype == torch.int8 and tensors["weight"].shape[1] * 2 == shape[1]:  # MXFP4 experts
        tensors["weight"] = tensors["weight"].view(torch.uint8)
        return _compressed_tensors(tensors, config, shape)
    scales = tensors.pop("weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale")
    return _from_fp8(tensors.pop("weight"), scales, config.get("weight_block_size"), shape)


def _bitsandbytes(tensors: Tensors, config: Config, shape: Shape) -> QuantizedTensor:
    weight = tensors.pop("weight")
    if "SCB" in tensors:  # LLM.int8
        if tensors.pop("weight_format", torch.tensor(0)).item():
            raise ValueError("its weights are in the layout of one kind of GPU")
        return _from_integers(weight.view(torch.uint8) ^ 128, 8, tensors.pop("SCB") / 127, None, shape)

    name = next((name for name in tensors if ".quant_state." in name), "weight.quant_state")
    state, scales = json.loads(tensors.pop(name).numpy().tobytes()), tensors.pop("weight.absmax")
    if tuple(state["shape"]) != shape:
        raise ValueError(f"its shape is {state['shape']}, not {list(shape)}")
    if "nested_offset" in state:  # the scales are quantised too
        units = tensors.pop("weight.nested_absmax").repeat_interleave(state["nested_blocksize"])
        levels = tensors.pop("weight.nested_quant_map")[scales.int()]
        scales = levels * units[: len(scales)] + state["nested_offset"]
    # Its groups run through the flattened matrix, so they may span the end of a row.
    group_size = math.gcd(state["blocksize"], shape[1])
    scales = scales.repeat_interleave(state["blocksize"] // group_size)[: math.prod(shape) // group_size]
    codes = split_bits(weight.view(torch.uint8).flatten(), 4).flip(-1).view(shape)
    form = WeightFormat(4, 0, codebook=tuple(tensors.pop("weight.quant_map").tolist()))
    return _grouped(form, codes, {"scales": scales.view(shape[0], -1)}, shape)


_READERS: dict[str, Callable[[Tensors, Config, Shape], QuantizedTensor]] = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": _compressed_tensors,  # gpt-oss's experts are packed in the same way
}


def _unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Return the first `count` codes of each row, which is a stream of bits from the lowest up."""
    packed = words.contiguous().view(torch.uint8)
    if not 2 <= bits <= 8:
        raise ValueError(f"its codes would have {bits} bits")
    if 8 % bits == 0:
        return split_bits(packed, bits).flatten(1)[:, :count]
    stream = np.unpackbits(packed.numpy(), axis=1, count=count * bits, bitorder="little")
    return torch.from_numpy(np.packbits(stream.reshape(-1, count, bits), axis=2, bitorder="little"))[..., 0]


def _from_integers(
    codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, shape: Shape, groups: Tensor | None = None
) -> QuantizedTensor:
    """Build a weight of `scales * (codes - zeros)`. `groups` gives each input's group, in any order."""
    middle, fields = 2 ** (bits - 1), {"scales": scales}
    form = WeightFormat(bits, 0, zero=middle)
    if zeros is not None and (zeros != middle).any():
        form = WeightFormat(bits, 0, zero=middle if bits > 4 else 0, shift="zero_points")
        fields["zero_points"] = (zeros.int() - form.zero).to(torch.int8)
    if groups is None or (groups < 0).all():
        return _grouped(form, codes, fields, shape)

    ordered, order = groups.long().sort(stable=True)
    size = int((groups == 0).sum())
    if not torch.equal(ordered, torch.arange(shape[1]) // size):
        raise ValueError("its groups differ in size")
    if torch.equal(ordered, groups.long()):
        return _grouped(form, codes, fields, shape, size)
    return _grouped(form, codes[:, order], fields, shape, size, order)


def _from_fp8(weight: Tensor, scales: Tensor, block: list[int] | None, shape: Shape) -> QuantizedTensor:
    if weight.dtype != torch.float8_e4m3fn:
        raise ValueError(f"its weights are {dtype_name(weight.dtype)}, not float8_e4m3fn")
    form, size = WeightFormat(8, 0, float_dtype="float8_e4m3fn"), None
    if block and scales.ndim == 2 and len(scales) < shape[0] and scales.numel() > 1:
        scales, size = scales.repeat_interleave(block[0], dim=0)[: shape[0]], block[1]
    return _grouped(form, weight.view(torch.uint8), {"scales": scales}, shape, size)


def _grouped(
    form: WeightFormat,
    codes: Tensor,
    fields: Tensors,
    shape: Shape,
    size: int | None = None,
    order: Tensor | None = None,
) -> QuantizedTensor:
    """Give a format a group size that the kernels have, repeating the fields of any larger groups.

    A field has one value, one for each row, or one for each group of `size` inputs.
    """
    if codes.shape != shape:
        raise ValueError(f"its shape is {list(codes.shape)}, not {list(shape)}")
    if fields["scales"].dtype == torch.uint8:  # the exponents of powers of two
        fields["scales"] = fields["scales"].view(torch.float8_e8m0fnu)
    if fields["scales"].itemsize == 1:
        fields["scales"] = fields["scales"].bfloat16()
    fields = {name: each.reshape(len(each) if each.ndim else 1, -1) for name, each in fields.items()}
    count = fields["scales"].shape[1]
    if size is None:  # a last group may be short
        size = shape[1] // count if shape[1] % count == 0 else 2 ** math.ceil(math.log2(shape[1] / count))
    dividing = [each for each in GROUP_SIZES if size % each == 0] or [GROUP_SIZES[-1]] * (count == 1)
    if not dividing or count != -(-shape[1] // size):
        raise ValueError(f"it has {count} groups of {size} inputs, and a group needs a multiple of 16")
    form = form._replace(group_size=dividing[0], scale_dtype=dtype_name(fields["scales"].dtype))
    owners = torch.arange(0, shape[1], form.group_size) // size
    fields = {name: each.expand(shape[0], count)[:, owners] for name, each in fields.items()}
    return QuantizedTensor(form, F.pad(codes, (0, -shape[1] % form.group_size)), fields, shape[1], order)
