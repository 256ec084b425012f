"""Quantises one layer with each format's own library.

Each function takes a weight. It returns the layer's tensors, the checkpoint's `quantization_config`, and the
weight as that library dequantises it.
"""

import sys
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace

import pytest
import torch


def bitsandbytes_4bit(weight, **options):
    from bitsandbytes import functional

    packed, state = functional.quantize_4bit(weight, **options)
    tensors = {"weight": packed} | {
        f"weight.{name}": each for name, each in state.as_dict(packed=True).items()
    }
    return tensors, {"quant_method": "bitsandbytes"}, functional.dequantize_4bit(packed, state)


def bitsandbytes_int8(weight):
    from bitsandbytes import functional

    codes, scales, _ = functional.int8_vectorwise_quant(weight.half())
    tensors = {"weight": codes, "SCB": scales, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return tensors, {"quant_method": "bitsandbytes"}, functional.int8_vectorwise_dequant(codes, scales)


def compressed_tensors(weight, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = torch.nn.Sequential(layer := _linear(weight.bfloat16()))
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}))
    rows, groups = (*layer.weight_scale.shape, 1)[:2]
    tiles = weight.unflatten(0, (rows, -1)).unflatten(2, (groups, -1))
    overall = {}
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = overall["global_scale"] = generate_gparam(weight.min(), weight.max())
    ranges = (each.view_as(layer.weight_scale) for each in (tiles.amin((1, 3)), tiles.amax((1, 3))))
    scales, zeros = calculate_qparams(*ranges, layer.quantization_scheme.weights, **overall)
    layer.weight_scale.data.copy_(scales)
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data.copy_(zeros)

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: each.clone() for name, each in layer.state_dict().items()}
    compressor.decompress_model(model)
    return tensors, compressor.quantization_config.model_dump(mode="json"), layer.weight.data


def transformers_fp8(weight):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(32, 128)))
    saved = Fp8Quantize(quantizer)._quantize_one("layer.weight", weight)
    tensors = {name.removeprefix("layer."): each for name, each in saved.items()}
    restored = Fp8Dequantize(quantizer)._dequantize_one(tensors["weight"], tensors["weight_scale_inv"])
    return tensors, quantizer.quantization_config.to_dict(), restored


def gptqmodel(weight, bits, reorder=False, version=1):
    pytest.importorskip("gptqmodel", reason="GPTQModel needs a newer torch than constraints.txt has")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    order = torch.randperm(weight.shape[1]) if reorder else torch.arange(weight.shape[1])
    rounded, scales, zeros = round_asymmetrically(weight[:, order], bits)
    layer = TorchLinear(bits, 64, False, reorder, weight.shape[1], len(weight))
    groups = (order.argsort() // 64).int()
    layer.pack_original(_linear(rounded[:, order.argsort()]), scales, zeros, groups)
    layer.optimize = lambda *_: None  # it would start torch.compile
    layer.post_init()
    restored = layer.dequantize_weight().T
    if version == 1:
        convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
    config = {"quant_method": "gptq", "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
    return {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales", "g_idx")}, config, restored


def autoawq(weight):
    if not (package := sys.modules.get("awq") or find_spec("awq")):
        pytest.skip("AutoAWQ is not installed")
    if "awq" not in sys.modules:  # its `__init__` imports models that today's transformers lacks
        sys.modules["awq"] = module_from_spec(package)
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    rounded, scales, zeros = round_asymmetrically(weight, 4)
    layer = WQLinear_GEMM.from_linear(_linear(rounded), 4, 64, scales=scales.T, zeros=zeros.T)
    restored = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 64).T
    return layer.state_dict(), {"quant_method": "awq", "version": "gemm"}, restored


def round_asymmetrically(weight, bits):
    """Return the rounded weight, and the scale and the zero of each 64 inputs."""
    groups, top = weight.unflatten(1, (-1, 64)), 2**bits - 1
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True)
    scales = ((high - low) / top).half().float()
    zeros = (-low / scales).round().clamp(0, top)
    rounded = (((groups / scales).round() + zeros).clamp(0, top) - zeros) * scales
    return rounded.flatten(1), scales[..., 0], zeros[..., 0]


def _linear(weight):
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    layer.weight.data = weight.clone()
    return layer
