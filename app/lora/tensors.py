"""Reads an adapter's weights from safetensors or a torch pickle."""

import pickle
import re
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from app.errors import LoadError
from app.lora.layouts import PEFT_PREFIX, in_base_layout, is_for_text
from app.models.interface import NamedModules
from app.models.tensors import NamedTensors, reject_unused

# The wrappers that PEFT puts in names. One just before a LoRA matrix is kept, to tell nested wrappers apart.
_WRAPPER = re.compile(r"\.(base_layer(?!\.lora_)|token_adapter)(?=\.)")
# PEFT may save a fully trained module a second time, and also the original that it replaces.
_DUPLICATE = re.compile(r"\.(modules_to_save|original_module)(?=\.)")
_ONLY_FOR_TRAINING = re.compile(r"\.lora_(velora|monteclora)_")


class AdapterTensors(NamedTensors):
    """An adapter's tensors, under the base model's names for its modules."""

    def __init__(self, path: Path, saved: dict[str, Tensor], modules: NamedModules) -> None:
        super().__init__(path)
        reject_unused(path, (key for key in saved if not key.startswith(PEFT_PREFIX)))
        for key, tensor in saved.items():
            if _DUPLICATE.search(key) and _DUPLICATE.sub("", key) in saved:
                continue
            name = in_base_layout(_WRAPPER.sub("", key.removeprefix(PEFT_PREFIX)), modules)
            if _ONLY_FOR_TRAINING.search(name) or not is_for_text(name):
                continue
            if name in self:
                raise LoadError(f"{path} has two tensors for {name}.")
            self._readers[name] = tensor.detach

    @property
    def lora_modules(self) -> frozenset[str]:
        """The modules whose LoRA matrices have not been taken."""
        return frozenset(
            name.removesuffix(".lora_A.weight") for name in self._readers if name.endswith(".lora_A.weight")
        )

    def dtype(self, name: str) -> torch.dtype:
        return self._readers[name]().dtype

    def shape(self, name: str) -> torch.Size:
        return self._readers[name]().shape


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
