"""Estimates a model's memory from its tensor table. The weights' figure is a lower bound."""

import platform
import re
from collections import Counter
from typing import Any, Literal, NamedTuple, Self

from app.config import BackendConfig, GeneratorConfig
from app.sources.tensor_table import TensorEntry, TensorTable

KEPT_GGUF_TYPES = re.compile(r"Q[2-6]_[01K]|Q8_0|IQ\d_\w+|MXFP4")  # the others are widened to float16
_LAYER = re.compile(r"(?:^|\.)(?:layers?|blk|h)\.(\d+)\.")
_NOT_LOADED = re.compile(r"vision|visual|audio|projector|connector|(^|\.)mtp\.")  # or only on first use
_HEAD = re.compile(r"(^|\.)lm_head\.|^(output|head)\.")
_SCALES = re.compile(r"scale|zero|absmax|quant_|g_idx|SCB|weight_shape")
_FLOAT_BITS = {"F16": 16, "BF16": 16, "F32": 32, "float16": 16, "bfloat16": 16, "float32": 32}
_QUANTIZED_BITS = {"int8": 8.5, "int4": 4.56}  # of int4's smallest matrices
_ROUNDED_BITS = 12.5 if platform.machine() in ("x86_64", "AMD64") else 32  # of floats, under `fast` on a CPU


class _Kind(NamedTuple):
    """Tensors that are alike in where and how they are held."""

    layer: int  # an embedding counts to the first, and an LM head to the last
    is_expert: bool
    holds: Literal["floats", "codes", "scales", "other"]  # the first two are matrices
    bits: float  # of a value in the file


class _Backend(NamedTuple):
    """How the kernels that `kernels_for` would choose hold a model."""

    name: Literal["numba", "triton", "torch"]
    float_bits: int  # of activations
    is_fast: bool
    quantization: str | None

    @classmethod
    def of(cls, config: BackendConfig, on_gpu: bool) -> Self:
        runtime, is_fast = getattr(config, "runtime", "auto"), config.arithmetic == "fast"
        is_cpu = not on_gpu and config.device != "mps"
        float_bits = _FLOAT_BITS.get(config.dtype, 16 if is_fast and not is_cpu else 32)
        rest = float_bits, is_fast, getattr(config, "quantization", None)
        if is_cpu and runtime == "auto" and (is_fast or float_bits == 32):
            return cls("numba", *rest)
        return cls("triton" if on_gpu and runtime != "torch" else "torch", *rest)

    @property
    def kv_bits(self) -> int:
        return 16 if self.name == "numba" and self.is_fast else self.float_bits

    def bits(self, kind: _Kind) -> float:
        """Return the bits of a value in memory."""
        if kind.holds == "other":
            return min(kind.bits, self.float_bits)
        if kind.holds == "scales":
            return 0 if self.name == "torch" or self.quantization else min(kind.bits, 16)
        if self.quantization:
            return _QUANTIZED_BITS[self.quantization]
        if self.name == "numba":
            return min(kind.bits, _ROUNDED_BITS) if self.is_fast and kind.holds == "floats" else kind.bits
        if self.name == "torch" or kind.holds == "floats":
            return self.float_bits
        return max(kind.bits, 4 if kind.bits <= 5 else 8)  # a code on a GPU; Q4_1 has 5 bits with its scales


