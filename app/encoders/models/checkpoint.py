"""Loads an encoder's checkpoint, and rejects one that is incomplete."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from app.config import EncoderConfig
from app.encoders.models.files import module_folders
from app.errors import LoadError
from app.kernels.devices import pick_dtype

ModelT = TypeVar("ModelT", bound=torch.nn.Module)
_OVERFLOW_FLOAT16 = ("gemma", "t5")  # in their `model_type`


def pick_encoder_dtype(config: EncoderConfig, device: torch.device, folder: Path) -> torch.dtype:
    """Return an encoder's dtype. The default is never bfloat16, whose vectors stray from stored ones."""
    dtype = pick_dtype(config, device)
    if config.dtype != "auto" or dtype == torch.float32:
        return dtype
    if getattr(config, "factory", None):
        return torch.float32
    model_type = PreTrainedConfig.get_config_dict(module_folders(folder)[0])[0].get("model_type", "")
    return torch.float32 if any(name in model_type for name in _OVERFLOW_FLOAT16) else torch.float16


def load_pretrained(
    model_class: Callable[..., ModelT],
    folder: Path,
    device: torch.device,
    dtype: torch.dtype,
    trust_remote_code: bool,
) -> ModelT:
    """Load a checkpoint with one of the model classes of sentence-transformers."""
    module_folders(folder)  # this checks them, and sentence-transformers does not
    return model_class(
        str(folder),
        device=str(device),
        local_files_only=not trust_remote_code,  # a model's code may be in another repository
        trust_remote_code=trust_remote_code,
        model_kwargs={"dtype": dtype, "use_kernels": False},  # those would be code from the Hub
    ).to(dtype)  # for the modules after the transformer


def load_tokenizer(folder: Path, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """Load only the tokenizer of a checkpoint, for a custom module."""
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    check_vocabulary(tokenizer)
    return tokenizer


def copy_mapped_weights(model: torch.nn.Module) -> None:
    """Copy memory-mapped weights into memory, so that overwriting the files cannot change the model."""
    for weight in model.parameters():
        if weight.is_cpu:  # on another device it is a copy already
            weight.data = weight.data.clone()


def missing_weights(model: PreTrainedModel, folder: Path) -> set[str]:
    """Return the names of the model's weights that the checkpoint lacks.

    sentence-transformers does not pass the loading info on. A second load is cheap, as it only maps files.
    """
    architecture: Any = type(model)
    _, loading_info = architecture.from_pretrained(
        module_folders(folder)[0], config=model.config, use_kernels=False, output_loading_info=True
    )
    return set(loading_info["missing_keys"])


def check_no_missing_weights(folder: Path, missing: Iterable[str]) -> None:
    """Raise if any weights are missing. transformers would initialise them at random and carry on."""
    if names := sorted(missing):
        raise LoadError(f"The checkpoint in {folder} lacks {len(names)} weights, such as {names[0]}.")


def check_vocabulary(tokenizer: PreTrainedTokenizerBase) -> None:
    """Raise if the tokenizer has only special tokens, as transformers builds it when it finds no files."""
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LoadError(f"The checkpoint in {tokenizer.name_or_path} has no tokenizer files.")
