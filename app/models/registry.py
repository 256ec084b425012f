"""The model registry, which maps a checkpoint's `model_type` to the class that runs it.

To add a family, subclass `NativeDecoder` in a file of `families` and list it here. Every other architecture
falls back to `TransformersModel`.
"""

from pathlib import Path

from transformers import PreTrainedConfig

from app.kernels.interface import Kernels
from app.models.checkpoint import read_config, text_config
from app.models.families.deepseek import DeepseekV3Model
from app.models.families.deepseek_v4 import DeepseekV4Model
from app.models.families.gemma3 import Gemma3Model
from app.models.families.gemma4 import Gemma4Model
from app.models.families.gpt_oss import GptOssModel
from app.models.families.granite import GraniteHybridModel, GraniteModel, GraniteMoeModel
from app.models.families.lfm2 import Lfm2Model, Lfm2MoeModel
from app.models.families.llama import LlamaModel, SmolLM3Model
from app.models.families.mistral import Ministral3Model, MistralModel, MixtralModel
from app.models.families.phi import Phi3Model
from app.models.families.qwen import Qwen2Model, Qwen3Model, Qwen3MoeModel, Qwen3VLModel, Qwen3VLMoeModel
from app.models.families.qwen3_next import Qwen3NextModel, Qwen35Model
from app.models.interface import Decoder, LoadOptions
from app.models.native import NativeDecoder

NATIVE_MODELS: dict[str, type[NativeDecoder]] = {
    "deepseek_v3": DeepseekV3Model,
    "deepseek_v4": DeepseekV4Model,
    "gemma3_text": Gemma3Model,
    "gemma4_text": Gemma4Model,
    "gpt_oss": GptOssModel,
    "granite": GraniteModel,
    "granitemoe": GraniteMoeModel,
    "granitemoehybrid": GraniteHybridModel,
    "granitemoeshared": GraniteMoeModel,
    "lfm2": Lfm2Model,
    "lfm2_moe": Lfm2MoeModel,
    "llama": LlamaModel,
    "ministral3": Ministral3Model,
    "mistral": MistralModel,
    "mixtral": MixtralModel,
    "phi3": Phi3Model,
    "qwen2": Qwen2Model,
    "qwen3": Qwen3Model,
    "qwen3_5_moe_text": Qwen35Model,
    "qwen3_5_text": Qwen35Model,
    "qwen3_moe": Qwen3MoeModel,
    "qwen3_next": Qwen3NextModel,
    "qwen3_vl_moe_text": Qwen3VLMoeModel,
    "qwen3_vl_text": Qwen3VLModel,
    "smollm3": SmolLM3Model,
}


def native_class(config: PreTrainedConfig) -> type[NativeDecoder] | None:
    """Return the native decoder that can run a model with this config, if there is one."""
    text = text_config(config)
    model_class = NATIVE_MODELS.get(text.model_type)
    return model_class if model_class and model_class.supports(text) else None


def check_servable(folder: Path) -> None:
    """Raise a `LoadError` if a folder's `config.json` alone shows that no decoder can run the model."""
    if not native_class(config := read_config(folder)):
        from app.models.transformers.model import check_architecture

        check_architecture(config)


def load_decoder(folder: Path, kernels: Kernels, options: LoadOptions | None = None) -> Decoder:
    """Load a whole model: as a native decoder if there is one for it, and otherwise through transformers."""
    config = read_config(folder)
    if native := native_class(config):
        return native(config, folder, kernels, options or LoadOptions())
    from app.models.transformers.model import TransformersModel  # its imports take seconds

    return TransformersModel(config, folder, kernels, options or LoadOptions())


def load_native_decoder(folder: Path, kernels: Kernels, layers: range, options: LoadOptions) -> NativeDecoder:
    """Load one pipeline stage's layers of a model that has a `native_class`."""
    config = read_config(folder)
    return NATIVE_MODELS[text_config(config).model_type](config, folder, kernels, options, layers)
