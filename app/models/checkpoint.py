"""Reads a decoder's checkpoint, and checks its config and its tensors."""

import json
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, PreTrainedConfig

from app.errors import LoadError
from app.kernels.interface import DEFAULT_ATTENTION_SPEC, AttentionSpec
from app.quantization.formats import FLOAT_FORMATS
from app.sources import fingerprint
from app.sources.model_config import check_generator_config, check_not_trainer_output

_HALF_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16}


def read_config(folder: Path) -> PreTrainedConfig:
    """Read `config.json`. A checkpoint that is quantised or needs remote code is a `LoadError`."""
    if not (folder / "config.json").is_file():
        check_not_trainer_output(folder)
        is_adapter = (folder / "adapter_config.json").exists()
        hint = " It is an adapter: list it under `adapters`." if is_adapter else ""
        raise LoadError(f"{folder} has no config.json.{hint}")
    check_generator_config(folder / "config.json")
    try:
        # Remote code would describe an architecture that we do not run, so it is never needed.
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot read {folder / 'config.json'}: {error}") from error
    return config


def attention_spec(config: PreTrainedConfig) -> AttentionSpec:
    """Return the model's head counts and head size, or a default if it lacks the usual config keys."""
    text = config.get_text_config()
    num_heads = getattr(text, "num_attention_heads", None)
    if not isinstance(num_heads, int):
        return DEFAULT_ATTENTION_SPEC
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // num_heads
    return AttentionSpec(num_heads, getattr(text, "num_key_value_heads", None) or num_heads, head_dim)


def weight_files(folder: Path) -> list[Path]:
    """Return the files that transformers would load."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [
                folder / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            ]
    raise LoadError(f"{folder} has no model.safetensors or pytorch_model.bin, nor an index of either.")


def max_positions(config: PreTrainedConfig) -> int:
    """Return the model's positions. YaRN is often added to a config without raising its stated number."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
        return int(max(config.max_position_embeddings, original * rope["factor"]))
    return int(config.max_position_embeddings)


def checkpoint_fingerprint(folder: Path, *settings: object) -> str:
    """Return a hash of the config, the weights and any `settings` that change the model's output."""
    return fingerprint([folder / "config.json", *weight_files(folder)], *settings)


class NamedTensors:
    """Tensors by name, each to be taken once. A missing, misshapen or unused tensor is a `LoadError`."""

    def __init__(self, source: Path) -> None:
        self.source = source
        self._readers: dict[str, Callable[[], torch.Tensor]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def take(self, name: str, *shape: int) -> torch.Tensor:
        """Remove and return a tensor, which must have this shape and a floating-point type."""
        if name not in self:
            raise LoadError(f"{self.source} lacks the tensor {name}.")
        tensor = self._readers.pop(name)()
        if tensor.shape != shape:
            raise LoadError(f"{name} in {self.source} has the shape {list(tensor.shape)}, not {list(shape)}.")
        if tensor.dtype not in FLOAT_FORMATS:
            raise LoadError(f"{name} in {self.source} is {tensor.dtype}, not float32, float16 or bfloat16.")
        return tensor

    def check_all_used(self, in_other_stages: Iterable[str]) -> None:
        """Raise if a tensor was not taken, unless its module belongs to another pipeline stage."""
        prefixes = tuple(f"{module}." for module in in_other_stages)
        reject_unused(self.source, (name for name in self._readers if not name.startswith(prefixes)))


class CheckpointTensors(NamedTensors):
    """The tensors of a checkpoint. Each is read only when it is taken."""

    def __init__(self, folder: Path) -> None:
        paths, dtypes = weight_files(folder), set()
        super().__init__(paths[0].parent)
        for path in paths:
            if path.suffix == ".bin":
                tensors = _load_pickle(path)
                self._readers |= {name: tensor.detach for name, tensor in tensors.items()}
                dtypes |= {
                    each.dtype if each.dtype in FLOAT_FORMATS else torch.float32 for each in tensors.values()
                }
                continue
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise LoadError(f"Cannot read {path}: {error}") from error
            for name in file.keys():  # noqa: SIM118  (it is not a dict)
                self._readers[name] = partial(file.get_tensor, name)
                dtypes.add(_HALF_DTYPES.get(file.get_slice(name).get_dtype(), torch.float32))
        self.dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32  # holds them all without rounding


def _load_pickle(path: Path) -> dict[str, torch.Tensor]:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except Exception as error:  # torch's own message advises running the pickle's code
        raise LoadError(f"Cannot read {path}: it is damaged, or no pickle of tensors alone.") from error


def reject_unused(source: Path, names: Iterable[str]) -> None:
    """Raise a `LoadError` if there are any `names`, which are tensors that nothing would use."""
    # Old checkpoints saved the rotary frequencies, which transformers recomputes as we do.
    if unused := sorted(name for name in names if not name.endswith("rotary_emb.inv_freq")):
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise LoadError(f"{source} has tensors that would go unused: {unused[0]}{more}.")
