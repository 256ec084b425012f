"""Converts one of llama.cpp's GGUF adapters into PEFT's files. It does not import torch."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors.numpy import save_file

from app.sources.adapter_files import CONFIG, INTERLEAVED_ROPE, WEIGHTS

_MODULES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_OUTER_MODULES = {"token_embd": "model.embed_tokens", "output": "lm_head"}
# For each architecture, whether llama.cpp reorders the rows of the query and key projections for its RoPE.
_INTERLEAVES_ROPE = dict.fromkeys(
    ["llama", "granite", "granitemoe", "mistral3", "smollm3"], True
) | dict.fromkeys(
    ["gemma", "gemma2", "gemma3", "gemma4", "gpt-oss", "phi3", "qwen2", "qwen3", "qwen3moe"], False
)


def is_adapter(file: Path) -> bool:
    """Whether a GGUF file is an adapter. That is among its first keys, and reading all takes seconds."""
    with file.open("rb") as stream:
        return re.search(rb"general\.type.{12}adapter", stream.read(4096), re.DOTALL) is not None


def convert(file: Path, folder: Path) -> None:
    reader = gguf.GGUFReader(file)
    metadata = {key: field.contents() for key, field in reader.fields.items()}
    if (architecture := metadata["general.architecture"]) not in _INTERLEAVES_ROPE:
        raise ValueError(f"its architecture '{architecture}' is not one of {', '.join(_INTERLEAVES_ROPE)}")
    if metadata.get("adapter.type") != "lora" or any(key.startswith("adapter.alora") for key in metadata):
        raise ValueError("it is no plain LoRA adapter")

    tensors, ranks = {}, {}
    for tensor in reader.tensors:
        module, matrix = _peft_name(tensor.name, architecture)
        values = (
            tensor.data if tensor.data.dtype.kind == "f" else gguf.dequantize(tensor.data, tensor.tensor_type)
        )
        if module == _OUTER_MODULES["token_embd"]:
            key, values = f"{module}.lora_embedding_{matrix}", values.T if matrix == "A" else values
        else:
            key = f"{module}.lora_{matrix}.weight"
        tensors[f"base_model.model.{key}"] = np.ascontiguousarray(values)
        if matrix == "A":
            ranks[module] = len(values)

    alpha = metadata.get("adapter.lora.alpha")
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "target_modules": list(ranks),
        "rank_pattern": ranks,
        INTERLEAVED_ROPE: _INTERLEAVES_ROPE[architecture],
    }
    config |= {"lora_alpha": alpha} if alpha else {"alpha_pattern": ranks}  # without one, the scale is 1
    if repository := metadata.get("general.base_model.0.repo_url"):
        config["base_model_name_or_path"] = "/".join(repository.rstrip("/").split("/")[-2:])
    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps(config))
    save_file(tensors, folder / WEIGHTS[0])


def _peft_name(name: str, architecture: str) -> tuple[str, str]:
    """Return the module that a tensor belongs to, and whether it is that module's A or B."""
    modules = _MODULES | {"ffn_up": "mlp.gate_up_proj"} if architecture == "phi3" else _MODULES
    found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.weight\.lora_([ab])", name)
    if not found or found[2] not in (modules if found[1] else _OUTER_MODULES):
        raise ValueError(f"its tensor {name} is no LoRA matrix of a module that we know")
    module = f"model.layers.{found[1]}.{modules[found[2]]}" if found[1] else _OUTER_MODULES[found[2]]
    return module, found[3].upper()
