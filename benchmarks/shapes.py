"""Models with random weights, in the shapes of families that people serve, with a third of their layers."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from app.sources import cache_folder
from benchmarks.inputs import SMALL
from tests.quantization.libraries import bitsandbytes_4bit

_KEYS = (
    "model_type",
    "num_hidden_layers",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
_VALUES = {
    "Qwen3-4B": ("qwen3", 12, 151936, 2560, 9728, 32, 8, 128),
    "Qwen3.5-0.8B": ("qwen3_5_text", 8, 248320, 1024, 3584, 8, 2, 256),
    "Gemma-3-1B": ("gemma3_text", 9, 262144, 1152, 6912, 4, 1, 256),
}
_OTHER_KEYS: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {"linear_num_value_heads": 16},
    "Gemma-3-1B": {"sliding_window": 512},
}
SHAPES = {name: dict(zip(_KEYS, values, strict=True)) for name, values in _VALUES.items()}


def checkpoint(model: str) -> str:
    """Return a hub model's id as it is, or the folder of one of `SHAPES`, which is made once and kept."""
    if model not in SHAPES:
        return model
    folder = cache_folder("benchmarks") / model
    if not (folder / "model.safetensors").exists():
        keys: dict[str, Any] = SHAPES[model] | _OTHER_KEYS.get(model, {})
        config = AutoConfig.for_model(**keys, tie_word_embeddings=True, bos_token_id=1, eos_token_id=2)
        _save_tokenizer(folder, config.vocab_size)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def quantized_checkpoint(shape: str, method: str) -> str:
    """Return the folder of one of `SHAPES` with its projections in `awq` or `nf4`."""
    source, folder = Path(checkpoint(shape)), cache_folder("benchmarks") / f"{shape}-{method}"
    if not (folder / "model.safetensors").exists():
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
        tensors = load_file(source / "model.safetensors")
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            own, settings = {"awq": _random_awq, "nf4": _nf4}[method](tensors.pop(name))
            tensors |= {name.removesuffix("weight") + key: tensor for key, tensor in own.items()}
        config = json.loads((source / "config.json").read_bytes()) | {"quantization_config": settings}
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "model.safetensors")
    return str(folder)


def _nf4(weight: torch.Tensor) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    tensors, settings, _ = bitsandbytes_4bit(weight, quant_type="nf4", blocksize=64)
    return tensors, settings


def _random_awq(weight: torch.Tensor) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Return random codes in groups of 128, which take as long as calibrated ones."""
    (outputs, inputs), codes = weight.shape, partial(torch.randint, -(2**31), 2**31, dtype=torch.int32)
    tensors = {"qweight": codes((inputs, outputs // 8)), "qzeros": codes((inputs // 128, outputs // 8))}
    scales = torch.full((inputs // 128, outputs), 0.003, dtype=torch.float16)
    return tensors | {"scales": scales}, {"quant_method": "awq", "version": "gemm"}


def _save_tokenizer(folder: Path, size: int) -> None:
    """Save SmolLM2's tokenizer, filled up with words that only the model can write."""
    AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    saved = json.loads((file := folder / "tokenizer.json").read_bytes())
    vocabulary = saved["model"]["vocab"]
    vocabulary |= {f"Ġword{token}": token for token in range(len(vocabulary), size)}
    file.write_text(json.dumps(saved))
