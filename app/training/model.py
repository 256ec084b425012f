"""Loads a generator as a transformers model, with a LoRA adapter to train."""

import re
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

from app.errors import ConfigError, LoadError
from app.lora.config import read_fields
from app.models.checkpoint import read_config, vision_config
from app.models.interface import LoadOptions
from app.models.tensors import NOT_FOR_TEXT, CheckpointTensors
from app.models.transformers.weights import load_weights
from app.quantization.formats import dense
from app.sources.adapter_files import CONFIG, INTERLEAVED_ROPE

_IN_LAYER = re.compile(r"(\D*)\.(\d+)\.(\D+)")
# Adapting an expert's router is unstable, and Mamba's kernels read the weight of `out_proj` directly.
_NOT_ADAPTED = re.compile(r"(^|\.)(router|gate|shared_expert_gate|mamba\.out_proj)($|\.)")


def load_base(folder: Path, device: torch.device) -> Any:
    """Load a checkpoint in bfloat16 on a GPU that has it, and otherwise in float32."""
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype, config = torch.bfloat16 if has_bfloat16 else torch.float32, read_config(folder)
    if getattr(config, "quantization_config", None):
        return _load_dequantized(folder, config, dtype).to(device)
    auto: Any = AutoModelForImageTextToText if vision_config(folder) else AutoModelForCausalLM
    experts = {"experts_implementation": "eager"} if device.type != "cuda" else {}
    try:
        model, report = auto.from_pretrained(
            folder,
            dtype=dtype,
            device_map=device,
            trust_remote_code=False,
            output_loading_info=True,
            **experts,
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise LoadError(f"Cannot load {folder} for training: {error}") from error
    if missing := report["missing_keys"]:
        raise LoadError(f"{folder} lacks the tensor {min(missing)}.")
    return model


def with_new_adapter(model: Any, rank: int, num_layers: int | None) -> Any:
    """Add a LoRA to the linear layers of the text model, or of its last `num_layers` layers."""
    linear = {n: m for n, m in model.named_modules() if type(m) in (nn.Linear, Conv1D)}
    matches = (_IN_LAYER.fullmatch(name) for name in linear if not NOT_FOR_TEXT.match(name))
    found = [match.groups() for match in matches if match and not _NOT_ADAPTED.search(match[3])]
    layers = sorted({int(layer) for _, layer, _ in found})
    if num_layers and num_layers > len(layers):
        raise ConfigError(f"--layers is {num_layers}, and this model has {len(layers)}.")
    columns = (
        sorted({re.escape(stack) for stack, _, _ in found}),
        map(str, layers[-num_layers:]) if num_layers else [r"\d+"],
        sorted({re.escape(module) for _, _, module in found}),
    )
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=32,  # if it does not grow with the rank, one learning rate suits every rank
        target_modules=r"\.".join(f"({'|'.join(choices)})" for choices in columns),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
    )
    return get_peft_model(model, config)


def with_saved_adapter(model: Any, folder: Path) -> Any:
    """Load an adapter to train further. All of its tensors must fit the model."""
    if read_fields(folder / CONFIG).get(INTERLEAVED_ROPE):  # PEFT would take its rows in the wrong order
        raise LoadError(
            "This GGUF adapter cannot be trained further. Name the PEFT folder that it was made from."
        )
    try:
        adapted = PeftModel.from_pretrained(model, folder, is_trainable=True)
        report = adapted.load_adapter(folder, "default", is_trainable=True)  # only this reports
    except Exception as error:  # any config field may hold any value
        raise LoadError(f"Cannot train the adapter in {folder} on this model: {str(error)[:300]}") from error
    if unfit := [*report.missing_keys, *report.unexpected_keys]:
        raise LoadError(f"The adapter in {folder} does not fit this model, at {unfit[0]}.")
    return adapted


def _load_dequantized(folder: Path, config: Any, dtype: torch.dtype) -> Any:
    """Load the floats that a quantised model's weights stand for, with the server's own readers."""
    del config.quantization_config
    try:
        with init_empty_weights():
            model: Any = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
        readers = load_weights(model, CheckpointTensors(folder, LoadOptions()))
    except (LoadError, ValueError) as error:
        raise LoadError(
            "This quantised model cannot be trained, as transformers lays out its experts or other weights "
            "differently. Train on the model that it was made from. The adapter then serves on both."
        ) from error
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    weights = {read: nn.Parameter(dense(read()).to(dtype)) for read in set(readers.values())}
    for name, read in readers.items():
        module = model.get_submodule(name)
        module.weight = nn.Parameter(weights[read].T) if isinstance(module, Conv1D) else weights[read]
    return model
