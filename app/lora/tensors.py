"""An adapter's weights file, read whole: a file that shrinks under a mapping would kill the process."""

import pickle
import re
from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from app.errors import LoadError
from app.models.checkpoint import check_tensor, refuse_unused

_PREFIX = "base_model.model."
_WRAPPER = re.compile(r"\.(base_layer|token_adapter)(?=\.)")  # PEFT's layers around the model's own
# Beside a module that was trained whole, PEFT may save it again and also the one that it stands in for.
_SPARE = re.compile(r"\.(modules_to_save|original_module)(?=\.)")


class SavedTensors:
    """By the base model's names for its modules, each to be taken once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._tensors: dict[str, Tensor] = {}
        saved = _read(path)
        refuse_unused(path, (key for key in saved if not key.startswith(_PREFIX)))
        for key, tensor in saved.items():
            if _SPARE.search(key) and _SPARE.sub("", key) in saved:
                continue
            name = _WRAPPER.sub("", key.removeprefix(_PREFIX))
            if name in self._tensors:
                raise LoadError(f"{path} has two tensors for {name}.")
            self._tensors[name] = tensor

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> torch.Size:
        return self._tensors[name].shape

    def take(self, name: str, *shape: int) -> Tensor:
        return check_tensor(self.path, name, self._tensors.pop(name, None), shape)

    def refuse_leftovers(self, elsewhere: Iterable[str]) -> None:
        refuse_unused(self.path, self._tensors, elsewhere)


def _read(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load(path.read_bytes())
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:  # torch's own message advises to run the code
        raise LoadError(f"Cannot read {path}: it is no pickle of tensors alone.") from error
    except Exception as error:
        raise LoadError(f"Cannot read {path}: {error}") from error
    if not isinstance(saved, dict) or not all(isinstance(k, str) and _is_dense(v) for k, v in saved.items()):
        raise LoadError(f"{path} is no dictionary of dense tensors.")
    return {key: tensor.detach() for key, tensor in saved.items()}


def _is_dense(value: object) -> bool:
    """By its strides, a pickled tensor may claim any size and store next to nothing."""
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and value.is_cpu
        and value.nbytes <= value.untyped_storage().nbytes()
    )
