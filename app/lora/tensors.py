"""Reads an adapter's weights from safetensors or a torch pickle."""

import pickle
import re
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from app.errors import LoadError
from app.lora.layouts import PEFT_PREFIX, in_base_layout, in_tower_layout, is_for_text, is_for_vision
from app.models.interface import NamedModules
from app.models.tensors import NamedTensors, reject_unused

# The wrappers that PEFT puts in names. One just before a LoRA matrix is kept, to tell nested wrappers apart.
_WRAPPER = re.compile(r"\.(base_layer(?!\.lora_)|token_adapter)(?=\.)")
# PEFT may save a fully trained module a second time, and also the original that it replaces.
_DUPLICATE = re.compile(r"\.(modules_to_save|original_module)(?=\.)")
_ONLY_FOR_TRAINING = re.compile(r"\.lora_(velora|monteclora)_")


class AdapterTensors(NamedTensors):
    """The tensors of one part of an adapter, under the base model's names for its modules."""

    def __init__(self, path: Path, tensors: dict[str, Tensor]) -> None:
        super().__init__(path)
        self._readers = {name: tensor.detach for name, tensor in tensors.items()}

    @property
    def lora_modules(self) -> frozenset[str]:
        """The modules whose LoRA matrices have not been taken."""
        return frozenset(
            name.removesuffix(".lora_A.weight") for name in self._readers if name.endswith(".lora_A.weight")
        )

    def dtype(self, name: str) -> torch.dtype:
        return self._readers[name]().dtype


def split_by_tower(
    path: Path, saved: dict[str, Tensor], modules: NamedModules
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the tensors of the text model and those of the vision tower, under the base model's names."""
    reject_unused(path, (key for key in saved if not key.startswith(PEFT_PREFIX)))
    named: dict[str, Tensor] = {}
    for key, tensor in saved.items():
        if _ONLY_FOR_TRAINING.search(key) or (_DUPLICATE.search(key) and _DUPLICATE.sub("", key) in saved):
            continue
        name = in_tower_layout(in_base_layout(_WRAPPER.sub("", key.removeprefix(PEFT_PREFIX)), modules))
        if name in named:
            raise LoadError(f"{path} has two tensors for {name}.")
        named[name] = tensor
    text = {name: tensor for name, tensor in named.items() if is_for_text(name)}
    return text, {
        name: each for name, each in named.items() if modules.has_vision_tower and is_for_vision(name)
    }


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a file whole, because a memory-mapped file that shrinks would kill the process."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load(path.read_bytes())
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:  # torch's own message advises running the pickle's code
        raise LoadError(f"Cannot read {path}: it is no pickle of tensors alone.") from error
    except Exception as error:
        raise LoadError(f"Cannot read {path}: {error}") from error
    if not isinstance(saved, dict) or not all(isinstance(k, str) and _is_dense(v) for k, v in saved.items()):
        raise LoadError(f"{path} is no dictionary of dense tensors.")
    return saved


def _is_dense(value: object) -> bool:
    """Return whether a tensor stores all its values. With strides, a tiny pickle can claim any size."""
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and value.is_cpu
        and value.nbytes <= value.untyped_storage().nbytes()
    )
