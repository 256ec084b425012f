"""Seeded inputs: prompts that share no prefix, and adapters that share no weights."""

import random
import re
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoTokenizer

from app.sources import cache_folder, fetch

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGEST = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
RANK = 16


class Words:
    """Random whole words of a model's vocabulary, one token each. No two draws are alike."""

    def __init__(self, model: str, seed: int | str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._tokens = [token for token in range(8000) if self._is_word(token)]
        self._random = random.Random(seed)

    def tokens(self, count: int) -> list[int]:
        return self._random.choices(self._tokens, k=count)

    def text(self, shortest: int, longest: int) -> str:
        return str(self._tokenizer.decode(self.tokens(self._random.randint(shortest, longest)))).strip()

    def _is_word(self, token: int) -> bool:
        return re.fullmatch("([a-z]+) \\1", self._tokenizer.decode([token, token]).strip()) is not None


def random_adapters(model: str, count: int, layers: int | None = None) -> dict[str, Path]:
    """Rank-16 adapters in float16, by name, on all or the first `layers`. They are made once and kept."""
    with safe_open(fetch(model) / "model.safetensors", "pt") as file:
        names = [name for name in list(file.keys()) if name.endswith("_proj.weight")]
        names = [name for name in names if layers is None or int(name.split(".")[2]) < layers]
        shapes = {name.removesuffix(".weight"): file.get_slice(name).get_shape() for name in names}
    targets = sorted({name.rpartition(".")[2] for name in shapes})
    config = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=targets, base_model_name_or_path=model)
    config.layers_to_transform = list(range(layers)) if layers else None

    home = cache_folder("benchmarks") / model / (f"layers{layers}" if layers else "")
    folders = {f"lora{index}": home / f"lora{index}" for index in range(count)}
    for seed, folder in enumerate(folders.values()):
        if not (folder / "adapter_config.json").exists():
            torch.manual_seed(seed)
            tensors = {
                f"base_model.model.{name}.lora_{half}.weight": (torch.randn(shape) * 0.02).half()
                for name, (outputs, inputs) in shapes.items()
                for half, shape in {"A": (RANK, inputs), "B": (outputs, RANK)}.items()
            }
            folder.mkdir(parents=True, exist_ok=True)
            save_file(tensors, folder / "adapter_model.safetensors")
            config.save_pretrained(str(folder))
    return folders
