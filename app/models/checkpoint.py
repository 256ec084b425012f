"""A decoder's files: its config and its tensors, checked as they are read."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, PreTrainedConfig

from app.errors import LoadError
from app.kernels import COMMON_SHAPE
from app.kernels.interface import Attention
from app.sources import fingerprint

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
# Their publisher ships a copy of the code that transformers has, so that old versions can load them.
_CODE_IS_A_COPY = ("phi", "phi3")


def read_config(folder: Path) -> PreTrainedConfig:
    if not (folder / "config.json").is_file():
        hint = (
            " It is an adapter: list it under `adapters`."
            if (folder / "adapter_config.json").exists()
            else ""
        )
        raise LoadError(f"{folder} has no config.json.{hint}")
    try:
        # A model's own code would describe an architecture that we do not run, so it is never needed.
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot read {folder / 'config.json'}: {error}") from error
    if getattr(config, "quantization_config", None):
        raise LoadError("Cannot serve a quantised checkpoint exactly.")
    if "AutoModelForCausalLM" in getattr(config, "auto_map", {}) and config.model_type not in _CODE_IS_A_COPY:
        raise LoadError("Cannot serve a model with its own code exactly.")
    return config


def attention_shape(config: PreTrainedConfig) -> Attention:
    """As far as the usual keys tell it."""
    text = config.get_text_config()
    heads = getattr(text, "num_attention_heads", None)
    if not isinstance(heads, int):
        return COMMON_SHAPE
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // heads
    return Attention(heads, getattr(text, "num_key_value_heads", None) or heads, head_dim)


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load."""
    if (single := folder / "model.safetensors").is_file():
        return [single]
    if (index := folder / "model.safetensors.index.json").is_file():
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    raise LoadError(f"{folder} has no model.safetensors or model.safetensors.index.json.")


def checkpoint_fingerprint(folder: Path, *settings: object) -> str:
    return fingerprint([folder / "config.json", *weight_files(folder)], *settings)


class Tensors:
    """Tensors by name, each to be taken once. What is missing, misshapen or left over is an error."""

    def __init__(self, files: list[Path]) -> None:
        self._folder = files[0].parent
        self._files: dict[str, safe_open] = {}
        for path in files:
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise LoadError(f"Cannot read {path}: {error}") from error
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest type that holds them all without rounding."""
        stored = {file.get_slice(name).get_dtype() for name, file in self._files.items()}
        if stored == {"F16"}:
            return torch.float16
        return torch.bfloat16 if stored == {"BF16"} else torch.float32

    def take(self, name: str, *shape: int) -> torch.Tensor:
        file = self._files.pop(name, None)
        return check_tensor(self._folder, name, None if file is None else file.get_tensor(name), shape)

    def refuse_leftovers(self, elsewhere: Iterable[str] = ()) -> None:
        refuse_unused(self._folder, self._files, elsewhere)


def check_tensor(
    source: Path, name: str, tensor: torch.Tensor | None, shape: tuple[int, ...]
) -> torch.Tensor:
    if tensor is None:
        raise LoadError(f"{source} lacks the tensor {name}.")
    if tensor.shape != shape:
        raise LoadError(f"{name} in {source} has the shape {list(tensor.shape)}, not {list(shape)}.")
    if tensor.dtype not in FLOAT_TYPES:
        raise LoadError(f"{name} in {source} is {tensor.dtype}, not float32, float16 or bfloat16.")
    return tensor


def refuse_unused(source: Path, names: Iterable[str], elsewhere: Iterable[str] = ()) -> None:
    """The tensors of modules that are `elsewhere` are for another stage to use or refuse."""
    theirs = tuple(f"{module}." for module in elsewhere)
    ours = [name for name in names if not name.startswith(theirs)]
    # Old checkpoints saved the rotary frequencies, which transformers computes afresh as we do.
    if unused := sorted(name for name in ours if not name.endswith("rotary_emb.inv_freq")):
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise LoadError(f"{source} has tensors that would go unused: {unused[0]}{more}.")
