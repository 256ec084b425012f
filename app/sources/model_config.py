"""What can be told about a checkpoint from its folder and `config.json` alone, without torch."""

import json
from pathlib import Path
from typing import Any

from app.errors import LoadError

GGUF_INDEX = "gguf_index.json"  # in a converted folder, it says where the quantised tensors are
TOWER_FOLDER = "roundhouse-tower"  # in a converted folder, it has the weights of an `mmproj` file
TOWER_WARNING = "roundhouse-tower.txt"  # or else this says why that file cannot be used
ONLY_MTP_LAYER = "only_mtp_layer"  # a key in the config of a converted file that has nothing else
_QUANT_METHODS = ("awq", "bitsandbytes", "compressed-tensors", "fbgemm_fp8", "fp8", "gguf", "gptq", "mxfp4")
_ROTATION_KEYS = ("transform_config", "rotation")
# The remote code of these models is only a copy of what transformers has, shipped for its old versions.
_CODE_IS_A_COPY = ("deepseek_v3", "lfm2", "lfm2_moe", "phi", "phi3")


def check_generator_config(path: Path) -> None:
    """Raise if `config.json` shows that the model cannot be a generator, whatever its weights are."""
    try:
        config: dict[str, Any] = dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError):
        return  # transformers will say what is wrong with it
    if config.get(ONLY_MTP_LAYER):
        raise LoadError("This file has only a multi-token-prediction layer. Name it in `speculation.mtp`.")
    if quantization := config.get("quantization_config"):
        _check_quantization(quantization)
    has_code = "AutoModelForCausalLM" in (config.get("auto_map") or {})
    if has_code and config.get("model_type") not in _CODE_IS_A_COPY:
        raise LoadError("Cannot serve a model with its own code exactly.")
    refusal = f"Cannot serve the architecture '{config.get('model_type')}'"
    if config.get("is_encoder_decoder"):
        raise LoadError(f"{refusal}: it is an encoder-decoder.")


def _check_quantization(config: dict[str, Any]) -> None:
    method = config.get("quant_method", "bitsandbytes" if "load_in_8bit" in config else None)
    if method not in _QUANT_METHODS:
        known = ", ".join(_QUANT_METHODS)
        raise LoadError(
            f"Cannot serve a checkpoint that is quantised by '{method}'. The known methods are {known}."
        )
    for key in _ROTATION_KEYS:
        if config.get(key):
            raise LoadError(
                f"Cannot serve a quantised checkpoint with `{key}`, which changes each layer's input."
            )


def check_not_adapter(folder: Path, kind: str) -> None:
    """Raise if the `source` of a generator, a reranker or a classifying router is only a PEFT adapter."""
    if not (folder / "adapter_config.json").is_file() or (folder / "config.json").exists():
        return
    if kind == "generator":
        remedy = "Give its base model as `source`, and list it under `adapters`"
    elif (folder / "modules.json").exists():  # sentence-transformers loads it with its base
        return
    else:
        remedy = "Its base model does not run on our kernels, so merge it with PEFT's `merge_and_unload()`"
    raise LoadError(f"{folder} is a LoRA adapter, not a whole model. {remedy}.")


def check_not_trainer_output(folder: Path) -> None:
    """Raise if a folder is a Trainer's `output_dir`, whose models are only in its checkpoints."""
    if any((folder / name).exists() for name in ("config.json", "adapter_config.json", "modules.json")):
        return
    checkpoints = sorted(
        (path.name for path in folder.glob("checkpoint-*/")), key=lambda name: (len(name), name)
    )
    if checkpoints:
        raise LoadError(
            f"{folder} holds no model itself, but the checkpoints {', '.join(checkpoints[-20:])}. "
            f"Name one, such as {folder / checkpoints[-1]}."
        )