class Footprint:
    """The memory that one checkpoint takes under any settings."""

    def __init__(self, table: TensorTable, is_generator: bool) -> None:
        self.config: dict[str, Any] = table.config | (table.config.get("text_config") or {})
        self.num_layers: int = self.config.get("num_hidden_layers") or 0
        self._code_bits = _code_bits(self.config.get("quantization_config") or {})
        self._values = Counter[_Kind]()
        has_head = is_generator and not self.config.get("tie_word_embeddings")
        for tensor in table.tensors:
            layer = int(found[1]) if (found := _LAYER.search(tensor.name)) else None
            is_head = layer is None and bool(_HEAD.search(tensor.name))
            if not (
                _NOT_LOADED.search(tensor.name)
                or (layer or 0) >= (self.num_layers or float("inf"))  # it predicts further tokens
                or (is_head and not has_head)
                or (self.config.get("is_encoder_decoder") and "decoder." in tensor.name)
            ):
                self._add(tensor, max(0, self.num_layers - 1) if is_head else layer or 0)

    def _add(self, tensor: TensorEntry, layer: int) -> None:
        holds: Literal["floats", "codes", "scales", "other"] = "other"
        values, bits = tensor.numel, 8 * tensor.nbytes / max(1, tensor.numel)
        if "quantization_config" in self.config and _SCALES.search(tensor.name.rpartition(".")[2]):
            holds = "scales"
        elif len(tensor.shape) < 2 or tensor.name.endswith("bias"):
            holds = "other"
        elif tensor.type in _FLOAT_BITS:
            holds = "floats"
        elif "gguf_architecture" in self.config and not re.fullmatch(r"I\d+", tensor.type):
            holds, bits = ("codes", bits) if KEPT_GGUF_TYPES.fullmatch(tensor.type) else ("floats", 16)
        elif tensor.type == "I8" and self.config.get("expert_dtype") == "fp4":  # two to a byte
            holds, values, bits = "codes", 2 * values, 4
        elif tensor.type.startswith(("F8", "I8")):
            holds = "codes"
        elif tensor.type in ("I32", "U8") and "quantization_config" in self.config:  # several to an element
            holds, values, bits = "codes", 8 * tensor.nbytes // self._code_bits, self._code_bits
        is_expert = ".experts." in tensor.name or (len(tensor.shape) > 2 and "conv" not in tensor.name)
        self._values[_Kind(layer, is_expert, holds, bits)] += values

    def weight_bytes(self, config: BackendConfig, on_gpu: bool, layers: range | None = None) -> int:
        """Return the least that the weights take, or those of some layers."""
        others, experts = (self.bytes_of(config, on_gpu, layers, experts) for experts in (False, True))
        budget = config.expert_cache_gb if isinstance(config, GeneratorConfig) else None
        return others + (min(experts, int(budget * 2**30)) if budget else experts)

    def bytes_of(self, config: BackendConfig, on_gpu: bool, layers: range | None, experts: bool) -> int:
        """Return the size of either all experts or all other weights."""
        kinds = (k for k in self._values if k.is_expert == experts and (layers is None or k.layer in layers))
        backend = _Backend.of(config, on_gpu)
        return int(sum(self._values[kind] * backend.bits(kind) for kind in kinds) / 8)

    def kv_bytes_per_token(self, config: GeneratorConfig, on_gpu: bool) -> int:
        """Return a token's keys and values if every attention layer keeps them, or 0 if that is not known."""
        if (
            self.config.get("model_type") == "deepseek_v4"
            or self.config.get("gguf_architecture") == "deepseek4"
        ):
            return 0  # it compresses most of them
        backend = _Backend.of(config, on_gpu)
        bits = {"int8": 8, "float16": 16}.get(config.kv_cache_dtype) or backend.kv_bits
        copies = 1 if self.config.get("kv_lora_rank") and backend.name != "numba" else 2
        try:
            return copies * self._key_size() * bits // 8
        except (KeyError, TypeError, ZeroDivisionError):  # its config has other keys
            return 0

    def _key_size(self) -> int:
        """Return the length of a token's keys in all layers."""
        model, heads = self.config, self.config["num_attention_heads"]
        if rank := model.get("kv_lora_rank"):
            kv_heads, size = 1, rank + model["qk_rope_head_dim"]
        else:
            kv_heads = model.get("num_key_value_heads") or heads
            size = model.get("head_dim") or model["hidden_size"] // heads
        if isinstance(kv_heads, list):  # for each layer
            return int(sum(kv_heads) * size)
        layers = self.num_layers // model.get("full_attention_interval", 1)
        if types := model.get("layer_types"):
            layers = sum("attention" in each and "linear" not in each for each in types)
        return int(layers * kv_heads * size)


def _code_bits(quantization: dict[str, Any]) -> int:
    """Return the bits of the codes that a checkpoint packs into integers, or the most if they differ."""
    groups = (quantization.get("config_groups") or {}).values()
    widths = [(each.get("weights") or {}).get("num_bits") for each in groups] + [quantization.get("bits")]
    return int(max(filter(None, widths), default=4))
