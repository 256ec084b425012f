"""Chooses the dtype of an encoder's activations."""

from pathlib import Path

import torch
from transformers import PreTrainedConfig

from app.config import EncoderConfig
from app.encoders.models.files import module_folders
from app.kernels.devices import overflows_float16, pick_dtype


def pick_encoder_dtype(config: EncoderConfig, device: torch.device, folder: Path) -> torch.dtype:
    """Return an encoder's dtype. The default is never bfloat16, whose vectors stray from stored ones."""
    dtype = pick_dtype(config, device)
    if config.dtype != "auto" or dtype == torch.float32:
        return dtype
    if getattr(config, "factory", None):
        return torch.float32
    model_type = PreTrainedConfig.get_config_dict(module_folders(folder)[0])[0].get("model_type", "")
    return torch.float32 if overflows_float16(model_type) else torch.float16
