"""Models with random weights, in the shapes of families that people serve, with a third of their layers."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from app.sources import cache_folder
from benchmarks.inputs import SMALL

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


def _save_tokenizer(folder: Path, size: int) -> None:
    """Save SmolLM2's tokenizer, filled up with words that only the model can write."""
    AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    saved = json.loads((file := folder / "tokenizer.json").read_bytes())
    vocabulary = saved["model"]["vocab"]
    vocabulary |= {f"Ġword{token}": token for token in range(len(vocabulary), size)}
    file.write_text(json.dumps(saved))
