"""Loads an encoder's checkpoint, and rejects one that is incomplete."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel

from app.encoders.models.files import module_folders
from app.errors import LoadError

ModelT = TypeVar("ModelT", bound=torch.nn.Module)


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
