"""The model registry, which maps a checkpoint's `model_type` to the class that runs it.

To add a family with Llama's layers, subclass `NativeDecoder` in a file of its own and list it here. Every
other architecture falls back to `TransformersModel`.
"""

from pathlib import Path

from transformers import PreTrainedConfig

from app.kernels.interface import Kernels
from app.models.checkpoint import read_config
from app.models.interface import Decoder
from app.models.llama import LlamaModel, MistralModel
from app.models.native import NativeDecoder
from app.models.qwen import Qwen2Model, Qwen3Model
from app.models.transformers.model import TransformersModel

NATIVE_MODELS: dict[str, type[NativeDecoder]] = {
    "llama": LlamaModel,
    "mistral": MistralModel,
    "qwen2": Qwen2Model,
    "qwen3": Qwen3Model,
}


def is_native(config: PreTrainedConfig) -> bool:
    """Return whether a native decoder can run a model with this config."""
    return config.model_type in NATIVE_MODELS and NATIVE_MODELS[config.model_type].supports(config)


def load_decoder(folder: Path, kernels: Kernels, quantization: str | None = None) -> Decoder:
    """Load a whole model: as a native decoder if there is one for it, and otherwise through transformers."""
    config = read_config(folder)
    model_class = NATIVE_MODELS[config.model_type] if is_native(config) else TransformersModel
    return model_class(config, folder, kernels, quantization)


def load_native_decoder(
    folder: Path, kernels: Kernels, layers: range, quantization: str | None = None
) -> NativeDecoder:
    """Load one pipeline stage's layers of a model for which `is_native` holds."""
    config = read_config(folder)
    return NATIVE_MODELS[config.model_type](config, folder, kernels, quantization, layers)
